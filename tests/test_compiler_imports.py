"""The compiler's process imports what its parent did, wherever that one has gone since."""

from pathlib import Path

import pytest

import gemmgen
from tests.support.programs import run_script

ROOT = Path(gemmgen.__file__).parent.parent
PLANTED = "raise SystemExit(f'{__file__} was run')"


def compiles(tmp_path, before, after, **environment):
    """The parent makes its imports between the two. Asking for IR always starts the compiler."""
    script = f"""
        import os, sys
        {before}
        import gemmgen
        from gemmgen.compiler import client
        from gemmgen.plans.planned import planned_call
        a = gemmgen.Placeholder((8, 8), "float32")
        recipe = planned_call(gemmgen.gemm, (a, a), None, {{}}).recipe
        os.chdir({str(tmp_path)!r})
        {after}
        print(client.stage_text(recipe, "linalg"))
    """
    return "linalg.batch_matmul" in run_script(script, **environment)


@pytest.mark.parametrize("move", ["", "sys.path.insert(0, os.getcwd())"])
def test_files_in_a_later_folder_are_not_run(tmp_path, move):
    # The child alone imports the last.
    for name in ("random", "numpy", "gemmgen", "sitecustomize", "argparse"):
        (tmp_path / f"{name}.py").write_text(PLANTED)
    assert compiles(tmp_path, "", move)


@pytest.mark.parametrize("entry", ["", "nearby", "colon:in it"])
def test_the_package_that_a_relative_entry_found(tmp_path, entry):
    """Another lies further along the path."""
    first, other = tmp_path / "first", tmp_path / "other"
    (first / entry).mkdir(parents=True)
    (first / entry / "gemmgen").symlink_to(ROOT / "gemmgen")
    other.mkdir()
    (other / "gemmgen.py").write_text(PLANTED)
    before = f"os.chdir({str(first)!r}); sys.path[0] = {entry!r}"
    assert compiles(tmp_path, before, "", PYTHONPATH=other)


def test_a_deleted_current_folder(tmp_path):
    assert compiles(tmp_path, "", "os.rmdir(os.getcwd())")


def test_a_sitecustomize_that_prints(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome')")
    assert compiles(tmp_path, "", "", PYTHONPATH=f"{tmp_path}:{ROOT}")
