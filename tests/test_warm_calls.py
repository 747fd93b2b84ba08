"""A warm call skips the checks, so whatever else changed since the first must still be seen."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import api
from gemmgen.calls import unrolled
from gemmgen.calls.replays import Replays
from gemmgen.plans import planned
from gemmgen.tracing.tracer import trace
from tests.support import calls

REMEMBER = Replays.remember


def forbid_checks(monkeypatch):
    def fail(*arguments, **keywords):
        raise AssertionError("the call was made in full")

    monkeypatch.setattr(api, "bind", fail)
    monkeypatch.setattr(planned, "bind_in_order", fail)


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        x
        for x in calls.CALLS
        if x is not calls.segments_of_groups
        if x not in (calls.array, calls.grouped, calls.uneven, calls.reduced_groups)
    ],
)
def test_a_second_call_on_other_arrays_is_warm_and_right(place, make, is_planned, monkeypatch):
    function, arrays, options, _ = make(place)
    count = 1 + ("gate" in options) + len(options.get("extras", ()))
    traced = {"epilogue": trace(options["epilogue"], count)} if "epilogue" in options else {}
    function = gemmgen.plan(function, *arrays, **options) if is_planned else function
    function(*arrays, **options | traced)
    forbid_checks(monkeypatch)
    for _ in range(2):
        _, arrays, options, outputs = make(place)
        result = function(*arrays, **options | traced)
        calls.check(outputs)
        assert result is options["out"] or result[1] is options["out"][1]


def test_a_card_takes_its_workspace_anew_at_each_call(lanes, monkeypatch):
    monkeypatch.setattr(Replays, "remember", REMEMBER)
    arrays, d, _ = calls.strided(lanes, "float32", (), 9, 17, 3000)
    plan = gemmgen.plan(
        gemmgen.gemm, *arrays, out=d.array, config="staged-32x32x16-2-1x1warps-aligned16,16-sliced"
    )
    plan(*arrays, out=d.array)
    forbid_checks(monkeypatch)
    arrays, d, expected = calls.strided(lanes, "float32", (), 9, 17, 3000)
    plan(*arrays, out=d.array)
    d.check(expected)


def test_each_result_is_new_and_no_array_is_kept(place):
    values = place.integers(3, 2, 5, 5, 4)
    arrays = [[place.input(x) for x in pair] for pair in values]
    results = [gemmgen.gemm(*pair, batch_axis=-1) for pair in arrays]
    for d, (a, b) in zip(results, values, strict=True):
        place.check(d, np.einsum("mkp,knp->mnp", a, b))
    watchers = [weakref.ref(x) for x in (*arrays[0], *arrays[2], *results)]
    del arrays, results, d
    gc.collect()
    assert not any(x() is not None for x in watchers)


def test_another_layout_type_or_alignment_is_seen(place):
    a, b = place.integers(2, 24, 24)
    for _ in range(2):
        for layout in ({}, {"transposed": True}, {"shift": 1}, {"shift": 2}, {"pitch": 25}):
            for dtype in (place.dtype, place.other_dtype):
                place.check(
                    gemmgen.gemm(place.input(a, dtype, **layout), place.input(b, dtype)), a @ b
                )


def test_types_of_one_size_are_told_apart():
    for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz):
        assert (gemmgen.gemm(np.full((4, 4), 2, dtype), np.full((4, 4), 2, dtype)) == 16).all()


def test_other_values_of_scalars_are_seen(host):
    a, alpha = np.ones((4, 4), np.float32), np.array(2, np.float32)
    divided = trace(lambda x, y: x / y, 2)
    for value in (2.0, 3.0, 2.0):
        alpha[...] = value
        assert (
            gemmgen.gemm(a, a, alpha=value)[0, 0]
            == gemmgen.gemm(a, a, alpha=alpha)[0, 0]
            == 4 * value
        )
    assert gemmgen.gemm(a, a, beta=np.array(0.0))[0, 0] == 4
    for zero in (0.0, -0.0):
        assert gemmgen.gemm(a, a, epilogue=divided, extras=(zero,))[0, 0] == np.copysign(
            np.inf, zero
        )


@pytest.mark.parametrize("name", ["scale_d", "scale_a", "alpha"])
def test_the_sign_of_a_zero_is_seen_and_the_call_stays_warm(place, name, monkeypatch):
    a = place.input(np.ones((4, 4)))
    for _ in range(2):
        results = [place.get(gemmgen.gemm(a, a, **{name: x})) for x in (0.0, -0.0)]
        assert [np.signbit(x[0, 0]) for x in results] == [False, True]
        forbid_checks(monkeypatch)


def test_an_output_that_overlaps_is_still_refused(place):
    a, b, d = (place.input(place.integers(8, 8)) for _ in range(3))
    gemmgen.gemm(a, b, out=d)
    with pytest.raises(ValueError, match="out overlaps b"):
        gemmgen.gemm(a, b, out=b[:])


def test_a_read_only_output_is_still_refused():
    a, d = np.ones((2, 8, 8), np.float32)
    for _ in range(2 * unrolled._READINGS_FOR_A_SNAPSHOT):
        gemmgen.gemm(a, a, out=d)
    d.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        gemmgen.gemm(a, a, out=d)


def test_a_change_in_place_to_the_very_same_arrays_is_seen():
    a, b = np.arange(64, dtype=np.float32).reshape(8, 8).copy(), np.ones(8, np.float32)
    changes = (
        lambda: a.resize((4, 8), refcheck=False),
        lambda: a.resize((4000, 8), refcheck=False),
        lambda: a.__setstate__(np.eye(8, dtype=np.float32).__reduce__()[2]),
        lambda: [x.__setstate__(x.astype(np.float64).__reduce__()[2]) for x in (a, b)],
    )
    for change in changes:
        for _ in range(2 * unrolled._READINGS_FOR_A_SNAPSHOT):
            gemmgen.gemm(a, b)
        change()
        assert np.array_equal(gemmgen.gemm(a, b), a @ b)


def test_views_that_take_one_anothers_place_are_told_apart():
    a = np.arange(256, dtype=np.float32).reshape(16, 16)
    for rows in (slice(0, 4), slice(4, 8), slice(4, 12, 2), slice(4, 14, 2)):
        for _ in range(2 * unrolled._READINGS_FOR_A_SNAPSHOT):
            assert np.array_equal(gemmgen.gemm(a[rows], a), a[rows] @ a)


def test_another_number_of_threads_is_seen(monkeypatch):
    a = np.ones((8, 8), np.float32)
    gemmgen.gemm(a, a)
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", "none")
    with pytest.raises(gemmgen.Error, match="GEMMGEN_NUM_THREADS"):
        gemmgen.gemm(a, a)


def test_what_pytorch_keeps_beside_a_tensors_memory_is_seen(monkeypatch):
    torch = pytest.importorskip("torch")
    a, b, d = torch.full((3, 4, 4), 1j).unbind()
    for _ in range(2):
        assert gemmgen.gemm(a, b)[0, 0] == gemmgen.gemm(a, a)[0, 0] == -4
        assert gemmgen.gemm(a, b.conj())[0, 0] == gemmgen.gemm(a, torch._neg_view(b))[0, 0] == 4
    version = d._version
    for _ in range(2):
        gemmgen.gemm(a, b, out=d)
    assert d._version == version + 2
    with torch.inference_mode():
        out = torch.empty_like(d)
        assert [gemmgen.gemm(a, b, out=out)[0, 0] for _ in range(2)] == [-4, -4]

    weight = b.clone().requires_grad_()
    with torch.no_grad():
        gemmgen.gemm(a, weight)
    with pytest.raises(gemmgen.Error, match="requires a gradient"):
        gemmgen.gemm(a, weight)
    freed = b.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(gemmgen.Error, match="no dense memory"):
        gemmgen.gemm(a, freed)


@pytest.mark.gpu
def test_a_warm_call_runs_in_its_own_context_whichever_is_current(gpu):
    if not gpu.architecture.startswith("sm_"):
        pytest.skip("not an NVIDIA card")
    from gemmgen.runtime.cuda import driver
    from gemmgen.runtime.status import checked

    cuda, (a, b), d = driver(), gpu.integers(2, 64, 64), gpu.output((64, 64))
    arrays = gpu.input(a), gpu.input(b)
    gemmgen.gemm(*arrays, out=gpu.output((64, 64)).array)
    gpu.torch.cuda.synchronize()
    other = checked(cuda.cuCtxCreate, *[None] * (cuda.CUDA_VERSION >= 13000), 0, 0)
    try:
        gemmgen.gemm(*arrays, out=d.array)
        assert int(checked(cuda.cuCtxGetCurrent)) == int(other)
    finally:
        checked(cuda.cuCtxDestroy, other)
    d.check(a @ b)
