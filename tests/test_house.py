"""The shape of the package."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.programs import run_script

ROOT = Path(__file__).parent.parent
FLOORS = ["model", "dialects", "passes", "targets"]


@pytest.mark.parametrize("floor", FLOORS)
def test_imports_run_down(floor):
    allowed = tuple(f"gemmgen.{name}" for name in FLOORS[: FLOORS.index(floor) + 1])
    paths = list((ROOT / "gemmgen" / floor).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                assert not name.startswith("gemmgen") or name.startswith(allowed), (path, name)


def test_the_caller_imports_neither_the_compiler_nor_torch(tmp_path):
    script = """
        import sys, numpy as np, gemmgen
        a = np.ones((8, 8), np.float16)
        gemmgen.gemm(a, a)
        gemmgen.plan(gemmgen.gemm, a, a, target="sm_90a").ir("vector")
        print([name for name in ("iree.compiler", "torch") if name in sys.modules])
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
    assert {"gemmgen/py.typed", "gemmgen/targets/chips/sm_90a.toml"} <= names
