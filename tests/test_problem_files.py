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


def sizes(lines):
    return [tuple(line.sketch.sizes[x] for x in "mnk") for line in lines]


@pytest.mark.parametrize("no", ["no", "off", "No", "false", "0"])
@pytest.mark.parametrize("yes", ["yes", "ON"])
def test_yaml_booleans_are_yamls(read, no, yes):
    (line,) = read(f"- {{M: 0x10, bias_vector: {no}, gradient: {no}, scaleA: {yes}}}", "yaml")
    assert (line.flags.bias_vector, line.flags.scale_a, line.flags.m) == (False, 1, ["16"])


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("{<<: [*x, *y], function: matmul, K: 7}", (8, 9, 7)),
        ("{<<: [*y, {N: 1, K: 2}], M: 3}", (3, 9, 2)),
        ("{<<: *x, M: 5}", (5, 128, 128)),
    ],
)
def test_yaml_merges_are_yamls(read, test, expected):
    text = f"Definitions: [&x {{M: 8}}, &y {{N: 9}}]\nTests:\n- {test}"
    assert sizes(read(text, "yaml")) == [expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- {M: 1, matrix_size: {M: 8, N: 9}, K: 7}", [(8, 9, 7)]),
        ("- {matrix_size: {M: 8}, arguments: {M: 1, N: 9}, K: 7}", [(8, 9, 7)]),
        ("- {M: 2..6..2, N: 9, K: 7, matrix_size: }", [(2, 9, 7), (4, 9, 7), (6, 9, 7)]),
        ("Defaults: {M: 1, N: 9, of_a_later_release: 1}\nTests: [{M: 8, K: 7}]", [(8, 9, 7)]),
        (
            "Tests: [&x {M: 8, N: 9, K: 7}]\n---\nTests: [&x {M: 1, N: 2, K: 3}]",
            [(8, 9, 7), (1, 2, 3)],
        ),
        ("- {grouped_gemm: 2, matrix_size: [{M: 8}, {N: 9}], K: 7}", [((8, 128), (128, 9), 7)]),
    ],
)
def test_tests_are_expanded_as_hipblaslt_expands_them(read, text, expected):
    assert sizes(read(text, "yaml")) == expected


def test_the_commands_own_flags_apply_to_every_line(read):
    assert [x.flags.iters for x in read(f"{LINE} -i 1000\n{LINE}", iters=10)] == [10, 10]


OUTRIGHT = "--array a:s:m,k --array b:s:k,n --array d:s:m,n"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-m -1", "-m is '-1'"),
        ("-m 1024,2048", "repeat the flag for each group"),
        ("--transA X", "--transA is 'X'"),
        ("-r f6_r", "--precision is 'f6_r'"),
        ("--gpu_timer", "No such option: --gpu_timer"),
        ("--alpha", "--alpha"),
        ("--algo_method", "--algo_method needs a value"),
        ("--swizzleA", "--swizzleA is not supported"),
        ("--amaxScaleA", "--amaxScaleA is not supported"),
        ("--gradient --activation_type relu", "needs --use_e"),
        ("--scaleA 9", "--scaleA is 9; it must be 0 or"),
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
    assert len(read(f"{PROFILE}\n- {{M: 8, swizzle_a: true}}\n- just text", "yaml")) == 1
    first, second, _ = capsys.readouterr().err.splitlines()
    assert "line 2: --swizzleA is not supported" in first
    assert "line 3: a problem must be a mapping" in second


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("bias_vector: maybe", "bias_vector is 'maybe'; it must be true or false"),
        ("M: ", "M has no value"),
        ("use_e: ", "use_e has no value"),
        ("M: []", "M is an empty list"),
        ("M: 9..8", "holds no number"),
        ("a_type: non-supported type", "--a_type is 'non-supported type'"),
        ("swizzle_a: true", "--swizzleA is not supported"),
        ("batch_offset_a: 4", "batch_offset_a is not supported"),
        ("scaleA: f32_r", "may be one value or a vector"),
        ("grouped_gemm: 1000000", "number of groups, up to 10000"),
        ("arguments: {grouped_gemm: 2}", "one of the test's own keys"),
    ],
)
def test_a_case_that_would_be_misread_is_refused(read, capsys, keys, reason):
    assert len(read(f"- {{M: 8}}\n- {{{keys}}}", "yaml")) == 1
    (said,) = capsys.readouterr().err.splitlines()
    assert "file, line 2: " in said
    assert reason in said


