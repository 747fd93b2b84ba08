"""Bundles, as Python builds, replaces and loads them."""

import json
import re
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

import gemmgen
import gemmgen.cache
from gemmgen import Placeholder
from gemmgen.arrays.array import CPU
from gemmgen.bundles import folder as folders
from gemmgen.calls import lookup
from gemmgen.plans.planned import planned_call
from tests.support import calls
from tests.support.programs import command, failure_of, output_of, run_script

SQUARE = Placeholder((40, 40), "float32")
ONES = np.ones((40, 40), np.float32)
pytestmark = pytest.mark.usefixtures("no_bundles")


@pytest.fixture
def bundle(tmp_path):
    gemmgen.build({"square": gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)}, tmp_path / "kernels")
    return tmp_path / "kernels"


@pytest.mark.parametrize("make", calls.CALLS)
def test_plans_and_ordinary_calls_need_no_compiler(place, make, tmp_path, uninstall):
    function, arrays, options, outputs = make(place)
    planned = gemmgen.plan(function, *arrays, **options)
    gemmgen.build([planned], tmp_path / "kernels")
    uninstall()
    ((name, loaded),) = gemmgen.load(tmp_path / "kernels").items()
    assert (name, loaded.config) == ("gemm_0", planned.config)
    assert loaded.workspace_bytes == planned.workspace_bytes
    kept = ("alpha", "beta", "epilogue", "gate", "activation", "conj_b", "max_workspace")
    loaded(*arrays, **{name: x for name, x in options.items() if name not in kept})
    calls.check(outputs)
    _, arrays, options, outputs = make(place)
    function(*arrays, **options)
    calls.check(outputs)


def test_a_process_without_the_compiler(tmp_path):
    line = "build -r f32_r -m 48 -n 1:500 -k 32 --name up --target x86-64-v3,aarch64 sm_80 -o"
    assert re.search(r"up: \d kernels? for sm_80", output_of(command(line, tmp_path / "kernels")))
    script = f"""
        import sys; sys.modules["iree.compiler"] = None
        import numpy as np, gemmgen
        up = gemmgen.load({str(tmp_path / "kernels")!r})["up"]
        a = np.ones((32, 48), np.float32).T
        for n in (1, 2, 77, 500, 9000):
            b, d = np.ones((n, 32), np.float32).T, np.zeros((n, 48), np.float32).T
            assert ((up if n == 77 else gemmgen.gemm)(a, b, out=d) == 32).all()
        try:
            gemmgen.gemm(a.astype(np.float64), b.astype(np.float64))
        except gemmgen.Error as error:
            print(gemmgen.cache_info().compiles, error)
    """
    said = run_script(script, GEMMGEN_CACHE_DIR=tmp_path / "empty")
    assert re.match(
        r"0 there is no .* in .*kernels for .*a float64.*compiler is not installed", said
    )


def test_any_alignment_finds_a_kernel(place, tmp_path, uninstall):
    function, arrays, options, _ = calls.plain(place)
    gemmgen.build([gemmgen.plan(function, *arrays, **options)], tmp_path / "kernels")
    uninstall()
    plan = gemmgen.load(tmp_path / "kernels")["gemm_0"]
    arrays, d, expected = calls.strided(place, place.dtype, (3,), 200, 264, 136, [{"shift": 1}] * 3)
    plan(*arrays, out=d.array, alpha=1)
    d.check(expected)


def test_a_miss_compiles_if_it_can(bundle):
    gemmgen.load(bundle)
    assert (gemmgen.gemm(ONES, ONES, activation="relu") == 40).all()


@pytest.mark.parametrize(("tolerated", "takes_the_bundles"), [(1.0, False), (9.0, True)])
def test_outside_its_sizes_a_bundle_serves_only_if_it_is_nearly_as_fast(
    bundle, monkeypatch, tolerated, takes_the_bundles
):
    monkeypatch.setattr(lookup, "_SLOWDOWN_THAT_SPARES_A_COMPILE", tolerated)
    held = [x.kernel for x in gemmgen.load(bundle)["square"]._held[0].kernels]
    large = planned_call(gemmgen.gemm, [Placeholder((3000, 3000), "float32")] * 2, None, {})
    found = lookup.prepared_for(large.problem, CPU, large.machine, None, None)
    assert (found.kernel in held) == takes_the_bundles


