"""What hipBLASLt and PyTorch write, and hipblaslt-bench takes, as the command line reads it."""

import pytest

from gemmgen.cli.sources import Problems
from gemmgen.model.errors import Error

COMMAND = "hipblaslt-bench --api_method c -m 24 -n 8 -k 16"
SIZES = "M: 24, N: 8, K: 16"
MESSAGES = """\
[HIPBLASLT][1][Trace] matmul
[2026-01-02 03:04:05][HIPBLASLT][77][Api][rocblaslt_matmul] A=0x10 Adesc=[type=R_16F rows=24] it's
rank 0: [2026-01-02 03:04:05][HIPBLASLT][Info][a_function] path=C:\\

rocblaslt warning: something is amiss
"""


def entry(keys):
    return f"- {{ function: matmul, {keys}, call_count: 3 }}\n"


@pytest.fixture
def read(tmp_path):
    """Every line must be understood."""

    def read(text, kind="yaml"):
        (tmp_path / "log").write_text(text)
        problems = Problems({kind: str(tmp_path / "log")}, [])
        problems.stop_if_faulty()
        return [line for _, line in problems.entries]

    return read


def sketches(lines):
    return [line.sketch for line in lines]


@pytest.mark.parametrize(
    "flags",
    [
        "--sm_count_target 8",
        "--adaptive",
        "--adaptive_measure_time 100",
        "--adaptive_stability_window 4",
        "--hybrid_assignment_policy Auto",
        "--streamk_tile_scheduling on",
        "--cotenant-cus 4",
        "--cotenant-max-occupancy 2",
    ],
)
def test_a_flag_that_steers_only_hipblaslt_is_noted(read, capsys, flags):
    assert sketches(read(f"{flags} -m 24 -n 8 -k 16", "lines")) == sketches(read(entry(SIZES)))
    assert capsys.readouterr().err.endswith(f"only hipBLASLt: {flags.split()[0]}\n")


def test_ulp_verifies(read):
    assert read("--ulp", "lines")[0].flags.verify
    assert read("- {ulp_check: 1}")[0].flags.verify


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ("pointer_mode: 0, activation_arg0: 0, activation_arg1: 0", ""),
        ("pointer_mode: 4, scaleAlpha_vector: false", "--scaleAlpha_vector"),
        (
            "activation_type: clamp, activation_arg0: -1.5, activation_arg1: 6",
            "--activation_type clamp --activation_arg1 -1.5 --activation_arg2 6",
        ),
        (
            "activation_type: clamp, activation_arg1: 1, activation_arg2: .inf",
            "--activation_type clamp --activation_arg1 1",
        ),
        ("adaptive: true, measure_time: 2.0, min_iters: 5, solution_index_list: [3, 1]", ""),
        ("swizzle_a: false, batch_offset_a: 0, a2a_world: 1, fast_check: 0, placement: ''", ""),
        ("scaleA: Scalar, scaleB: Vector, aux_type: invalid", "--scaleA 1 --scaleB 2"),
        (
            "a_type: f4_r, scaleA: Block_32_UE8M0, scaleABlockRowSize: 32, scaleBBlockColSize: 0",
            "--a_type f4_r --scaleA 3 --scale_type e8_r",
        ),
        (
            "a_type: f8_r, b_type: f8_r, scaleA: 4, scaleB: 4",
            "-r f8_r --c_type h --d_type h --scaleA 4 --scaleB 4",
        ),
        ("a_type: i4_r, transA: T, scaleA: 1006, int4_encoding: 1", "--a_format int4:32"),
        ("b_format: 'int4:32', int4_encoding: 0", "--b_format int4:32"),
        ("scaleA: none, log_function_name: true", ""),
        ("activation: RELU, transA: t", "--bias_vector --activation_type relu --transA T"),
        ("activation: None", "--bias_vector"),
    ],
)
def test_an_entry_stands_for_its_flags(read, keys, flags):
    (expected,) = sketches(read(f"{COMMAND} {flags}", "lines"))
    assert sketches(read(entry(f"{SIZES}, {keys}"))) == [expected]


def test_the_entry_of_a_grouped_call(read):
    first = "m: 8, n: 4, k: 2, lda: 10, lde: 8, stride_d: 0, stride_e: 0,"
    second = "m: 9, n: 5, k: 2, lda: 9, lde: 9, stride_d: 0 stride_e: 0"
    (line,) = read(entry(f"grouped_gemm:  {first} {second}, use_e: true"))
    flags = "--grouped_gemm -m 8 -m 9 -n 4 -n 5 -k 2 --lda 10 --lda 9 --lde 8 --lde 9 --use_e"
    assert [line.sketch] == sketches(read(flags, "lines"))


@pytest.mark.parametrize("kind", ["lines", "yaml"])
def test_the_lines_of_other_levels_are_passed_over(read, kind):
    log = f"{MESSAGES}{COMMAND}\n{MESSAGES}{COMMAND} -i 1\n{entry(SIZES) * 2}{MESSAGES}"
    assert sketches(read(log, kind)) == sketches(read(COMMAND, "lines")) * 2


def test_a_command_may_follow_a_levels_prefix_or_precede_a_comment(read):
    log = f"[HIPBLASLT][1][Bench] {COMMAND}\n-m 24 -n 8 -k 16 # [HIPBLASLT][1]"
    assert sketches(read(log, "lines")) == sketches(read(COMMAND, "lines")) * 2


def test_a_log_of_the_other_kind_names_the_flag_for_it(read):
    with pytest.raises(Error, match="holds no problem; --from takes commands, and --yaml a prof"):
        read(entry(SIZES), "lines")


def types(a, d):
    return f"a_type: {a}, b_type: {a}, c_type: {d}, d_type: {d}"


SCALED = f"scaleA: f32_r, scaleB: f32_r, {types('f8_r', 'bf16_r')}"
FP8 = "-r f8_r --c_type bf16_r --d_type bf16_r"


@pytest.mark.parametrize(
    ("signature", "keys", "flags"),
    [
        (
            "GemmTunableOp_float_NN,nn_24_8_16",
            f"transA: n, {types('f32_r', 'f32_r')}, bias_type: xf32_r, compute_type: xf32_r",
            "-r s --compute_type xf32_r",
        ),
        (
            "GemmTunableOp_c10::complex<float>_NN,nn_24_8_16,Default,0.01",
            f"alpha: (1.0000, -2.0000), {types('f32_r', 'f32_r')}, compute_type: f32_c",
            "-r c --alphai -2",
        ),
        (
            "GemmStridedBatchedTunableOp_Half_NN,nn_24_8_16_B_4",
            "stride_a: 0, batch_count: 4",
            "--batch_count 4 --stride_a 0 --any_stride",
        ),
        ("Scaled,tn_24_8_16_rw_0_bias_None", SCALED, f"{FP8} --scaleA 1 --scaleB 1"),
        (
            "Scaled,tn_24_8_16_rw_1_bias_BFloat16",
            f"{SCALED}, bias_type: bf16_r",
            f"{FP8} --scaleA 2 --scaleB 2 --bias_vector",
        ),
    ],
)
def test_a_row_of_tunableop(read, signature, keys, flags):
    row = f"{signature},BLAS_PARAMS: - {{ function: matmul, {SIZES}, {keys} }}"
    (expected,) = sketches(read(f"{COMMAND} {flags}", "lines"))
    assert sketches(read(f"Validator,PT_VERSION,2.11.0\n{row}\n")) == [expected]
