"""Takes the operands of `einsum` two at a time. Dynamo traces this."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from gemmgen.calls.options import SUBSCRIPTS
from gemmgen.model.errors import ArgumentError
from gemmgen.model.subscripts import Pair, terms_of

Multiply = Callable[[Any, Any, dict[str, Any]], Any]

_FOR_EVERY_PAIR = ("compute", "stream", "max_workspace")
_NEEDING_COLUMNS = ("activation", "gate", "epilogue")
_LEAST_ELEMENTS_SUMMED_ALONE = 2**14
_CONJUGATES = {"conj_a": "conj_b", "conj_b": "conj_a"}


def check_count(count: int, options: dict[str, Any]) -> None:
    if count < 2:
        raise ArgumentError(f"einsum needs two operands or more, but has {count}")
    if options.get("batch_axis", 0) != 0:
        raise ArgumentError("batch_axis is given, but einsum's subscripts place every axis")
    for name in _CONJUGATES if count > 2 else ():
        if options.get(name):
            raise ArgumentError(f"{name} is given, which needs exactly two operands")


def in_pairs(
    multiply: Multiply, pairs: Sequence[Pair], operands: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Contracts the operands pair by pair. The options act on the last pair's result."""
    made, common = [*operands], _common(options)
    for left, right, subscripts in pairs[:-1]:
        made.append(multiply(made[left], made[right], {**common, SUBSCRIPTS: subscripts}))
        # Each is used once, so its memory can serve a later one.
        made[left] = made[right] = None
    left, right, subscripts = pairs[-1]
    return multiply(made[left], made[right], {**options, SUBSCRIPTS: subscripts})


def summed_alone(
    multiply: Multiply,
    one_like: Callable[[Any], Any],
    operands: Sequence[Any],
    options: dict[str, Any],
    lone: str,
) -> tuple[Any, Any, dict[str, Any]]:
    """The pair and its options, once each large operand is summed along its own `lone` labels.

    The product would otherwise multiply each of those terms. A narrow type is left as it is, since
    its sums would be rounded. The subscripts must have no ellipsis.
    """
    given, _, output = options[SUBSCRIPTS].partition("->")
    made, terms = [*operands], given.split(",")
    for i, x in enumerate(operands):
        kept = "".join([y for j, y in enumerate(terms[i]) if y not in lone + terms[i][:j]])
        is_large = x.dtype.itemsize >= 4 and prod(x.shape) >= _LEAST_ELEMENTS_SUMMED_ALONE
        if is_large and any(y in lone for y in terms[i]):
            own = {**_common(options), SUBSCRIPTS: f"{terms[i]},->{kept}", "compute": "strict"}
            made[i], terms[i] = multiply(x, one_like(x), own), kept
    return made[0], made[1], {**options, SUBSCRIPTS: f"{terms[0]},{terms[1]}->{output}"}


def _common(options: dict[str, Any]) -> dict[str, Any]:
    return {x: options[x] for x in _FOR_EVERY_PAIR if x in options}


def may_need_columns(options: dict[str, Any]) -> bool:
    return any(options.get(x) is not None for x in _NEEDING_COLUMNS)


def with_columns_last(subscripts: str) -> str:
    """Two operands' subscripts in the other order, if the first has the result's columns alone, or
    the second its rows. Otherwise nothing."""
    inputs, output = terms_of(subscripts)
    if len(inputs) != 2:
        return ""
    (a, b), last = inputs, "__" + output.rpartition(".")[2]
    row, column = last[-2], last[-1]
    is_turned = column not in b if column in a else row in b and row not in a and column not in b
    return f"{b},{a}->{output}" if is_turned else ""


def turned(options: dict[str, Any], subscripts: str) -> dict[str, Any]:
    """The options for the operands in the other order, which has these subscripts."""
    return {
        **{_CONJUGATES.get(name, name): x for name, x in options.items()},
        SUBSCRIPTS: subscripts,
    }
