"""The shape of the package."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from typing import get_args

import pytest

from gemmgen.model.config import Config
from gemmgen.targets.families import FAMILIES
from tests.support.programs import run_script

ROOT = Path(__file__).parent.parent
# From the bottom of the table in docs/architecture.md.
FLOORS = (
    *("model", "dialects", "passes", "targets", "tracing", "compiler", "runtime", "formats"),
    *("store", "records", "cache", "arrays", "calls", "sketches", "log", "api", "measure", "plans"),
    *("bundles", "jax", "torch", "transformers", "cli"),
)
# The version, and what Dynamo traces in place of the plain calls.
EXCEPTIONS = {"cli": ("gemmgen.__version__.",), "api": ("gemmgen.torch.",)}
TARGETS = ROOT / "gemmgen/targets"
CHOOSING = ("gemmgen.targets.heuristics.", "gemmgen.targets.costs.")


def imports(path):
    """Each imported name in full."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{module}{x.name}." for x in node.names)


@pytest.mark.parametrize("floor", FLOORS)
def test_imports_run_down(floor):
    allowed = tuple(f"gemmgen.{name}." for name in FLOORS[: FLOORS.index(floor) + 1])
    allowed += EXCEPTIONS.get(floor, ())
    paths = [*(ROOT / "gemmgen" / floor).rglob("*.py"), *ROOT.glob(f"gemmgen/{floor}.py")]
    assert paths
    for path in paths:
        for name in imports(path):
            assert not name.startswith("gemmgen") or name.startswith(allowed), (path, name)


def test_every_module_has_a_floor():
    assert {x.stem for x in ROOT.glob("gemmgen/[a-z]*")} == {*FLOORS, "py"}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), (page, link)
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in anchors, (page, link)


def test_no_lowering_or_geometry_imports_a_heuristic_or_a_cost():
    paths = [x for x in TARGETS.rglob("*.py") if x.parent.name not in ("heuristics", "costs")]
    for path in (*paths, *(ROOT / "gemmgen/compiler").glob("*.py")):
        assert not [name for name in imports(path) if name.startswith(CHOOSING)], path


def test_choosing_loads_no_mlir_and_lowering_loads_no_choosing():
    script = """
        import sys
        from gemmgen.targets.families import FAMILIES, load
        import gemmgen.compiler.worker
        assert all(callable(load(x.lowering)) for x in FAMILIES.values())
        print([name for name in sys.modules if f"{{name}}.".startswith({})])
    """
    assert run_script(script.format(CHOOSING)) == "[]"
    script = """
        import sys, gemmgen.targets.heuristics.choose
        print([x for x in sys.modules if x.startswith(("iree", "gemmgen.dialects"))])
    """
    assert run_script(script) == "[]"


@pytest.mark.parametrize("target", ["x86-64-v3", "gfx942"])
def test_a_compile_loads_no_other_targets_bindings(target):
    script = f"""
        import sys, gemmgen
        from gemmgen.compiler import pipeline
        from gemmgen.plans.planned import planned_call
        a = gemmgen.Placeholder((64, 64), "float32")
        pipeline.stage_text(planned_call(gemmgen.gemm, (a, a), {target!r}, {{}}).recipe, "target")
        print([x for x in sys.modules if x.endswith(("nvvm", "hopper.kernel"))])
    """
    assert run_script(script) == "[]"


def test_every_kind_of_configuration_has_a_family_and_only_the_table_tells_them_apart():
    assert set(FAMILIES) == set(get_args(Config))
    kinds = "|".join(x.__name__ for x in FAMILIES)
    for path in TARGETS.rglob("*.py"):
        assert not re.search(rf"(isinstance\(.*|case )({kinds})", path.read_text()), path


def test_the_caller_imports_neither_the_compiler_nor_torch(tmp_path):
    script = """
        import sys, numpy as np, gemmgen
        a = np.ones((8, 8), np.float16)
        gemmgen.gemm(a, a)
        gemmgen.plan(gemmgen.gemm, a, a, target="sm_90a").ir("vector")
        print([name for name in ("iree.compiler", "torch", "jax") if name in sys.modules])
    """
    assert run_script(script, GEMMGEN_CACHE_DIR=tmp_path) == "[]"


def test_the_compiler_and_the_package_pin_one_iree():
    (version,) = re.findall(r'^VERSION = "(.*)"', (ROOT / "targets/iree.py").read_text(), re.M)
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {f"iree-base-{part}=={version}" for part in ("compiler", "runtime")} <= set(needs)


def test_the_wheel_has_every_file_of_the_package_and_no_other(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    (wheel,) = tmp_path.iterdir()
    names = {x for x in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in x}
    assert names == {
        os.path.relpath(os.path.join(folder, name), ROOT)
        for folder, _, files in os.walk(ROOT / "gemmgen", followlinks=True)
        for name in files
        if not name.endswith(".pyc")
    }
    tables = ("chips/sm_90a", "costs/H200", "costs/cpu")
    assert {"gemmgen/py.typed", *(f"gemmgen/targets/{x}.toml" for x in tables)} <= names
