"""Strategies for everything that a call may vary in."""

from typing import NamedTuple

from hypothesis import strategies as st

from tests.support.quantized import FORMATS, Format

MODES = ["strided", "array", "grouped", "ragged-m", "ragged-n", "ragged-k"]
E4, E5, E4U, E5U = "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"
_FROM_BYTES = ["bfloat16", "float16", "float32"]
TYPES = {
    "halves": [(x, x, d) for x in ("float16", "bfloat16") for d in (x, x, x, "float32", E4)],
    "wide": [
        *((x, x, x) for x in ("float32", "float64", "complex64", "float32", "complex128")),
        ("float32", "complex64", "complex64"),
        ("complex128", "float64", "complex128"),
    ],
    "bytes": [
        *(("int8", "int8", d) for d in ("int32", "int32", "int32", "int8", *_FROM_BYTES)),
        *((a, b, d) for a, b in [(E4, E4), (E4, E5), (E5U, E4U)] for d in (*_FROM_BYTES, a)),
    ],
}
"""A's, B's and the output's. The usual ones are there several times."""
EACH = "one for each problem"


class Layout(NamedTuple):
    """`shift` is in elements, from an aligned start."""

    transposed: bool
    padding: str
    shift: int
    oddity: str | None


class Quantization(NamedTuple):
    """A factor is the transpose of a matrix in this format if it `is_turned`."""

    name: str
    form: Format
    is_turned: bool


class Sizes(NamedTuple):
    """Groups have sizes up to these."""

    batch: tuple[int, ...]
    m: int
    n: int
    k: int


class Case(NamedTuple):
    """With `is_exact` all values are small integers. `is_unruly` spoils offsets or device sizes."""

    mode: str
    types: tuple[str, str, str]
    layouts: dict[str, Layout]
    alpha: complex | str
    beta: complex | str | None
    in_place: bool
    bias: bool
    scaled: bool
    conjugated: str
    compute: str
    epilogue: str | None
    gate: str | None
    broadcast: str
    has_device_sizes: bool
    is_unruly: bool
    is_exact: bool
    quantized: tuple[Quantization, ...] = ()
    output_block: int = 0
    taken: str = ""
    cutter: str | None = None
    reduction: tuple[str, int | None] | None = None


def _one_of(*values):
    return st.sampled_from(values)


_TIDY = st.builds(
    Layout, st.booleans(), _one_of("aligned", "aligned", "none"), *map(st.just, (0, None))
)
_UNTIDY = st.builds(
    Layout,
    st.booleans(),
    _one_of("none", "aligned", "odd"),
    _one_of(0, 0, 1, 2, 3, 4),
    _one_of(None, None, None, None, "stepped", "reversed", "batch-last", "interleaved"),
)


@st.composite
def cases(draw, mode, kind):
    types = draw(st.sampled_from(TYPES[kind]))
    is_complex, is_integer = "complex" in types[2], types[2] == "int32"
    is_exact = types[0] == "int8" or draw(_one_of(True, True, False))
    layout = draw(_one_of(_TIDY, _UNTIDY))
    layouts = {name: draw(layout) for name in "abcd"}
    if kind == "bytes" and draw(st.booleans()):
        # Only so do bytes reach the hopper family.
        layouts |= {x: layouts[x]._replace(transposed=x == "b") for x in "ab"}
    fraction = 3 if is_integer else 0.5 - 2j if is_complex else -0.5
    epilogues = [None, None, "positions"]
    if not is_complex and not is_integer:
        epilogues += ["relu", *([] if is_exact else ["gelu", "silu"])]
        epilogues += ["gated" if is_exact else "swiglu"] * (mode != "ragged-n")
    epilogue = draw(st.sampled_from(epilogues))
    gate = draw(_one_of("halves", "interleaved")) if epilogue in ("gated", "swiglu") else None
    beta = draw(_one_of(None, None, None, 0, 1, fraction, EACH))
    return Case(
        mode,
        types,
        layouts,
        alpha=draw(_one_of(1, 1, 1, 1, 1, fraction, fraction, EACH, EACH, 0)),
        beta=beta,
        in_place=beta is not None and not gate and draw(st.booleans()),
        bias=draw(_one_of(False, False, True)),
        scaled=not is_integer and draw(_one_of(False, False, False, True)),
        conjugated=draw(_one_of("", "a", "b", "ab")) if is_complex else "",
        compute=draw(_one_of("strict", "strict", "tf32")) if types[0] == "float32" else "strict",
        epilogue=epilogue,
        gate=gate,
        broadcast=draw(_one_of("", "", "", "a", "b")),
        has_device_sizes=mode == "grouped" and draw(st.booleans()),
        is_unruly=draw(st.booleans()),
        is_exact=is_exact,
    )


@st.composite
def partly_quantized(draw, plain):
    """Of the `plain` cases whose types allow it, some get quantized factors or outputs."""
    case = draw(plain)
    a, _, d = case.types
    if d in ("float64", "complex64", "complex128"):
        return case
    if names := draw(_one_of("", "", "", "", "b", "a", "b" if a in _FROM_BYTES else "ab")):
        factors = draw(_formats(names) if a in _FROM_BYTES else _scaled_bytes(names, case.types))
        case = case._replace(quantized=factors, has_device_sizes=False)
        d = "float32" if "int" in d else d
        last = factors[-1]
        shares_scales = last.name == "b" and last.form.block[not last.is_turned] != 1
        if case.gate and shares_scales and case.mode in ("array", "grouped"):
            # A table of such matrices cannot be cut into halves.
            case = case._replace(gate="interleaved")
    # Past the last offset, a quantized output cannot be C.
    can_hold = case.mode != "ragged-n" and (case.mode != "ragged-m" or case.beta is None)
    if can_hold and case.is_exact and (block := draw(_one_of(*[0] * 6, 32, 128))):
        case = case._replace(output_block=block, in_place=False, has_device_sizes=False)
        d = draw(_one_of(E4, E4, E5, "int8"))
    return case._replace(types=(*case.types[:2], d))


