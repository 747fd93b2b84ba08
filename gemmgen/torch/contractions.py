"""`einsum` on tensors, as products that each have their pair's subscripts. Dynamo traces this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gemmgen.calls import pairing
from gemmgen.calls.options import SUBSCRIPTS
from gemmgen.model.errors import ArgumentError
from gemmgen.model.subscripts import labels_of, lone_labels, pairs_of, terms_of
from gemmgen.torch.options import constant


def is_recordable(operands: Sequence[Any]) -> bool:
    return is_dynamo_compiling() and all(isinstance(x, torch.Tensor) for x in operands)


def contracted(
    gemm: Callable[..., Any], subscripts: str, operands: Sequence[Any], options: dict[str, Any]
) -> Any:
    """The contraction of the operands, by a call of `gemm` for each pair.

    A pair's subscripts have no ellipsis and no diagonal, and state their output.
    """
    pairing.check_count(len(operands), options)
    *inputs, output = constant("subscripts", _terms, subscripts, tuple([x.dim() for x in operands]))
    views = [_diagonal(subscripts, x, y) for x, y in zip(operands, inputs, strict=True)]
    subscripts = ",".join([x for _, x in views]) + "->" + output
    pairs: Sequence[Any] = [(0, 1, subscripts)]
    if len(views) > 2:
        shapes = tuple([tuple([int(size) for size in x.shape]) for x, _ in views])
        pairs = constant("subscripts", _pairs, subscripts, shapes)

    def product(a: Any, b: Any, own: dict[str, Any]) -> Any:
        return gemm(a, b, **own)

    def multiply(a: Any, b: Any, own: dict[str, Any]) -> Any:
        if lone := constant("subscripts", _lone, own[SUBSCRIPTS]):
            a, b, own = pairing.summed_alone(product, _one_like, (a, b), own, lone)
        may_turn = pairing.may_need_columns(own)
        turned = may_turn and constant("subscripts", pairing.with_columns_last, own[SUBSCRIPTS])
        return gemm(b, a, **pairing.turned(own, turned)) if turned else gemm(a, b, **own)

    return pairing.in_pairs(multiply, pairs, [x for x, _ in views], options)


def _terms(subscripts: str, ranks: tuple[int, ...]) -> tuple[str, ...]:
    terms_of(subscripts)
    inputs, output = labels_of(subscripts, ranks)
    return *inputs, output


def _lone(subscripts: str) -> str:
    """`lone_labels` behind a plain function.

    Dynamo would look through its cache, and into what it cannot trace.
    """
    return lone_labels(subscripts)


def _one_like(x: Any) -> Any:
    return x.new_ones(())


def _pairs(subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> tuple[tuple[Any, ...], ...]:
    return tuple(map(tuple, pairs_of(subscripts, shapes)))


def _diagonal(subscripts: str, x: Any, labels: str) -> tuple[Any, str]:
    """A view with each label once, whose gradient autograd spreads."""
    for label in labels:
        if labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            if x.shape[first] != x.shape[last]:
                raise ArgumentError(
                    f"subscripts is {subscripts!r}; an operand has shape {tuple(x.shape)},"
                    f" in which {label} is {x.shape[first]} and {x.shape[last]}"
                )
            rest = labels[:first] + labels[first + 1 : last] + labels[last + 1 :]
            return _diagonal(subscripts, x.diagonal(0, first, last), rest + label)
    return x, labels
