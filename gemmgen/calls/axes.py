"""Labels each dimension of an array with the axis that it runs along, by its role's rules.

The batch's axes have the letters of `BATCH_AXES`, from p on, and the product's are m, n and k.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from gemmgen.arrays.array import Layout
from gemmgen.calls.options import Settings
from gemmgen.calls.reductions import kept_labels
from gemmgen.calls.segments import segment_count
from gemmgen.calls.shapes import (
    Shape,
    after_gate,
    padded,
    ragged_result,
    ragged_split,
    strided_result,
)
from gemmgen.model.errors import ArgumentError
from gemmgen.model.roles import Broadcasting, Mode, Role, argument_name, index_of, role_of
from gemmgen.model.spec import BATCH_AXES


class Dimension(NamedTuple):
    """A size and a stride in bytes. If it is taken, its index picks among so many `rows`."""

    size: int
    stride: int
    rows: int | None = None


_STILL = Dimension(1, 0)
Axes = dict[str, Dimension]
"""An operand's dimensions as the kernel takes them, by letter and in order."""


class Frame(NamedTuple):
    """The sizes that a call's arrays are measured against. Those of a table's matrices are unknown.

    `matrix` has those of m and n that the result has, since a 1-D factor leaves one out. n counts
    the product's columns, of which a gate leaves half. Where problems add up several products, the
    factors' batch axes are the `members`.
    """

    mode: Mode
    sizes: Mapping[str, int]
    batch: str = "p"
    matrix: str = "mn"
    split: str = ""
    is_gated: bool = False
    reduced: Mapping[str, str] = {}
    members: str = ""

    def batch_of(self, role: Role) -> str:
        return self.members if self.members and role.is_of_a_factor else self.batch

    def own_labels(self, name: str, shape: Shape) -> str:
        """As `labels`, for an operand that may be a reduced output."""
        labels = self.labels(role_of(name), shape)
        return (
            kept_labels(labels, self.reduced[name], self.split) if name in self.reduced else labels
        )

    def labels(self, role: Role, shape: Shape) -> str:
        """The axes that a shape is aligned with, from the right."""
        match role.broadcasting, self.mode:
            case Broadcasting.MATMUL, "strided":
                return self.batch_of(role) + (role.axes if len(shape) > 1 else "k")
            case Broadcasting.MATMUL | Broadcasting.STRIDED | Broadcasting.NONE, "ragged":
                return role.ragged_axes(self.split)
            case Broadcasting.VECTOR, "array" | "grouped" | "ragged":
                return self.batch + role.axes
            case Broadcasting.PROBLEMS, _:
                return self.batch
            case Broadcasting.LINES, "array" | "grouped" | "ragged" if len(shape) == 1:
                return self.batch
            case Broadcasting.LINES, _:
                return self.batch + "mn" * (shape != self.shape(role, self.batch))
        return self.batch + self.matrix

    def shape(self, role: Role, labels: str, given: Shape = ()) -> Shape:
        """The full shape along those axes. Where a size is unknown, the `given` one stands."""
        own = dict(zip(reversed(labels), reversed(given), strict=False))
        sizes = own | dict(self.sizes)
        if self.is_gated and not role.is_before_the_gate:
            sizes["n"] //= 2
        return tuple(sizes.get(axis, 1) for axis in labels)


