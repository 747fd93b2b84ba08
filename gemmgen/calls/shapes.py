"""The shape rules of `gemm` and `gemm_ragged`: what the result is, and which axis is which."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from gemmgen.arrays.array import Layout
from gemmgen.calls.names import BEFORE_THE_GATE, BROADCAST, SCALES, argument_name
from gemmgen.model.errors import ArgumentError
from gemmgen.model.spec import BATCH_AXES, role

LARGEST_SIZE = 2**31 - 1
_MOST_BATCH_AXES = len(BATCH_AXES)
RAGGED_AXES = {
    (2, 3): ("m", "mk", "pkn", "mn"),
    (3, 2): ("n", "pmk", "kn", "mn"),
    (2, 2): ("k", "mk", "kn", "pmn"),
}

Shape = tuple[int, ...]


class Dimension(NamedTuple):
    size: int
    stride: int


Axes = dict[str, Dimension]
"""An operand's dimensions by letter, in order."""


def check_size(what: str, size: int) -> None:
    if size > LARGEST_SIZE:
        raise ArgumentError(f"{what} is {size}; the limit is {LARGEST_SIZE}")


@lru_cache(maxsize=1024)
def strided_result(a: Shape, b: Shape) -> Shape:
    """As numpy.matmul has it."""
    for name, shape in (("a", a), ("b", b)):
        if not 1 <= len(shape) <= _MOST_BATCH_AXES + 2:
            raise ArgumentError(
                f"{name} has shape {shape}; it must have 1 to {_MOST_BATCH_AXES + 2} dimensions"
            )
    _check_depth(a, b, a[-1], b[-2:][0])
    rank = max(len(a), len(b)) - 2
    batch = []
    for left, right in zip(_padded(a[:-2], rank), _padded(b[:-2], rank), strict=True):
        if left != right and 1 not in (left, right):
            raise ArgumentError(
                f"a has shape {a} and b has shape {b}; their batches do not broadcast"
            )
        batch.append(left if right == 1 else right)
    check_size(f"the batch of a {a} and b {b}", prod(batch))
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def after_gate(product: Shape, b: Shape) -> Shape:
    if len(b) < 2 or b[-1] % 2:
        raise ArgumentError(f"b has shape {b}; with a gate it needs an even number of columns")
    return (*product[:-1], product[-1] // 2)


def strided_axes(layouts: Mapping[str, Layout], is_gated: bool) -> dict[str, Axes]:
    """Every operand, broadcast, with as few batch axes as all of them allow."""
    a, b = layouts["a"].shape, layouts["b"].shape
    product = strided_result(a, b)
    result = after_gate(product, b) if is_gated else product
    matrix = "m" * (len(a) > 1) + "n" * (len(b) > 1)
    batch = result[: len(result) - len(matrix)]
    matrices, batches = {}, {}
    for name, layout in layouts.items():
        kind, letters, full = role(name), matrix, product if name in BEFORE_THE_GATE else result
        if kind in ("a", "b"):
            letters = {"a": "mk", "b": "kn"}[name] if len(layout.shape) > 1 else "k"
            full = (*batch, *layout.shape[-len(letters) :])
        elif kind == "d":
            check_result(name, layout.shape, result)
        elif kind in ("alpha", "beta"):
            check_scalars(name, layout.shape, batch)
            letters, full = "", batch
        elif kind in SCALES:
            layout = _as_scale(name, layout, batch)
            letters, full = "mn", (*batch, *(a[-2:-1] or [1]), full[-1] if len(b) > 1 else 1)
        dimensions = _broadcast(name, layout, full)
        given = dict(zip(letters, dimensions[len(batch) :], strict=True))
        if kind in ("c", "bias", *BROADCAST):
            # The kernel loads a row or a column just once if it knows that it repeats.
            own = dict(zip(reversed(letters), reversed(layout.shape), strict=False))
            given = {axis: x for axis, x in given.items() if own.get(axis) == x.size}
        else:
            wanted = {"a": "mk", "b": "kn", "d": "mn"}.get(kind, "")
            given = {axis: given.get(axis, Dimension(1, 0)) for axis in wanted}
        matrices[name], batches[name] = given, dimensions[: len(batch)]
    joined = _joined(list(zip(*batches.values(), strict=True))) or [
        [Dimension(1, 0)] * len(layouts)
    ]
    return {
        name: {letter: axis[i] for letter, axis in zip(BATCH_AXES, joined, strict=False)} | given
        for i, (name, given) in enumerate(matrices.items())
    }


def ragged_split(a: Shape, b: Shape) -> str:
    if (len(a), len(b)) not in RAGGED_AXES:
        raise ArgumentError(
            f"a has shape {a} and b has shape {b}; a ragged product is (M, k) @ (G, k, n),"
            " (G, m, k) @ (k, N) or (m, K) @ (K, n)"
        )
    return RAGGED_AXES[len(a), len(b)][0]


@lru_cache(maxsize=1024)
def ragged_result(a: Shape, b: Shape, offsets: Shape) -> Shape:
    split = ragged_split(a, b)
    _check_depth(a, b, a[-1], b[-2])
    if len(offsets) != 1:
        raise ArgumentError(f"offsets has shape {offsets}; it must be 1-D")
    check_size("the length of offsets", offsets[0])
    for name, shape in (("a", a), ("b", b)):
        if len(shape) == 3 and shape[0] != offsets[0]:
            raise ArgumentError(
                f"offsets has shape {offsets}, but {name} has shape {shape}: {shape[0]} groups"
            )
    return (*offsets * (split == "k"), a[-2], b[-1])


def ragged_axes(layouts: Mapping[str, Layout], is_gated: bool) -> dict[str, Axes]:
    a, b, offsets = (layouts[name].shape for name in ("a", "b", "offsets"))
    product = ragged_result(a, b, offsets)
    split, in_a, in_b, in_result = RAGGED_AXES[len(a), len(b)]
    if is_gated and split == "n":
        raise ArgumentError(f"b has shape {b}; a gate cannot pair columns that offsets cut")
    result = after_gate(product, b) if is_gated else product
    letters = {"a": in_a, "b": in_b, "offsets": "p", "c": in_result, "d": in_result}
    axes = {}
    for name, layout in layouts.items():
        kind, full = role(name), product if name in BEFORE_THE_GATE else result
        if kind in ("c", "d"):
            check_result(name, layout.shape, full)
        if kind in letters:
            axes[name] = label(layout, letters[kind])
            continue
        axes[name] = per_problem_axes(name, layout, offsets[0], *full[-2:])
        if len(layout.shape) == 3 and {"m", split} <= axes[name].keys():
            raise ArgumentError(
                f"{argument_name(name)} has shape {layout.shape}, but the result has shape"
                f" {result}; one row for each group is {(offsets[0], 1, full[-1])}"
            )
    return axes


def per_problem_axes(
    name: str, layout: Layout, problems: int, m: int | None = None, n: int | None = None
) -> Axes:
    """An array of the epilogue, in the calls that have a list of problems, whose sizes may be
    unknown or differ."""
    if role(name) in BROADCAST:
        layout = _as_scale(name, layout, (problems,)) if role(name) in SCALES else layout
        rows, columns = _padded(layout.shape, 2)[-2:]
        full = problems, rows if m is None else m, columns if n is None else n
        axes = dict(zip("pmn", _broadcast(name, layout, full), strict=True))
        repeats = "m" * (rows == 1) + "n" * (columns == 1)
        return {axis: x for axis, x in axes.items() if axis not in repeats}
    if name != "bias":
        check_scalars(name, layout.shape, (problems,))
        return label(layout, "p") if layout.shape else {"p": Dimension(problems, 0)}
    if n is None and layout.shape:
        n = layout.shape[-1]
    if layout.shape not in ((n,), (problems, n)):
        raise ArgumentError(
            f"bias has shape {layout.shape}; it must have shape {(n,)} or {(problems, n)}"
        )
    return label(layout, "pn"[-len(layout.shape) :])


def label(layout: Layout, letters: str) -> Axes:
    return dict(zip(letters, map(Dimension, layout.shape, layout.steps), strict=True))


def check_result(name: str, shape: Shape, result: Shape) -> None:
    if shape != result:
        raise ArgumentError(
            f"{argument_name(name)} has shape {shape}, but the product has shape {result}"
        )


def check_scalars(name: str, shape: Shape, batch: Shape) -> None:
    if shape not in ((), batch):
        raise ArgumentError(f"{name} has shape {shape}, but the batch has shape {batch}")


def _as_scale(name: str, layout: Layout, batch: Shape) -> Layout:
    """A layout that broadcasts against (batch..., m, n)."""
    if prod(layout.shape) == 1:
        return layout._replace(shape=(), strides=())
    if layout.shape == batch:
        return layout._replace(shape=(*batch, 1, 1), strides=(*layout.strides, 0, 0))
    if len(layout.shape) < 2 or 1 not in layout.shape[-2:]:
        raise ArgumentError(
            f"{argument_name(name)} has shape {layout.shape}; it must have one value, the batch's"
            f" shape {batch}, one value a row (..., m, 1) or one a column (..., 1, n)"
        )
    return layout


def _check_depth(a: Shape, b: Shape, in_a: int, in_b: int) -> None:
    if in_a != in_b:
        raise ArgumentError(
            f"a has shape {a} and b has shape {b}: k is {in_a} in a and {in_b} in b"
        )
    for name, shape in (("a", a), ("b", b)):
        check_size(f"a dimension of {name}", max(shape[-2:]))


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _broadcast(name: str, layout: Layout, full: Shape) -> list[Dimension]:
    shape = _padded(layout.shape, len(full))
    if len(shape) > len(full) or any(x not in (1, y) for x, y in zip(shape, full, strict=True)):
        raise ArgumentError(
            f"{argument_name(name)} has shape {layout.shape},"
            f" which does not broadcast to the product's {full}"
        )
    return list(map(Dimension, full, (0,) * (len(full) - len(layout.shape)) + layout.steps))


def _joined(axes: Sequence[Sequence[Dimension]]) -> list[Sequence[Dimension]]:
    """Each axis has every operand's dimension. Neighbours join if one stride steps through both."""
    joined: list[Sequence[Dimension]] = []
    for axis in (axis for axis in axes if axis[0].size != 1):
        pairs = list(zip(joined[-1], axis, strict=True)) if joined else []
        if pairs and all(outer.stride == inner.stride * inner.size for outer, inner in pairs):
            joined[-1] = [
                Dimension(outer.size * inner.size, inner.stride) for outer, inner in pairs
            ]
        else:
            joined.append(axis)
    return joined
