"""Lines and YAML, as --from and --yaml read them."""

import pytest

from gemmgen.cli.sources import Problems
from gemmgen.model.errors import Error

LINE = "hipblaslt-bench -m 24 -n 8 -k 16 --transA T --beta -1"
PROFILE = (
    "- { function: matmul, M: 24, N: 8, K: 16, lda: 16, ldb: 16, ldc: 24, ldd: 24, stride_a: 0,"
    " alpha: 1.000000, alphai: 0.000000, beta: -1.000000, transA: T, transB: N, batch_count: 1,"
    " scaleA: 0, swizzleA: false, gradient: false, use_e: false, bias_vector: false,"
    " bias_source: d, a_type: f16_r, scale_type: f32_r, bias_type: f32_r, compute_type: c_f32_r,"
    " algo_method: 2, activation_type: none, flush: false, any_stride: true, iters: 0,"
    " call_count: 64, solution_Name: Cijk_Alik }"
)


@pytest.fixture
def read(tmp_path):
    def read(text, kind="lines", encoding="utf-8", **given):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return [line for _, line in Problems({kind: str(tmp_path / "file"), **given}, []).entries]

    return read


def problems(lines):
    return [line.sketch.problem({}) for line in lines]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{LINE}\r\n",
        f"\n\n# from the profile\n  {LINE}  # the slow one\n\t\n",
        f"# {LINE} -k 9 \\\n{LINE}",
        f"$ HIP_VISIBLE_DEVICES=0 /opt/rocm/bin/{LINE}",
        f"     12 ./{LINE}\r",
        LINE.replace("hipblaslt-bench", '"C:\\Program Files\\AMD\\hipblaslt-bench.exe"'),
        LINE.replace("hipblaslt-bench", "/home/gemmgen/bin/gemmgen bench"),
        LINE.replace("hipblaslt-bench", ""),
        LINE.replace(" -k", " \\\r\n    -k"),
        LINE.replace(" ", "\N{NO-BREAK SPACE}"),
        LINE + " -v 1 --batch 1 --scaleA 0",
    ],
)
def test_a_line_as_people_save_it(read, text):
    assert problems(read(text)) == problems(read(LINE)) != []


@pytest.mark.parametrize(
    "text",
    [
        PROFILE,
        f"\ufeff# a run\r\n\r\n{PROFILE}\r\n",
        f"---\nDefinitions:\n  - &first {PROFILE[2:]}\nTests:\n- *first\n...",
        "Tests:\n- M: 24\n  N: 8\n  K: 16\n  alpha_beta: {beta: -1}\n  transA: T\n  transB: N\n",
    ],
)
def test_yaml_as_people_save_it(read, text):
    assert problems(read(text, "yaml")) == problems(read(LINE))


def test_yaml_lists_multiply_and_includes_share_anchors(read, tmp_path):
    (tmp_path / "common.yaml").write_text(
        "Types: &types\n- {a_type: s, b_type: s, c_type: s, d_type: s}\n- {a_type: h}\n"
    )
    text = """include: common.yaml
Tests:
- {name: x, function: {matmul: *types}, M: [8, 9], alpha: .NaN, norm_check: 1, threads: [1, 2]}
"""
    lines = read(text, "yaml")
    found = [(x.spec["a"].dtype, x.m) for x in problems(lines)]
    assert found == [("float32", 8), ("float32", 9), ("float16", 8), ("float16", 9)]
    assert all(x.flags.verify and x.flags.alpha == 0 for x in lines)


@pytest.mark.parametrize(
    "text",
    [
        "- {function: matmul, grouped_gemm: true, m: 8, n: 4, k: 2, m: 9, n: 5, k: 2, beta: 0}",
        "- {grouped_gemm: 2, matrix_size: [{M: 8, N: 4, K: 2}, {M: 9, N: 5, K: 2}, {M: 1}]}",
    ],
)
def test_yaml_groups(read, text):
    (line,) = read(text, "yaml")
    assert line.sketch.sizes == {"m": (8, 9), "n": (4, 5), "k": 2, "p": 2}