def frame_of(mode: Mode, layouts: Mapping[str, Layout], settings: Settings) -> Frame:
    """The Frame of a strided or ragged call. It refuses factors that do not fit each other."""
    a, b, is_gated = layouts["a"].shape, layouts["b"].shape, bool(settings.gate)
    members, more = "", {}
    if mode == "ragged":
        offsets, split = layouts["offsets"].shape, ragged_split(a, b)
        product, batch, matrix = offsets + ragged_result(a, b, offsets)[-2:], "p", "mn"
        if is_gated and split == "n":
            raise ArgumentError(f"b has shape {b}; a gate cannot pair columns that offsets cut")
    else:
        product, split, matrix = strided_result(a, b), "", "m" * (len(a) > 1) + "n" * (len(b) > 1)
        batch = BATCH_AXES[: len(product) - len(matrix)]
        if "counts" in layouts:
            split = "m"
            if len(a) != 3 or len(batch) != 1:
                raise ArgumentError(
                    f"a has shape {a} and b has shape {b};"
                    " with counts, a must be (G, capacity, k), and G the only batch axis"
                )
        if "segments" in layouts:
            if len(batch) != 1:
                raise ArgumentError(
                    f"a has shape {a} and b has shape {b}; with segments, they need one batch axis"
                )
            members, more = BATCH_AXES[1], {"p": segment_count(layouts["segments"].shape)}
        if settings.summed_axes:
            if members or split or settings.summed_axes > len(batch):
                raise ArgumentError(f"a call cannot add up along {settings.summed_axes} batch axes")
            members, batch = batch, batch[: -settings.summed_axes]
    if is_gated:
        after_gate(product, b)
    sizes = dict(zip((members or batch) + matrix, product, strict=True))
    sizes = {"m": 1, "n": 1, "k": a[-1]} | sizes | more
    return Frame(mode, sizes, batch, matrix, split, is_gated, settings.reduced, members)


def axes_of(layouts: Mapping[str, Layout], frame: Frame) -> dict[str, Axes]:
    """Each array's axes, broadcast. A strided batch gets as few batch axes as all of them allow."""
    axes: dict[str, Axes] = {}
    for name, layout in layouts.items():
        if not role_of(name).picks_for:
            axes[name] = _axes(name, layout, frame)
            if layout.picking and not role_of(name).part_of:
                axes[index_of(name)] = _index_axes(name, layouts, axes[name], frame)
    if frame.mode != "strided":
        return axes
    batches: dict[str, list[Dimension]] = {name: [] for name in axes}
    for letters in (frame.batch, frame.members.removeprefix(frame.batch)):
        names = [x for x in axes if letters in frame.batch_of(role_of(x))]
        joined = _joined([[axes[x].pop(axis) for x in names] for axis in letters])
        for i, name in enumerate(names):
            batches[name] = batches[name] + [x[i] for x in joined] or [_STILL]
    return {
        name: matrix
        if role_of(name).picks_for and len(layouts[name].shape) == len(matrix) == 1
        else dict(zip(BATCH_AXES, batches[name], strict=False)) | matrix
        for name, matrix in axes.items()
    }


def _index_labels(taken: Axes, rank: int) -> str:
    """The axes of the dimensions of an operand's index."""
    letters = "".join(taken)
    stop = next(i for i, x in enumerate(taken.values(), 1) if x.rows is not None)
    return letters[stop - rank : stop]


def _index_axes(name: str, layouts: Mapping[str, Layout], taken: Axes, frame: Frame) -> Axes:
    index = layouts[index_of(name)]
    steps = dict(zip(_index_labels(taken, len(index.shape)), index.steps, strict=True))
    batch = frame.batch_of(role_of(name)) * (frame.mode == "strided")
    return {
        x: Dimension(y.size, steps.get(x, 0)) for x, y in taken.items() if x in [*batch, *steps]
    }


def _axes(name: str, layout: Layout, frame: Frame) -> Axes:
    role, given, is_strided = role_of(name), layout.shape, frame.mode == "strided"
    rule, labels = role.broadcasting, frame.own_labels(name, given)
    if rule == Broadcasting.LINES:
        layout, labels = _as_lines(name, layout, frame), frame.batch + "mn"
    full = frame.shape(role, labels, layout.shape)
    _check_exact(name, given, full, frame)
    axes = dict(zip(labels, _broadcast(name, layout, full), strict=True))
    if layout.picking:
        taken = labels[layout.picking.dimension - len(layout.shape)]
        axes[taken] = axes[taken]._replace(rows=layout.picking.rows)
    if name in frame.reduced:
        whole = (frame.batch if is_strided or "p" in axes or frame.split == "k" else "") + role.axes
        sizes = zip(whole, frame.shape(role, whole), strict=True)
        return {x: axes.get(x, Dimension(size, 0)) for x, size in sizes}
    if is_strided and rule in (Broadcasting.MATMUL, Broadcasting.NONE):
        return {x: axes.get(x, _STILL) for x in frame.batch_of(role) + role.axes}
    # A kernel loads a row or a column just once if it knows that it repeats.
    own = dict(zip(reversed(labels), reversed(layout.shape), strict=False))
    kept = frame.batch + "".join(x for x, y in axes.items() if y.rows is not None)
    if is_strided:
        return {x: y for x, y in axes.items() if x in kept or own.get(x) == y.size}
    if not role.repeats:
        return {x: y for x, y in axes.items() if x in own or rule == Broadcasting.PROBLEMS}
    axes = {x: y for x, y in axes.items() if x in kept or own.get(x, 1) != 1}
    if len(given) == 3 and {"m", frame.split} <= axes.keys():
        raise ArgumentError(
            f"{argument_name(name)} has shape {given}, but the result has shape"
            f" {frame.shape(role_of('d'), 'mn')}; one row for each group is {(full[0], 1, full[2])}"
        )
    return axes


