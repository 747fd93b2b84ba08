import threading
from contextlib import suppress

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, configure
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.model.configuration import Configuration, applying, current
from gemmgen.plans.planned import planned_call
from gemmgen.plans.selecting import wanted_for
from gemmgen.runtime import cpu_threads
from gemmgen.runtime.cpu_threads import thread_count
from tests.support import calls
from tests.support.products import configs

LARGE = Placeholder((4096, 4096), "bfloat16")


def test_a_with_restores_only_what_it_set():
    with configure(threads=3, max_sms=20):
        with suppress(KeyError), configure(threads=5, batch_invariant=True):
            configure(max_sms=30)
            raise KeyError
        assert current() == (3, 30, False)
    assert current() == Configuration()


def test_settings_reach_all_threads_but_a_backward_pass_keeps_its_own():
    seen = []
    with configure(threads=7), applying(Configuration(threads=2)):
        other = threading.Thread(target=lambda: seen.append(thread_count()))
        other.start()
        other.join()
        assert (seen, thread_count()) == ([7], 2)


@pytest.mark.parametrize(
    "settings", [{"threads": -1}, {"threads": 1.5}, {"max_sms": True}, {"batch_invariant": 1}]
)
def test_a_bad_setting_is_named_and_changes_nothing(settings):
    with pytest.raises(gemmgen.Error, match=f"{next(iter(settings))} is"):
        configure(**{"threads": 2} | settings)
    assert current() == Configuration()


def test_where_the_number_of_threads_comes_from(monkeypatch):
    monkeypatch.delenv("GEMMGEN_NUM_THREADS", raising=False)
    for of_openmp, expected in [("5,2", 5), ("many", cpu_threads.usable_cores())]:
        monkeypatch.setenv("OMP_NUM_THREADS", of_openmp)
        assert thread_count() == expected
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", "6")
    with configure(threads=9):
        assert "9 threads" in gemmgen.plan(gemmgen.gemm, LARGE, LARGE).explain()
        configure(threads=0)
        assert thread_count() == 6


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        (
            "4:cpu,cpuacct:/x",
            {f"cpu,cpuacct/cpu.cfs_{x}_us": "7\n" for x in ("quota", "period")},
            1,
        ),
    ],
)
def test_a_quota_limits_the_cores(monkeypatch, tmp_path, membership, files, expected):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpu_threads, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(cpu_threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(16)))
    assert cpu_threads.usable_cores() == expected


def test_a_plan_and_its_bundle_keep_max_sms(tmp_path, no_bundles):
    with configure(max_sms=100):
        plan = gemmgen.plan(gemmgen.gemm, LARGE, LARGE, target="sm_90a")
    gemmgen.build({"product": plan}, tmp_path / "kernels")
    for each in (plan, gemmgen.load(tmp_path / "kernels")["product"]):
        assert "multiply: 100 blocks" in each.explain()
    assert "v[GG_processors] = 100;" in (tmp_path / "kernels/bundle_cuda.c").read_text()


def test_a_persistent_kernel_is_right_on_one_multiprocessor(hopper):
    function, arrays, options, outputs = calls.ragged_rows(hopper)
    with configure(max_sms=1):
        config = configs("hopper", function, *arrays, **options)[0]
        plan = gemmgen.plan(function, *arrays, **options, config=config)
    assert "multiply: 1 blocks" in plan.explain()
    plan(*arrays, **options)
    calls.check(outputs)


def normal(place, dtype, *shape):
    return place.put(place.random.standard_normal(shape).astype(NUMPY_DTYPES[dtype]))


