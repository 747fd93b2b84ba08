"""What a release has stored opens whole in every later one."""

import json
import shutil
import struct
from functools import partial

import iree.runtime
import msgspec
import numpy as np
import pytest

import gemmgen
from gemmgen import records
from gemmgen.bundles import manifest
from gemmgen.plans.planned import planned_call
from gemmgen.targets.chip import chips, runs_on_host
from tests.stored.write import FOLDER, TARGET, TUNED

pytestmark = pytest.mark.skipif(not runs_on_host(chips()[TARGET]), reason="no AVX2")


def unpacked(number, folder):
    shutil.unpack_archive(FOLDER / f"bundle-{number}.tar.xz", folder, filter="data")
    return folder / "bundle"


def write_as_format_1(folder, contents):
    stored = json.loads(manifest.encoded(contents)) | {"format": 1}
    (folder / manifest.NAME).write_text(json.dumps(stored))


def with_other_bytecode(folder):
    """As if a later IREE had changed the version of its bytecode, which its runtime compares."""
    text = (folder / manifest.NAME).read_text()
    contents = json.loads(text)["contents"]
    for name in (x for x in contents["files"] if x.endswith(".vmfb")):
        module = (
            (folder / name).read_bytes().replace(*(struct.pack("<HH", 0, x) for x in (17, 2)), 1)
        )
        with pytest.raises(ValueError, match="bytecode version mismatch"):
            iree.runtime.VmModule.copy_buffer(iree.runtime.VmInstance(), module)
        (folder / name).write_bytes(module)
        contents["files"][name] = manifest.checksum(module)
    write_as_format_1(folder, contents)
    return folder


@pytest.fixture(params=[*range(1, manifest.FORMAT + 1), "other bytecode"])
def plans(request, tmp_path, no_bundles, uninstall):
    uninstall()
    if request.param == "other bytecode":
        return gemmgen.load(with_other_bytecode(unpacked(1, tmp_path)))
    return gemmgen.load(unpacked(request.param, tmp_path))


def test_a_bundle_serves_its_plan_and_ordinary_calls(place, plans):
    if place.architecture not in ("cpu", "sm_90", "gfx942"):
        pytest.skip("the sample is for other cards")
    a, b = place.integers(37, 64), place.integers(64, 128)
    arrays = [place.put(x.astype(np.float16)) for x in (a, b)]
    for result in (plans["up"](*arrays), gemmgen.gemm(*arrays, activation="relu")):
        place.check(result, np.maximum(a @ b, 0))


def test_a_stored_kernel_runs_on_the_helper_threads(host, plans, monkeypatch):
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", "3")
    a, b = host.integers(4000, 64), host.integers(64, 128)
    result = gemmgen.gemm(a.astype(np.float16), b.astype(np.float16), activation="relu")
    host.check(result, np.maximum(a @ b, 0))


def test_a_bundle_keeps_its_epilogues_tables_scalars_and_edits(host, plans):
    a, *b = host.integers(3, 8, 8).astype(np.float32)
    gate, up = np.split(np.vstack([a[:3] @ b[0], a[3:] @ b[1]]), 2, axis=1)
    expected = np.maximum(gate, 0) * up + np.arange(8)[:, None]
    host.check(plans["experts"](a, np.array(b), np.array([3, 8])), expected)
    host.check(np.array(plans["listed"]([a, a], b)), a @ b)
    host.check(plans["edited"](a, b[0]), a @ b[0] + 3)
    assert list(plans)[:4] == ["up", "experts", "listed", "edited"]


@pytest.mark.parametrize("plans", range(4, manifest.FORMAT + 1), indirect=True)
def test_a_bundle_keeps_its_indices_counts_and_reductions(host, plans):
    a, b = host.integers(2, 2, 8, 8).astype(np.float32)
    product, sums = plans["picked"](gemmgen.take(a[0], np.array([5, 1])), b[0])
    host.check(product, a[0, [5, 1]] @ b[0])
    host.check(sums, (a[0, [5, 1]] @ b[0]).sum(-1))
    found = plans["counted"](a, b, out=np.zeros_like(a), counts=np.array([8, 3]))
    host.check(found, np.where(np.arange(8)[:, None] < [[[8]], [[3]]], a @ b, 0))


@pytest.mark.parametrize("plans", range(5, manifest.FORMAT + 1), indirect=True)
def test_a_bundle_keeps_its_quantized_operands(plans):
    a, scales = np.eye(8, dtype=np.float32), np.full((8, 1), 127, np.float32)
    int4 = gemmgen.Quantized(
        np.full((8, 4), 0xA7, np.uint8), scales, (1, 32), element="uint4", zeros=8
    )
    for function in (plans["quantized"], gemmgen.gemm):
        out = gemmgen.Quantized(np.zeros((8, 8), np.int8), 0 * scales, (1, 32))
        function(a, int4.T, out=out)
        assert (out.values.T == [-127, 127] * 4).all()
        assert out.scales.ravel().tolist() == [1, 2] * 4