def test_ordinary_calls_never_take_an_edited_kernel(tmp_path, uninstall):
    plan = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE, alpha=3)
    text = plan.ir().replace("arith.mulf", "arith.addf")
    gemmgen.build({"added": plan.with_ir(text)}, tmp_path / "kernels")
    added = gemmgen.load(tmp_path / "kernels")["added"]
    assert added.ir() == text
    assert (gemmgen.gemm(ONES, ONES, alpha=3) == 120).all()
    uninstall()
    assert (added(ONES, ONES) == 43).all()


def test_the_wrong_chip_is_named(tmp_path, uninstall):
    plans = [gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE, target=x) for x in ("sm_80", "gfx942")]
    gemmgen.build({"square": plans}, tmp_path / "kernels")
    uninstall()
    square = gemmgen.load(tmp_path / "kernels")["square"]
    with pytest.raises(gemmgen.Error, match=r"a is on cpu .* the plan is for sm_80, gfx942"):
        square(ONES, ONES)
    with pytest.raises(
        gemmgen.Error, match=r"kernels for this call are for gfx942, sm_80, but cpu"
    ):
        gemmgen.gemm(ONES, ONES)


def test_loaded_plans_can_be_bundled_again_with_no_compiler(bundle, tmp_path, uninstall):
    uninstall()
    gemmgen.build({"renamed": gemmgen.load(bundle)["square"]}, tmp_path / "again")
    assert (gemmgen.load(tmp_path / "again")["renamed"](ONES, ONES) == 40).all()


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*/*.vmfb", lambda x: x[:-9], r"damaged: .*\.vmfb: its checksum is wrong"),
        ("*/*.o", None, r"damaged: .*\.o: No such file"),
        ("manifest.json", None, "is no bundle: manifest.json: No such file"),
        ("manifest.json", lambda x: x[:200], "damaged: manifest.json: .*truncated"),
        ("manifest.json", lambda x: b"\xff" + x, "damaged: manifest.json"),
        ("manifest.json", lambda x: x.replace(b'"threads":1', b'"threads":2'), "checksum is wrong"),
        ("manifest.json", lambda x: b'{"x":' * 10**5, "manifest.json: it is nested too deeply"),
        ("manifest.json", lambda x: b'{"format": 99, "new": []}', r"has format 99.*up to \d"),
    ],
)
def test_damage_is_named(bundle, pattern, change, message):
    path = next(bundle.glob(pattern))
    edit(path, change) if change else path.unlink()
    with pytest.raises(gemmgen.Error, match=message):
        gemmgen.load(bundle)
    assert not lookup._bundles


def test_a_manifest_that_an_editor_saved_still_opens(bundle):
    def saved(data):
        return (
            b"\xef\xbb\xbf" + json.dumps(json.loads(data), indent=2).replace("\n", "\r\n").encode()
        )

    edit(bundle / "manifest.json", saved)
    shutil.move(bundle, bundle.with_name("moved here"))
    assert (gemmgen.load(bundle.with_name("moved here"))["square"](ONES, ONES) == 40).all()


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def test_a_build_replaces_only_a_bundle(bundle):
    plan = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)
    gemmgen.build({"other": plan}, bundle)
    assert list(gemmgen.load(bundle)) == ["other"]
    (bundle / "notes.txt").write_text("mine")
    before = contents(bundle.parent)
    with pytest.raises(gemmgen.Error, match=r"holds notes\.txt, which .* would be lost"):
        gemmgen.build({"third": plan}, bundle)
    assert contents(bundle.parent) == before


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("bundle_cpu.c", lambda x: x + b"/* my patch */"),
        ("*/*.o", lambda x: x[:-1]),
        ("manifest.json", lambda x: x.replace(b'"threads":1', b'"threads":2')),
        ("manifest.json", lambda x: b'{"note": "mine",' + x[1:]),
        ("manifest.json", lambda x: x + b"// mine"),
    ],
)
def test_a_build_keeps_a_patched_file(bundle, pattern, change):
    edit(path := next(bundle.glob(pattern)), change)
    before = contents(bundle.parent)
    with pytest.raises(ValueError, match=rf"holds {path.relative_to(bundle)}, .* would be lost"):
        gemmgen.build({"other": gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)}, bundle)
    assert contents(bundle.parent) == before


