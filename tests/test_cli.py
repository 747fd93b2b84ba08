import numpy as np
import pytest

from gemmgen.cli.flags import ProblemFlags
from gemmgen.cli.verify import verify
from gemmgen.runtime.cards import card, present_cards
from gemmgen.targets.chip import card_chip
from tests.support.programs import output_of, start

# The command line must not need PyTorch, so here it cannot have it.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from gemmgen.cli.main import main; main()"


def gemmgen(line):
    return start("-c", WITHOUT_TORCH, *line.split())


def present_target():
    return card_chip(card(present_cards()[0]).architecture).name


def columns(output):
    header, row = output.splitlines()[-2:]
    return dict(zip(header.removeprefix("[0]:").split(","), row.strip().split(","), strict=True))


@pytest.mark.parametrize("target", ["cpu", pytest.param("card", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--transA T --lda 200 --ldd 144 --alpha 1.5 --beta -0.5 --batch_count 3",
        "-r bf16_r --transB T --batch_mode 1 --batch_count 5 --beta 1",
    ],
)
def test_bench_verifies(target, flags):
    target = present_target() if target == "card" else target
    output = output_of(gemmgen(f"bench -m 136 -n 72 -k 40 --verify --target {target} {flags}"))
    row = columns(output)
    assert (row["m"], row["n"], row["k"], row["ldc"]) == ("136", "72", "40", "136")
    assert row["lda"] == ("200" if "--lda" in flags else "136")
    assert 0 < float(row["norm_error"]) < 0.02
    operations = 2 * 136 * 72 * 40 * int(row["batch_count"])
    assert float(row["hipblaslt-Gflops"]) == pytest.approx(
        operations / float(row["us"]) / 1e3, 1e-4
    )


@pytest.mark.parametrize("precision", ["f32_r", "f64_r"])
def test_bench_in_full_precision(precision):
    row = columns(output_of(gemmgen(f"bench --precision {precision} -v --target cpu")))
    assert float(row["norm_error"]) < 1e-6


@pytest.mark.gpu
def test_bench_finds_the_card():
    assert f"({present_target()})" in output_of(gemmgen("bench"))


@pytest.mark.parametrize("wrong", [np.nan, 8.01])
def test_verification_catches_one_wrong_element(wrong):
    ones, d = np.ones((1, 8, 8), np.float32), np.full((1, 8, 8), 8, np.float32)
    problem, values = ProblemFlags(8, 8, 8, precision="s"), {"a": ones, "b": ones, "d": d}
    assert verify(problem, values).fault is None
    d[0, 2, 3] = wrong
    assert verify(problem, values).fault == f"D[0, 2, 3] is {wrong}, and should be 8"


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
        ("--stage target --target sm_90a -m 2048 -n 2048 -k 2048", "nvvm.wgmma.mma_async"),
        ("--stage asm --target gfx942", "v_mfma_f32_16x16x16_f16"),
        ("--stage llvm --target sm_90a", "ptx_kernel"),
        ("--stage asm --target sm_90a", ".target sm_90a"),
    ],
)
def test_ir_prints_each_stage(flags, expected):
    assert expected in output_of(gemmgen(f"ir {flags}"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bench -m -1", "-m"),
        ("bench --transA X", "--transA is 'X'"),
        ("bench -r f7_r", "--precision is 'f7_r'"),
        ("bench --nonsense", "--nonsense"),
        ("bench --target cpu -m 2000000000 -n 2000000000 -k 2000000000", "memory"),
        ("ir --stage ptx", "stage is 'ptx'"),
    ],
)
def test_a_failure_is_one_line(line, expected):
    process = gemmgen(line)
    output, errors = process.communicate()
    assert (process.returncode, output, len(errors.splitlines())) == (1, "", 1)
    assert expected in errors


def test_a_missing_extra_is_named():
    process = start("-c", WITHOUT_TORCH.replace("torch", "cuda"), "bench", "--target", "sm_90a")
    assert "gemmgen[cuda]" in process.communicate()[1]
