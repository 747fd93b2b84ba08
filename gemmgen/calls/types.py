"""Which types a call's operands may have together, and whether its epilogue stays integer."""

from collections.abc import Collection, Mapping

from gemmgen.calls.options import Settings
from gemmgen.model.dtypes import FACTORS, INTEGERS, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.formula import Kind
from gemmgen.model.quantization import BYTES, WIDENED, product_type, scales_of
from gemmgen.model.refused_types import refusal
from gemmgen.model.roles import Place, argument_name, number_in, role_of


def check_types(dtypes: Mapping[str, DType], numbers: Collection[str], settings: Settings) -> bool:
    """Refuses types that do not go together, and returns whether the epilogue stays integer.

    `numbers` names the operands that are no arrays.
    """
    if dtypes["a"] not in FACTORS and scales_of("a") not in dtypes:
        raise ArgumentTypeError(refusal("a", dtypes["a"]))
    is_quantized = any(scales_of(x) in dtypes for x in "ab")
    given, dtypes = dtypes["a"], _as_if_plain(dtypes)
    a = dtypes["a"]
    factors = f"{'the factors multiply as' if is_quantized or a != given else 'a has type'} {a}"
    reduced = {name: x for name, x in dtypes.items() if name in settings.reduced}
    dtypes = {name: x for name, x in dtypes.items() if name not in reduced}
    _check_operands(dtypes, numbers, settings, factors)
    if settings.compute == "tf32" and a.real != DType.FLOAT32:
        raise ArgumentError(f"compute is 'tf32', but {factors}, not float32 or complex64")
    for name in ("activation", "gate") if a.parts > 1 else ():
        if value := getattr(settings, name):
            raise ArgumentError(f"{name} is {value!r}, but a has complex type {a}")
    for name, dtype in reduced.items():
        if dtype != (needed := reduced_type(name, dtypes, settings)):
            raise ArgumentTypeError(
                f"{argument_name(name)} has type {dtype}, but is a reduction, of type {needed}"
            )
    return _stays_integer(dtypes, settings)


def reduced_type(output: str, dtypes: Mapping[str, DType], settings: Settings) -> DType:
    """A reduced output's type: the epilogue's, or its real part's if the reduced value is real."""
    assert settings.epilogue
    dtypes = _as_if_plain({x: y for x, y in dtypes.items() if role_of(x).part_of != "d"})
    a, number = dtypes["a"], number_in(output)
    if a == DType.INT8 and _why_floating(dtypes, settings) is None:
        return DType.INT64
    kinds = _kinds(dtypes, settings, _kind(a.floating))
    if kinds[settings.epilogue.results[number]] < Kind.COMPLEX:
        return a.floating.real
    if settings.epilogue.reductions[number] != ("sum", settings.reduced[output]):
        raise ArgumentTypeError(
            "epilogue takes the max of a complex number; take that of its abs()"
        )
    return a.floating


def _as_if_plain(dtypes: Mapping[str, DType]) -> Mapping[str, DType]:
    """The types of a call with nothing quantized that follows the same rules."""
    plain = {name: x for name, x in dtypes.items() if role_of(name).part_of not in ("a", "b")}
    for name in (x for x in plain if not _is_input(x) and scales_of(x) in dtypes):
        _check_quantized_output(name, dtypes)
        plain[name] = DType.FLOAT32
        if name == "d" and "c" in plain:
            if plain["c"] not in WIDENED:
                raise ArgumentTypeError(
                    f"c has type {plain['c']}; where out is Quantized, it must be"
                    f" {' or '.join(WIDENED)}"
                )
            plain["c"] = DType.FLOAT32
    if not (quantized := [x for x in "ab" if scales_of(x) in dtypes]):
        is_mixed = "b" in plain and plain["a"].real == plain["b"].real
        return plain | dict.fromkeys("ab" * is_mixed, product_type(dtypes))
    if "b" not in dtypes:
        return plain | {"a": product_type(dtypes)}  # An empty list is refused for its length.
    a, b = dtypes["a"], dtypes["b"]
    is_widened = len(quantized) == 1 and dtypes["b" if "a" in quantized else "a"] in WIDENED
    if not (is_widened or (a in BYTES and b in a.partners)):
        shown = (f"{x} is {'quantized ' * (x in quantized)}{dtypes[x]}" for x in "ab")
        raise ArgumentTypeError(
            f"{' and '.join(shown)}; a quantized factor takes another that is plain"
            f" {' or '.join(WIDENED)}, or else both must be fp8 of one family, or int8"
        )
    return plain | dict.fromkeys("ab", product_type(dtypes))