def test_the_commands_own_flags_apply_to_every_line(read):
    assert [x.flags.iters for x in read(f"{LINE} -i 1000\n{LINE}", iters=10)] == [10, 10]


OUTRIGHT = "--array a:s:m,k --array b:s:k,n --array d:s:m,n"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-m -1", "-m is '-1'"),
        ("-m 1024,2048", "repeat the flag for each group"),
        ("--transA X", "--transA is 'X'"),
        ("-r f4_r", "--precision is 'f4_r'"),
        ("--gpu_timer", "No such option: --gpu_timer"),
        ("--alpha", "--alpha"),
        ("--algo_method", "--algo_method needs a value"),
        ("--swizzleA", "--swizzleA is not supported"),
        ("--amaxD", "--amaxD is not supported"),
        ("--scaleA 3", "--scaleA is 3, but block scales"),
        ("--a_type f8_r", "--b_type is f16_r; where --a_type is f8_r"),
        ("--c_type s", "--c_type is f32_r; where --d_type is f16_r"),
        ("-r s --compute_type f32_bf16_r", "--compute_type is f32_bf16_r"),
        ("--compute_input_typeA f8_r", "--compute_input_typeA is f8_r"),
        ("--bias_vector --bias_source b", "--bias_source is 'b'"),
        ("--batch_count 2 --any_stride --stride_d 0", "out overlaps itself"),
        ("--lda 99999999999999999999999", "--lda is 9"),
        ("--mode ragged -m 1 -m 2 -n 1 -n 2", "groups cut only m"),
        ("--from other", "cannot name another file"),
        ("-m 'open", "no closing quotation"),
        ("Is supported 1", "Is supported 1"),
        (f"{OUTRIGHT} --transA T", "no meaning"),
        (f"{OUTRIGHT} --mode array", "a must be given by --table"),
        (f"{OUTRIGHT} --array bias:s:q", "the letter q"),
        (f"{OUTRIGHT} --array d1:s:m,n", "d1 has no part"),
        (f"{OUTRIGHT} --array x;y:s:m", "NAME:TYPE:SHAPE"),
        (f"{OUTRIGHT} --epilogue argument=0/system:0/return:1", "not valid: 'system:0'"),
        (f"{OUTRIGHT} --epilogue argument=0/exp:1/return:1", "not valid: 'exp:1'"),
        ("--array a:s:m,k", "b is missing"),
    ],
)
def test_a_bad_line_is_reported_with_its_number_and_hides_no_other(read, capsys, flags, reason):
    assert len(read(f"# first\n\n{flags}\n{LINE}")) == 1
    (said,) = capsys.readouterr().err.splitlines()
    assert "file, line 3: " in said
    assert reason in said


def test_a_bad_case_is_reported_with_its_line(read, capsys):
    assert len(read(f"{PROFILE}\n- {{M: 8, gradient: true}}\n- just text", "yaml")) == 1
    first, second, _ = capsys.readouterr().err.splitlines()
    assert "line 2: --gradient is not supported" in first
    assert "line 3: a problem must be a mapping" in second


@pytest.mark.parametrize(
    ("text", "kind", "encoding", "reason"),
    [
        ("# nothing\n", "lines", "utf-8", "holds no problem"),
        ("", "yaml", "utf-8", "holds no problem"),
        (LINE, "lines", "utf-16", "is not UTF-8 text"),
        (f"{PROFILE}\n- {{M: [8}}\n", "yaml", "utf-8", "line 2: expected"),
        ("\ninclude: absent.yaml", "yaml", "utf-8", "line 2: .*absent.yaml cannot be read"),
        ("include: file", "yaml", "utf-8", "includes itself"),
    ],
)
def test_a_file_that_cannot_be_read(read, text, kind, encoding, reason):
    with pytest.raises(Error, match=reason):
        read(text, kind, encoding)
