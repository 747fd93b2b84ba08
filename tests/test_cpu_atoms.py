"""The CPU's instructions for int8 and bfloat16: on the host, as a model, and under qemu."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import records
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.calls import machines
from gemmgen.plans.planned import planned_call
from gemmgen.targets import chip as chip_module
from gemmgen.targets.chip import chips, host_chip, runs_on_host
from gemmgen.targets.cpu.atoms import ATOMS
from tests.support.c_bundle import STRICT
from tests.support.fences import fenced_on_host
from tests.support.products import configs
from tests.support.programs import run_script

TARGETS = {x: name for name, chip in reversed(chips().items()) for x in getattr(chip, "atoms", ())}
# Each edge of a word, a register tile and a step. The first has the largest products of int8.
SHAPES = [(70, 130, 2100), (2, 2, 2), (7, 17, 3), (33, 65, 63), (141, 31, 1025), (40, 48, 64)]


def factors(atom, m, n, k, transposed):
    """They end where memory does, and their sums are exact."""
    dtype, random = NUMPY_DTYPES[ATOMS[atom].dtype], np.random.default_rng(k)
    limit, found = 128 if dtype == np.int8 else 9, []
    for shape in [(m, k), (k, n)]:
        values = random.integers(-limit, limit, shape)
        values[0], values[:, 0] = -limit, -limit
        stored = fenced_on_host(values.size * dtype.itemsize).view(dtype)
        found.append(stored.reshape(shape, order="F" if transposed else "C"))
        found[-1][...] = values
    return found


def check_shapes(atom, transposed):
    pattern = f"cpu-(132|128)x.*{atom}$"
    for shape in SHAPES:
        a, b = factors(atom, *shape, transposed)
        d = np.empty(shape[:2], np.int32 if a.dtype == np.int8 else np.float32)
        gemmgen.gemm(a, b, out=d, config=configs(pattern, gemmgen.gemm, a, b, out=d)[0])
        assert np.array_equal(d, a.astype(float) @ b.astype(float)), shape


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("atom", [x for x, name in TARGETS.items() if runs_on_host(chips()[name])])
def test_each_that_the_host_has(monkeypatch, atom, transposed):
    monkeypatch.setattr(machines, "host_chip", lambda: chips()[TARGETS[atom]])
    check_shapes(atom, transposed)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the model is compiled for x86")
@pytest.mark.parametrize(("atom", "transposed"), [("amxint8", False), ("amxbf16", True)])
def test_a_model_of_amx(atom, transposed):
    script = f"""
        from tests.support import amx_model
        from tests.test_cpu_atoms import check_shapes
        amx_model.install()
        check_shapes({atom!r}, {transposed})
    """
    run_script(script, GEMMGEN_CACHE_DIR=f"{os.environ['GEMMGEN_CACHE_DIR']}/amx-model")


def built(folder, atom, transposed, compiler, objects):
    """A program that has the atom's kernel and those of its chip's plainest forebear."""
    a, b = factors(atom, *SHAPES[0], transposed)
    output = "int32" if a.dtype == np.int8 else "float32"
    plans = [
        gemmgen.plan(gemmgen.gemm, a, b, out_dtype=output, target=target)
        for target in (TARGETS[atom], chip_module.lineage(TARGETS[atom])[-1])
    ]
    assert atom in plans[0].explain()
    gemmgen.build({"product": plans}, folder / "bundle")
    source, program = Path(__file__).with_name("programs") / "product.c", folder / "product"
    bundle = f"-I{folder}/bundle", folder / "bundle/bundle_cpu.c", *folder.glob(objects)
    subprocess.run([compiler, *STRICT, "-static", source, *bundle, "-o", program], check=True)
    return program


def check_program(command, atom, transposed):
    for m, n, k in SHAPES:
        a, b = factors(atom, m, n, k, transposed)
        head = np.array([m, n, k, a.itemsize, *((m, k) if transposed else (k, n))])
        given = b"".join(x.tobytes("A") for x in (head, a, b))
        output = subprocess.run(command, input=given, capture_output=True, check=True).stdout
        d = np.frombuffer(output, np.int32 if a.dtype == np.int8 else np.float32)
        assert np.array_equal(d.reshape(m, n), a.astype(float) @ b.astype(float))


@pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("atom", ["sdot", "smmla", "bfmmla"])
def test_arms_on_chips_with_and_without_them(tmp_path, atom, transposed):
    program = built(tmp_path, atom, transposed, "aarch64-linux-gnu-gcc", "bundle/aarch64*/*.o")
    for model in ("max", "cortex-a53"):
        check_program(["qemu-aarch64", "-cpu", model, program], atom, transposed)


def test_arms_matrix_instruction_is_in_the_assembly():
    a = gemmgen.Placeholder((500, 500), "bfloat16")
    assert "bfmmla" in gemmgen.plan(gemmgen.gemm, a, a, target="aarch64-i8mm").ir("asm")


@pytest.mark.skipif(not runs_on_host(chips()["x86-64-v4"]), reason="no AVX-512")
def test_a_program_with_amx_runs_whether_or_not_the_host_has_it(tmp_path):
    program = built(tmp_path, "amxbf16", False, "cc", "bundle/x86*/*.o")
    check_program([program], "amxbf16", False)


@pytest.mark.parametrize(("is_granted", "target"), [(True, "amx"), (False, "bf16")])
def test_amx_needs_the_kernels_permission(monkeypatch, is_granted, target):
    flags = frozenset(chips()["x86-64-v4-amx"].host_flags)
    monkeypatch.setattr(chip_module, "host_flags", lambda: flags)
    monkeypatch.setattr(chip_module, "may_use_tiles", lambda: is_granted)
    assert host_chip.__wrapped__().name == f"x86-64-v4-{target}"


@pytest.mark.parametrize("atom", TARGETS)
def test_large_calls_take_an_atom_unless_they_must_be_invariant(atom):
    def chosen(size):
        a = gemmgen.Placeholder((size, size), ATOMS[atom].dtype.value)
        return str(planned_call(gemmgen.gemm, (a, a), TARGETS[atom], {}).config)

    assert atom in chosen(1000)
    assert atom not in chosen(16)
    with gemmgen.configure(batch_invariant=True):
        # The sums of int8 are exact in any order.
        assert (atom in chosen(1000)) == (ATOMS[atom].dtype == "int8")


def test_a_chip_follows_the_records_of_one_that_it_extends(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path))
    a = gemmgen.Placeholder((1000, 1000), ml_dtypes.bfloat16)
    old = planned_call(gemmgen.gemm, (a, a), "x86-64-v4", {})
    records.store(old.problem, old.machine, None, "cpu-48x64x128", 1.0)
    assert str(planned_call(gemmgen.gemm, (a, a), "x86-64-v4-amx", {}).config) == "cpu-48x64x128"
