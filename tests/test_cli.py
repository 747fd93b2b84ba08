"""`gemmgen ir`, `targets` and help, and how a command fails."""

import os
import pty
import re

import pytest

import gemmgen
from gemmgen.cli import stages
from gemmgen.cli.files import text_of
from gemmgen.cli.problem import line_from
from tests.support.programs import command, failure_of, output_of, run_script, start


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "linalg.batch_matmul"),
        ("--batch_mode 1", "gemm.gather"),
        ("--stage tiled", "scf.forall"),
        ("--stage vector", "vector.contract"),
        ("--stage target", "vector.fma"),
        ("--stage llvm --target x86-64-v3", "llvm.fmuladd"),
        ("--stage asm --target aarch64", "fmla"),
        ("--stage target --target sm_90a -m 2048 -n 2048 -k 2048", "nvvm.wgmma.commit.group"),
        ("--stage asm --target gfx942", "v_mfma_f32_16x16x16_f16"),
        ("--stage llvm --target sm_90a", "ptx_kernel"),
        ("--stage asm --target sm_90a", ".target sm_90a"),
    ],
)
def test_ir_prints_each_stage(flags, expected):
    output = output_of(command(f"ir -q {flags}"))
    assert expected in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("target", "registers"),
    [("cpu", r"\d+ vectors"), ("sm_90a", r"\d+ a thread, 0 bytes"), ("gfx942", r"\d+ vector and")],
)
def test_ir_reports_what_a_kernel_uses_and_why(target, registers):
    output, report = command(f"ir --target {target}").communicate()
    assert "registers" not in output
    assert re.search(f"registers.*: {registers}", report)
    assert "has the lowest estimate" in report
    assert target == "cpu" or "shared bytes" in report


def test_ir_takes_an_edit_as_it_was_saved_and_writes_every_stage(tmp_path):
    edited = output_of(command("ir -q -r s")).replace("arith.mulf", "arith.divf")
    (tmp_path / "edited.mlir").write_text(edited, "utf-8-sig", newline="\r\n")
    output_of(command("ir -q -r s --input", tmp_path / "edited.mlir", "-o", tmp_path / "stages"))
    written = {x.name: x.read_text() for x in (tmp_path / "stages").glob("[!.]*")}
    assert len(written) == 6
    assert all("div" in text for text in written.values())
    (tmp_path / "edited.mlir").write_text(edited[:-50])
    assert "the edited IR is invalid" in failure_of(
        command("ir -r s --input", tmp_path / "edited.mlir")
    )


@pytest.fixture
def write_stages(monkeypatch, tmp_path):
    """`ir -o`, with a line of text in place of each stage, which would take six compiles."""

    def write_stages(size, edited=None):
        monkeypatch.setattr(stages, "stage_text", lambda recipe, stage: f"{stage} of {size}")
        line = line_from({"m": [size]})._replace(edited_ir=edited and text_of(edited))
        stages.ir(line, "cpu", "linalg", str(tmp_path), True)

    return write_stages


def files_in(folder):
    return {x.name: x.read_text() for x in folder.iterdir()}


def test_ir_writes_over_its_own_stages_and_never_over_an_edit(write_stages, tmp_path):
    linalg = tmp_path / "linalg.mlir"
    write_stages("8")
    write_stages("9")
    assert linalg.read_text() == "// gemmgen ir -m 9\nlinalg of 9"
    linalg.write_text("mine")
    before = files_in(tmp_path)
    with pytest.raises(gemmgen.Error, match=f"{linalg} would be overwritten"):
        write_stages("10")
    assert files_in(tmp_path) == before


def test_ir_leaves_its_input_as_it_is(write_stages, tmp_path):
    linalg = tmp_path / "linalg.mlir"
    write_stages("8")
    linalg.write_text("mine")
    write_stages("9", str(linalg))
    assert (linalg.read_text(), files_in(tmp_path)["vector.mlir"]) == ("mine", "vector of 9")
    with pytest.raises(gemmgen.Error, match=f"{linalg} would be overwritten"):
        write_stages("9")


def test_ir_leaves_a_file_that_it_never_wrote(write_stages, tmp_path):
    (tmp_path / "asm.s").write_text("nop")
    with pytest.raises(gemmgen.Error, match=r"asm\.s would be overwritten"):
        write_stages("8")
    assert files_in(tmp_path) == {"asm.s": "nop"}


def test_ir_is_highlighted_on_a_terminal(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    reader, terminal = pty.openpty()
    script = f"import os; os.dup2(os.open({os.ttyname(terminal)!r}, 1), 1); import gemmgen.__main__"
    process = start("-c", script, "ir", "-q")
    shown = b""
    while b"func.func" not in shown:
        shown += os.read(reader, 4096)
    process.kill()
    assert re.search(rb"\x1b\[\d+mfunc\.func", shown)


def test_targets_lists_each_and_what_runs_it():
    rows = {line.split()[0]: line for line in output_of(command("targets")).splitlines()}
    assert len(rows) == 26
    assert "CPU, as" in rows["cpu"]
    assert "NVIDIA" in rows["sm_90a"]


def output_and_slow_imports(line):
    script = f"""
        import atexit, sys
        atexit.register(lambda: print({{"numpy", "msgspec", "rich"}} & set(sys.modules)))
        sys.argv[1:] = "{line}".split()
        import gemmgen.__main__
    """
    return run_script(script)


@pytest.mark.parametrize("name", ["", "bench", "tune", "build", "ir", "cache"])
def test_help_has_examples_and_imports_nothing_slow(name):
    output = output_and_slow_imports(f"{name} --help")
    assert f"\n    gemmgen {name}" in output
    assert output.endswith("set()")


def test_the_version_is_printed_and_imports_nothing_slow():
    assert output_and_slow_imports("--version") == f"gemmgen {gemmgen.__version__}\nset()"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bench --nonsense", "--nonsense"),
        ("bench --swizzleA", "--swizzleA is not supported"),
        ("bench -m 1:8", "m is a range"),
        ("bench --target cpu -m 2000000000 -n 2000000000 -k 2000000000", "memory"),
        ("bench --from absent.txt", "absent.txt cannot be read"),
        ("ir --stage ptx", "--stage is 'ptx'"),
        ("build --target cpu", "--output"),
        ("build --target sm_99 -o absent", "target is 'sm_99'"),
        ("build --target cpu --batch_mode 1 --vmfb -o absent", "--vmfb takes a strided batch"),
        ("cache empty", "'empty'"),
    ],
)
def test_a_failure_is_one_line(line, expected):
    assert expected in failure_of(command(line))


def test_a_missing_extra_is_named():
    assert "gemmgen[cuda]" in failure_of(command("bench --target sm_90a", without="cuda"))