def nested(step, levels):
    """Anchors that each hold the one before."""
    steps = (f"a{i + 1}: &a{i + 1} {step.replace('@', f'*a{i}')}" for i in range(levels))
    return "\n".join(["a0: &a0 {M: 8}", *steps, f"Tests: [*a{levels}]"])


TEN = str(list(range(1, 11)))
BLOW_UPS = {
    "lists": (nested(f"[{', '.join('@' * 10)}]", 10), "aliases stand for more than 250000"),
    "merges": (nested(f"{{<<: [{', '.join('@' * 10)}]}}", 10), "aliases stand for more than"),
    "chain": (nested("[@]", 2000), "nest more than 32 deep"),
    "brackets": ("[" * 5000, "line 1: lists and mappings nest more than 32 deep"),
    "own list": ("&x [*x]", "line 1: the anchor x holds itself"),
    "own merge": ("- &x {<<: *x}", "line 1: the anchor x holds itself"),
    "product": (
        f"- {{M: &x {TEN}, N: *x, K: *x, lda: *x, ldb: *x, ldc: *x, ldd: *x, alpha: *x}}",
        "line 1: the file makes more than 250000 cases",
    ),
    "sum": (f"- {{M: {TEN}, N: 1..9999}}\n" * 3, "line 3: the file makes more than 250000"),
    "range": ("- {M: 1..999999999999}", "more than 250000 cases"),
    "sizes of groups": ("- {grouped_gemm: 2, M: 1..999999999999}", "more than 250000 cases"),
    "groups": ("- {grouped_gemm: 10000, alpha: 1..30}", "more than 250000 cases"),
}


@pytest.mark.parametrize("name", BLOW_UPS)
def test_a_small_file_that_stands_for_too_much_is_refused(read, name):
    text, reason = BLOW_UPS[name]
    with pytest.raises(Error, match=reason):
        read(text, "yaml")


def test_includes_that_multiply_are_refused(read, tmp_path):
    for level in range(9):
        (tmp_path / str(level)).write_text(f"include: {level + 1}\n" * 10)
    (tmp_path / "9").write_text("- {M: 8}")
    with pytest.raises(Error, match="file, line 1: more than 100 files are included"):
        read("include: 0", "yaml")


@pytest.mark.parametrize(
    ("text", "kind", "encoding", "reason"),
    [
        ("# nothing\n", "lines", "utf-8", "holds no problem"),
        ("", "yaml", "utf-8", "holds no problem"),
        (LINE, "lines", "utf-16", "is not UTF-8 text"),
        (f"{PROFILE}\n- {{M: [8}}\n", "yaml", "utf-8", "line 2: expected"),
        ("\ninclude: absent.yaml", "yaml", "utf-8", "line 2: .*absent.yaml cannot be read"),
        ("- {M: *sizes}", "yaml", "utf-8", "undefined alias 'sizes'.*include hipblaslt_common"),
        ("- &x {M: 8}\n- &x {M: 9}", "yaml", "utf-8", "line 2: found duplicate anchor 'x'"),
        ("- {M: 8}\n- {N: 1:32}", "yaml", "utf-8", "line 2: .*put a range in quotes"),
        ("- {M: 8}\n- {N: !!int x}", "yaml", "utf-8", "line 2: a value is not of the type"),
        ("- {M: 8}\n- {N: \0}", "yaml", "utf-8", "line 2: special characters"),
        ("include: file", "yaml", "utf-8", "includes itself"),
    ],
)
def test_a_file_that_cannot_be_read(read, text, kind, encoding, reason):
    with pytest.raises(Error, match=reason):
        read(text, kind, encoding)
