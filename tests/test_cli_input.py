"""`--input`: an IR file is all that a command needs."""

import json
import sys

import numpy as np
import pytest

import gemmgen
from gemmgen.cli import main
from gemmgen.cli.sources import Problems
from tests.support import calls


@pytest.fixture
def run(monkeypatch, capsys):
    """In this process, whose compiles are quicker. Returns the status and both outputs."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["gemmgen", *line.split()])
        monkeypatch.setattr(main.app, "registered_commands", [])
        with pytest.raises(SystemExit) as stop:
            main.main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_bench_and_build_take_an_edit_with_no_flags(run, tmp_path, no_bundles):
    flags = "-r s -m 20 -n 30 -k 7 --batch_count 3 --transA T --alpha -2 --bias_vector --name mine"
    text, file = run(f"ir -q {flags} --workspace 0")[1], tmp_path / "kernel.mlir"
    file.write_text(text.replace("arith.addf", "arith.subf"), "utf-8-sig", newline="\r\n")
    status, output, errors = run(f"bench --input {file} -n 31 --target cpu --json -v")
    row = json.loads(output)
    assert [row[x] for x in ("m", "n", "batch_count", "transA", "alpha")] == [20, 31, 3, "T", -2]
    assert (status, "verification failed" in errors) == (1, True)

    assert run(f"build --input {file} --target cpu -o {tmp_path}/kernels")[0] == 0
    a, b = np.ones((3, 20, 7), np.float32), np.ones((3, 30, 7), np.float32).mT
    out, bias = np.empty((3, 30, 20), np.float32).mT, np.ones((20, 1), np.float32)
    assert (gemmgen.load(tmp_path / "kernels")["mine"](a, b, bias=bias, out=out) == -15).all()

    status, _, errors = run(f"build --input {file} -r d --target cpu -o {tmp_path}/other")
    assert "must keep its signature" in f"{status}{errors}"
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    "make",
    [
        calls.unaligned,
        calls.integers,
        calls.vector,
        calls.epilogue,
        calls.array,
        calls.grouped,
        calls.ragged_rows,
        calls.ragged_sums,
    ],
)
def test_ir_from_python_is_read_for_its_operands(host, make, tmp_path):
    function, arrays, options, _ = make(host)
    plan = gemmgen.plan(function, *arrays, **options)
    (tmp_path / "kernel.mlir").write_text(plan.ir())
    ((_, line),) = Problems({"m": ["40"]}, [], str(tmp_path / "kernel.mlir")).entries
    found, wanted = line.sketch.problem({}).spec, plan._planned.given.spec
    assert (found.mode, found.split, found.operands) == (wanted.mode, wanted.split, wanted.operands)