@st.composite
def partly_indexed(draw, plain):
    """Of the `plain` cases, some get taken operands, counts or segments, and a reduction."""
    case = draw(plain)
    cutters = [None, None, *["segments"] * ("ragged" not in case.mode)]
    cutters += ["counts"] * (case.mode == "strided" and not case.output_block)
    taken = {"array": "", "grouped": "", "ragged-k": "ab"}.get(case.mode, "abcd")
    for name, form, is_turned in case.quantized if "ragged" in case.mode else ():
        is_a_stack = case.mode == {"a": "ragged-n", "b": "ragged-m"}[name]
        if not is_a_stack and (is_turned or form.block[0] != 1):
            taken = taken.replace(name, "")  # Its rows have no scales of their own.
    functions = _one_of("sum", "sum" if "complex" in case.types[2] else "max")
    # With counts, a value for each row would need an `out`.
    cutter = draw(st.sampled_from(cutters))
    reductions = st.none() | st.tuples(functions, _one_of(*[-1] * (cutter != "counts"), -2, None))
    case = case._replace(
        taken="".join(x for x in taken if draw(_one_of(False, False, True))),
        cutter=cutter,
        reduction=draw(reductions) if case.is_exact else None,
    )
    return case._replace(has_device_sizes=False) if case.cutter or case.reduction else case


_SIDES = _one_of(1, 1, 1, 16, 32, 128, 256, None)


def _formats(name):
    known = st.sampled_from(list(FORMATS.values()))
    other = st.builds(lambda x, *block: x._replace(block=block), known, _SIDES, _SIDES)
    return st.tuples(st.builds(Quantization, st.just(name), known | other, st.booleans()))


@st.composite
def _scaled_bytes(draw, names, types):
    """Both have one block along k."""
    depth, factors = draw(_one_of(128, 128, 16, 32, 64, 256, None)), []
    for name in names:
        is_turned, scales = draw(st.booleans()), draw(_one_of("float32", "uint8", "bfloat16"))
        block = (draw(_SIDES), depth)[:: 1 if is_turned == (name == "b") else -1]
        factors.append(Quantization(name, Format(types[name == "b"], scales, block), is_turned))
    return tuple(factors)


def cases_for_hopper(mode, kind):
    """Its factors have aligned rows, which no offset cuts. Rows of bytes must run along k."""
    is_transposed = {"ragged-m": {"a": False}, "ragged-n": {"b": True}}.get(mode, {})
    if mode == "ragged-k":
        is_transposed = {"a": True, "b": False}
    elif kind == "bytes":
        is_transposed = {"a": False, "b": True}

    def suited(case):
        layouts = case.layouts | {
            x: Layout(is_transposed.get(x, case.layouts[x].transposed), "aligned", 0, None)
            for x in "ab"
        }
        if case.gate == "interleaved":
            layouts["d"] = layouts["d"]._replace(transposed=False)
        types = tuple({E4U: E4, E5U: E5}.get(x, x) for x in case.types)
        return case._replace(layouts=layouts, types=types)

    suitable = cases(mode, kind).map(suited)
    # It adds up no segments of tables.
    return suitable if mode in ("array", "grouped") else partly_indexed(suitable)


def cases_that_fold(kind):
    """One factor is shared along the last batch axis, and no index or gate stands in the way."""

    def shared(case, factor):
        epilogue = None if case.epilogue == "positions" else case.epilogue
        return case._replace(broadcast="b" if case.gate else factor, epilogue=epilogue)

    return st.builds(shared, cases("strided", kind), _one_of("a", "b"))


def sizes_that_fold():
    """Problems with few rows and columns, which together fill several tiles."""
    batch = st.lists(st.integers(2, 9), min_size=1, max_size=2).map(tuple)
    sides = [_one_of(1, 1, 2, 4, 8, 16) | st.integers(1, 24)] * 2
    return st.lists(st.builds(Sizes, batch, *sides, st.integers(1, 80)), min_size=2, max_size=2)


def _near_edges(largest):
    """Tiles end at multiples of 8, and most often at powers of two."""
    edges = [x for x in (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512) if x <= largest]
    near = [x + step for x in edges for step in (0, 0, 0, -1, 1, 8)]
    return st.sampled_from([0, 1, 2, 3, *near]) | st.integers(1, largest)


@st.composite
def size_lists(draw, largest):
    """Several of one kind, which mostly share their kernels."""
    small, large = _near_edges(24), _near_edges(largest)
    counts, sides = draw(
        _one_of(
            (st.integers(0, 5), (large, large, large)),
            (st.integers(1, 5), (large, large, large)),
            (st.integers(1, 70), (small, small, small)),
            (st.integers(1, 3), (st.integers(1, 4), large, large)),
            (
                st.integers(1, 2),
                (_near_edges(48), _near_edges(48), st.integers(2000, 24 * largest)),
            ),
        )
    )
    batch = st.tuples(counts, *[_one_of(2, 3, 4)] * draw(_one_of(0, 0, 0, 1)))
    return [draw(st.builds(Sizes, batch, *sides)) for _ in range(3)]