def _check_exact(name: str, given: Shape, full: Shape, frame: Frame) -> None:
    """Refuses a shape that would broadcast, where the role allows that only in part."""
    match role_of(name).broadcasting, frame.mode:
        case (Broadcasting.NONE, _) | (Broadcasting.STRIDED, "ragged") if given != full:
            reason = (
                f", but the {'reduction' if name in frame.reduced else 'product'} has shape {full}"
            )
        case Broadcasting.PROBLEMS, _ if given != full and (given or name == "counts"):
            reason = f", but the batch has shape {full}"
        case Broadcasting.VECTOR, mode if mode != "strided" and given not in (full[1:], full):
            reason = f"; it must have shape {full[1:]} or {full}"
        case _:
            return
    raise ArgumentError(f"{argument_name(name)} has shape {given}{reason}")


def _as_lines(name: str, layout: Layout, frame: Frame) -> Layout:
    """The same values, in a layout that broadcasts against (batch..., m, n)."""
    role, shape = role_of(name), layout.shape
    batch = frame.shape(role, frame.batch)
    if prod(shape) == 1 and not layout.picking:
        return layout._replace(shape=(), strides=())
    if shape == batch:
        return layout._replace(shape=(*batch, 1, 1), strides=(*layout.strides, 0, 0))
    varying = "".join(x for x, size in zip("mn", shape[-2:], strict=False) if size != 1)
    if (len(shape) < 2 and shape != (1,)) or varying not in ("", *role.axes):
        lines = {"m": "a row (..., m, 1)", "n": "a column (..., 1, n)"}
        raise ArgumentError(
            f"{argument_name(name)} has shape {shape}; it must have one value, the batch's"
            f" shape {batch}, one value {' or one '.join(lines[x] for x in role.axes)}"
        )
    return layout


def _broadcast(name: str, layout: Layout, full: Shape) -> list[Dimension]:
    shape = padded(layout.shape, len(full))
    if len(shape) > len(full) or any(x not in (1, y) for x, y in zip(shape, full, strict=True)):
        raise ArgumentError(
            f"{argument_name(name)} has shape {layout.shape},"
            f" which does not broadcast to the product's {full}"
        )
    return list(map(Dimension, full, (0,) * (len(full) - len(layout.shape)) + layout.steps))


def _joined(axes: Sequence[Sequence[Dimension]]) -> list[Sequence[Dimension]]:
    """Joins neighbouring batch axes where, in every operand, one stride steps through both."""
    joined: list[Sequence[Dimension]] = []
    for axis in (x for x in axes if x[0].size != 1 or _is_taken(x)):
        is_free = joined and not _is_taken([*joined[-1], *axis])
        pairs = list(zip(joined[-1], axis, strict=True)) if is_free else []
        if pairs and all(outer.stride == inner.stride * inner.size for outer, inner in pairs):
            joined[-1] = [
                Dimension(outer.size * inner.size, inner.stride) for outer, inner in pairs
            ]
        else:
            joined.append(axis)
    return joined


def _is_taken(dimensions: Sequence[Dimension]) -> bool:
    return any(x.rows is not None for x in dimensions)