@pytest.mark.parametrize(
    ("dtype", "options"), [("float32", {"alpha": 0.3}), ("bfloat16", {"activation": "swiglu"})]
)
def test_a_row_has_the_same_bits_in_any_batch(place, dtype, options):
    a, b, bias = (normal(place, dtype, *x) for x in [(4096, 1100), (72, 1100), (72,)])
    options = options | {"bias": bias, "out_dtype": "float32"}
    gemmgen.gemm(a[77:78], b.T, **options)  # A warm call must notice the change.
    with configure(batch_invariant=True):
        among = place.get(gemmgen.gemm(a, b.T, **options))[77]
        ends, experts = place.put(np.array([70, 90])), place.put(np.stack([place.get(b)] * 2))
        found = [
            gemmgen.gemm(a[77:78], b.T, **options)[0],
            gemmgen.gemm(a[60:99], b.T, **options)[17],
            gemmgen.gemm_ragged(a[:90], experts.swapaxes(1, 2), ends, **options)[77],
        ]
        with configure(threads=3, max_sms=9):
            found.append(gemmgen.gemm(a[:80].reshape(8, 10, -1), b.T, **options)[7, 7])
    for each in found:
        np.testing.assert_array_equal(place.get(each), among)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1104, 1101])
@pytest.mark.parametrize("kind", ["float16", "float32", "tf32", "float64", "float8_e4m3fn"])
def test_every_invariant_candidate_gives_the_same_bits(gpu, kind, k):
    dtype, options = ("float32", {"compute": kind}) if kind == "tf32" else (kind, {})
    options |= {"out_dtype": "float64" if kind == "float64" else "float32"}
    a, b = normal(gpu, dtype, 300, k), normal(gpu, dtype, 264, k)
    with configure(batch_invariant=True):
        alone = gpu.get(gemmgen.gemm(a[:1], b.T, **options))
        for config in configs("", gemmgen.gemm, a, b.T, **options):
            among = gpu.get(gemmgen.gemm(a, b.T, **options, config=config))
            np.testing.assert_array_equal(among[:1], alone, str(config))


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942", "x86-64-v4"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128", "float8_e5m2"])
def test_invariant_candidates_are_of_one_kind_at_any_size(target, dtype):
    kinds, b = set(), Placeholder((8197, 64), dtype)
    with configure(batch_invariant=True):
        for shape in [(1, 8197), (5, 8197), (4096, 8197), (2000, 1, 8197)]:
            found = configs("", gemmgen.gemm, Placeholder(shape, dtype), b, target=target)
            kinds |= {(type(x), x.tile.k, x.sliced) for x in found}
    assert [x[2] for x in kinds] == [False]


def test_a_call_that_cannot_be_invariant_is_refused():
    odd = Placeholder((65, 65), "float16")
    with configure(batch_invariant=True), pytest.raises(ValueError, match="batch_invariant is on"):
        gemmgen.plan(gemmgen.gemm, odd, odd, target="sm_90a", max_workspace=0)


def test_an_invariant_plan_over_ranges_has_no_last_resort_of_another_kind():
    rows = Placeholder((range(1, 5000), 4096), "bfloat16")
    with configure(batch_invariant=True):
        planned = planned_call(gemmgen.gemm, (rows, LARGE), "sm_90a", {})
    held = [str(x.config) for each in wanted_for(planned) for x in each.recipes]
    assert all(x.startswith("hopper") and "sliced" not in x for x in held)
    assert "repacked_ab" in held[0]


def test_invariant_calls_pass_over_other_bundles(tmp_path, no_bundles, uninstall):
    a = np.ones((8, 8), np.float32)
    gemmgen.build({"product": gemmgen.plan(gemmgen.gemm, a, a)}, tmp_path / "kernels")
    uninstall()
    plan = gemmgen.load(tmp_path / "kernels")["product"]
    assert gemmgen.gemm(a, a)[0, 0] == 8
    with configure(batch_invariant=True):
        assert plan(a, a)[0, 0] == 8
        with pytest.raises(gemmgen.Error, match=r"no .* kernel .* batch_invariant"):
            gemmgen.gemm(a, a)


def test_an_invariant_call_may_copy_more_than_others_do_unasked():
    tokens = Placeholder((2**16, 2048), "bfloat16")
    rows = gemmgen.take(tokens, Placeholder((2**20,), "int32"))
    gradient = Placeholder((1536, 2**20), "bfloat16", (1, 1536))
    arrays = gradient, rows, Placeholder((128,), "int32")
    with gemmgen.configure(batch_invariant=True):
        assert "repacked_b" in str(configs("", gemmgen.gemm_ragged, *arrays, target="sm_90a")[0])