def test_a_build_replaces_a_bundle_that_lacks_a_file(bundle):
    (bundle / "bundle.h").unlink()
    gemmgen.build({"other": gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)}, bundle)
    assert list(gemmgen.load(bundle)) == ["other"]


@pytest.mark.parametrize("mode", [0o700, 0o2775])
def test_a_rebuilt_folder_keeps_its_mode(bundle, mode):
    bundle.chmod(mode)
    gemmgen.build({"other": gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)}, bundle)
    assert stat.S_IMODE(bundle.stat().st_mode) == mode


def test_a_load_that_a_build_interrupts_gets_the_new_bundle(bundle, monkeypatch):
    plan, read_bytes = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE), Path.read_bytes

    def builds_first(path):
        monkeypatch.setattr(Path, "read_bytes", read_bytes)
        gemmgen.build({"other": plan}, bundle)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", builds_first)
    assert (gemmgen.load(bundle)["other"](ONES, ONES) == 40).all()


def test_there_is_a_bundle_after_each_step_of_a_build(bundle):
    plan, found = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE), []

    def loads(frame, event, argument):
        if frame.f_code.co_filename == folders.__file__:
            found.append(tuple(gemmgen.load(bundle)))
            return loads
        return None

    earlier = sys.gettrace()
    sys.settrace(loads)
    try:
        gemmgen.build({"other": plan}, bundle)
    finally:
        sys.settrace(earlier)
    assert set(found) == {("square",), ("other",)}


@pytest.fixture
def no_exchange(monkeypatch):
    """Linux answers an unknown flag as it does one that the file system lacks."""
    monkeypatch.setattr(folders, "_RENAME_EXCHANGE", 1 << 20, raising=False)


def test_a_build_replaces_a_bundle_where_folders_cannot_be_exchanged(bundle, no_exchange):
    gemmgen.build({"other": gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)}, bundle)
    assert (list(gemmgen.load(bundle)), list(bundle.parent.iterdir())) == (["other"], [bundle])


@pytest.mark.parametrize("method", ["write_bytes", "rename"])
def test_a_failed_build_leaves_the_earlier_bundle(bundle, no_exchange, monkeypatch, method):
    before, original, calls = contents(bundle.parent), getattr(Path, method), []

    def fails_the_second_time(path, argument):
        calls.append(path)
        if len(calls) == 2:
            raise OSError(28, "No space left on device")
        return original(path, argument)

    plan = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)
    monkeypatch.setattr(Path, method, fails_the_second_time)
    with pytest.raises(gemmgen.Error, match=r"cannot be written .*No space left"):
        gemmgen.build({"other": plan}, bundle)
    assert contents(bundle.parent) == before


@pytest.mark.parametrize(
    "name", ["", "2x", "up-down", "a */ b", "../x", "int", "gg_run", "é", "x\n", 3]
)
def test_a_name_must_be_a_free_identifier(tmp_path, name):
    with pytest.raises(ValueError, match=re.escape(repr(name))):
        gemmgen.build({name: gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)}, tmp_path / "kernels")
    assert not list(tmp_path.iterdir())


def test_what_is_no_set_of_plans_is_refused(tmp_path):
    plan = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)
    other = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE, activation="relu")
    for plans, message in [
        ({}, "no plans"),
        (plan, "must be a list of plans, or a dict"),
        ({"x": 3}, "x is 3"),
        ({"x": [plan, plan]}, "x has two plans for"),
        ({"x": [plan, other]}, "differ in more than their targets"),
        ({"x": plan, "x_workspace": plan}, "needed in C by the plan 'x'"),
    ]:
        with pytest.raises(gemmgen.Error, match=message):
            gemmgen.build(plans, tmp_path / "kernels")


def test_one_bad_line_and_nothing_is_built(tmp_path):
    (tmp_path / "lines").write_text("-m 8\n-m 9 --swizzleA\n")
    process = command("build --target cpu --from", tmp_path / "lines", "-o", tmp_path / "kernels")
    assert "line 2: --swizzleA is not supported" in failure_of(process)
    assert not (tmp_path / "kernels").exists()