def _check_quantized_output(name: str, dtypes: Mapping[str, DType]) -> None:
    values, scales, factors = dtypes[name], dtypes[scales_of(name)], product_type(dtypes)
    if values not in BYTES or scales != DType.FLOAT32 or DType.FLOAT32 not in factors.outputs:
        raise ArgumentTypeError(
            f"{argument_name(name)} is quantized {values} with {scales} scales, and the factors are"
            f" {factors}; it must be fp8 or int8 with float32 scales, and their sums float32"
        )


def _stays_integer(dtypes: Mapping[str, DType], settings: Settings) -> bool:
    """Whether nothing after int8's sums is floating-point.

    It refuses an epilogue that cannot take its operands, or cannot give the outputs.
    """
    a = dtypes["a"]
    reason = _why_floating(dtypes, settings) if a == DType.INT8 else None
    if a == DType.INT8 and reason is None:
        return True
    kinds = _kinds(dtypes, settings, _kind(a.floating))
    if Kind.COMPLEX in kinds and a.parts == 1:
        raise ArgumentTypeError(f"epilogue uses a complex number, but a has type {a}")
    for name in (x for x, y in dtypes.items() if not _is_input(x) and y.parts < a.parts):
        number = number_in(name)
        if name == "d" and "c" in dtypes:
            raise ArgumentTypeError(
                "c is given, but out is real and the product complex;"
                " pass it in extras=, and add it in the epilogue"
            )
        if not settings.epilogue or kinds[settings.epilogue.results[number]] == Kind.COMPLEX:
            raise ArgumentTypeError(
                f"{argument_name(name)} has type {dtypes[name]}, but the result is complex;"
                f" it must be {a}, unless an epilogue returns its .real, its .imag or its abs()"
            )
    if any(not _is_input(name) and x == DType.INT32 for name, x in dtypes.items()):
        raise ArgumentTypeError(
            f"{reason}, so the result cannot be int32;"
            f" out_dtype or out must name {' or '.join(a.outputs[1:])}"
        )
    return False


def _check_operands(
    dtypes: Mapping[str, DType], numbers: Collection[str], settings: Settings, factors: str
) -> None:
    def is_accepted(name: str, dtype: DType) -> bool:
        try:
            _stays_integer({**dtypes, name: dtype}, settings)
        except ArgumentTypeError:
            return False
        return True

    a, d = dtypes["a"], dtypes.get("d", dtypes["a"])
    # What other types are measured against is checked first.
    arrays = [name for name in dtypes if name not in numbers]
    for name in sorted(arrays, key=lambda x: (x != "b", _is_input(x))):
        role = role_of(name)
        other, choices = "d" if role.may_be_the_output else "a", role.types.of_arrays(a, d)
        if dtypes[name] not in choices and other in dtypes:
            # With none, the call has a second mistake.
            accepted = [x for x in choices if is_accepted(name, x)] or choices
            where = factors if other == "a" else f"out has type {d}"
            raise ArgumentTypeError(
                f"{argument_name(name)} has type {dtypes[name]}; where {where},"
                f" it must be {' or '.join(accepted)}"
            )


def _is_input(operand: str) -> bool:
    return role_of(operand).place != Place.OUTPUT


def _why_floating(dtypes: Mapping[str, DType], settings: Settings) -> str | None:
    """Why int8's sums must be converted to float32, or None if they need not be."""
    if settings.activation:
        return f"activation is {settings.activation!r}"
    for name, dtype in dtypes.items():
        if role_of(name).types.is_real:
            return f"{argument_name(name)} is given"
        if role_of(name).place == Place.TERM and dtype not in INTEGERS:
            return f"{name} is not an integer"
    if max(_kinds(dtypes, settings, Kind.INTEGER), default=Kind.INTEGER) > Kind.INTEGER:
        return "epilogue leaves the integers"
    return None


def _kinds(dtypes: Mapping[str, DType], settings: Settings, product: Kind) -> list[Kind]:
    if settings.epilogue is None:
        return []
    products = [product] * settings.products
    extras = [_kind(dtypes.get(name, DType.INT64)) for name in settings.extras]
    return settings.epilogue.kinds(products + extras)


def _kind(dtype: DType) -> Kind:
    if dtype == DType.BOOL:
        return Kind.BOOLEAN
    return Kind.COMPLEX if dtype.parts > 1 else Kind.INTEGER if dtype in INTEGERS else Kind.REAL