@pytest.mark.parametrize("plans", range(6, manifest.FORMAT + 1), indirect=True)
def test_a_bundle_keeps_its_segments(plans, host):
    a, b = host.integers(2, 2, 8, 8).astype(np.float32)
    host.check(plans["joined"](a, b, segments=np.array([0, 2])), [0 * a[0], (a @ b).sum(0)])


@pytest.mark.parametrize("number", range(1, records.FORMAT + 1))
def test_a_record_is_found(number, tmp_path, monkeypatch):
    sample = FOLDER / f"record-{number}.json"
    (tmp_path / "tuning").mkdir()
    shutil.copy(sample, tmp_path / "tuning")
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path))
    planned, winner = (
        planned_call(gemmgen.gemm, TUNED, TARGET, {}),
        json.loads(sample.read_text())["config"],
    )
    assert records.winner(planned.problem, planned.machine, None) == str(planned.config) == winner


def test_a_format_1_record_keeps_its_card_and_yields_to_a_new_one(tmp_path, monkeypatch):
    sample = json.loads((FOLDER / "record-1.json").read_text()) | {"device": "NVIDIA H200"}
    (tmp_path / "tuning").mkdir()
    (tmp_path / "tuning/z.json").write_text(json.dumps(sample))
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path))
    planned = planned_call(gemmgen.gemm, TUNED, TARGET, {})
    problem, machine = planned.problem, planned.machine._replace(card="NVIDIA H200")
    assert records.winner(problem, machine, None) == sample["config"]
    assert not records.winner(problem, machine._replace(card="NVIDIA H100 PCIe"), None)
    records.store(problem, machine, None, "newer", 1.0)
    records._records.cache_clear()
    assert records.winner(problem, machine, None) == "newer"


def test_a_record_outlives_its_gpus_move_to_a_target_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path))
    before, after = (planned_call(gemmgen.gemm, TUNED, x, {}) for x in ("sm_80", "sm_86"))
    records.store(before.problem, before.machine._replace(card="A10"), None, "tuned", 1.0)
    assert records.winner(after.problem, after.machine._replace(card="A10"), None) == "tuned"
    assert not records.winner(after.problem, after.machine, None)


def test_contents_that_are_not_of_their_format_are_damaged(tmp_path):
    folder = unpacked(manifest.FORMAT, tmp_path)
    write_as_format_1(folder, json.loads((folder / manifest.NAME).read_text())["contents"])
    with pytest.raises(gemmgen.Error, match=r"damaged: manifest\.json: it is not in format 1"):
        gemmgen.load(folder)


def test_a_change_to_what_is_stored_has_a_new_format(tmp_path):
    """A field that was added or dropped would show when the newest samples are written again."""
    stored = json.loads((unpacked(manifest.FORMAT, tmp_path) / manifest.NAME).read_text())
    record = json.loads((FOLDER / f"record-{records.FORMAT}.json").read_text())
    for sample, kind in [(stored["contents"], manifest.Contents), (record, records.Record)]:
        read = msgspec.json.decode(json.dumps(sample), type=kind)
        assert json.loads(msgspec.json.encode(read)) == sample


def test_a_format_1_kernel_is_not_given_a_sum_that_it_would_wrap(tmp_path, no_bundles):
    a, b = (gemmgen.Placeholder(x, "int8") for x in [(2, range(8, 2**18)), (range(8, 2**18), 2)])
    planned = gemmgen.plan(gemmgen.gemm, a, b, out_dtype="float32", target=TARGET)
    gemmgen.build([planned], tmp_path)
    # As format 1 had them: every kernel is narrow, and none has a bound on k.
    contents = json.loads((tmp_path / manifest.NAME).read_text())["contents"]
    for selection in contents["plans"]["gemm_0"]["selections"]:
        narrow = next(
            x
            for x in selection["kernels"]
            if "wide" not in x["config"] and "sliced" not in x["config"]
        )
        narrow["interface"]["preconditions"] = []
        selection["kernels"] = [narrow] * len(selection["kernels"])
    sketch = contents["plans"]["gemm_0"]["sketch"]
    del sketch["settings"]
    sketch["arithmetic"] = [None, None, None, [], [False, False], "strict"]
    sketch |= {"returns_tuple": False, "batch_axis": 0, "config": None, "max_workspace": None}
    write_as_format_1(tmp_path, contents)

    plan, left = gemmgen.load(tmp_path)["gemm_0"], np.full((2, 131073), -128, np.int8)
    for function in (plan, partial(gemmgen.gemm, out_dtype="float32")):
        assert (function(left, left.T.copy()) == 2147500032).all()
