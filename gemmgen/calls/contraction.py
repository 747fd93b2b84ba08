"""Views the operands of a contraction as those of `gemm`, with no copy.

One label becomes the rows, and one the columns. The rest of the result's are batch axes, which
folding may then join to those. Of the labels that are summed, those that one stride steps through
become k, and the others are batch axes along which products are added up.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from gemmgen.arrays.array import Array, Layout
from gemmgen.calls.operands import Value
from gemmgen.calls.options import Settings
from gemmgen.calls.shapes import Shape, padded
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.formula import COLUMN, PROBLEM, ROW
from gemmgen.model.roles import Broadcasting, argument_name, role_of, whole_of
from gemmgen.model.subscripts import labels_of, sizes_of

# A shorter run of adjacent elements fills too little of a step or a tile to be worth following.
_SHORTEST_USEFUL_RUN = 4
_SIDE_OF_A_TILE = 64  # Each element of a factor is loaded once for so many of its uses.
_NO_AXIS, _FAR = "_", 2**62


class _View(NamedTuple):
    """An array's size and stride along each label on which it has more than one element."""

    layout: Layout
    sizes: dict[str, int]
    strides: dict[str, int]

    @staticmethod
    def of(layout: Layout, labels: str) -> "_View":
        """The view of an array with these labels. One that repeats walks a diagonal."""
        view = _View(layout, {}, {})
        for label, size, stride in zip(
            reversed(labels), layout.shape[::-1], layout.strides[::-1], strict=False
        ):
            if size != 1:
                view.sizes[label], view.strides[label] = size, view.step(label) + stride
        return view

    def step(self, label: str) -> int:
        return self.strides.get(label, 0)

    def along(self, labels: Iterable[str], sizes: Sequence[int] | None = None) -> Layout:
        own = [self.sizes.get(x, 1) for x in labels] if sizes is None else sizes
        return self.layout._replace(shape=tuple(own), strides=tuple(map(self.step, labels)))


class _Run(NamedTuple):
    """Labels through which one stride steps in each of some arrays, by the innermost of them."""

    label: str
    size: int


class Contraction:
    """Two operands of `einsum`, whose labels it maps to `gemm`'s batch, rows, columns and k."""

    def __init__(self, subscripts: str, operands: Mapping[str, Value], settings: Settings) -> None:
        for name, x in operands.items():
            if isinstance(x, Array) and (x.layout.picking or x.layout.block):
                whole = argument_name(whole_of(name))
                raise ArgumentTypeError(
                    f"{whole} is taken or Quantized, which einsum does not take"
                )
        for name in (x for x in ("counts", "segments") if x in operands):
            raise ArgumentError(f"{name} is given, which einsum does not take")
        a, b = (x.layout for x in (operands["a"], operands["b"]) if isinstance(x, Array))
        inputs, self._output = labels_of(subscripts, (len(a.shape), len(b.shape)))
        self._sizes, self._settings = sizes_of(subscripts, (a.shape, b.shape)), settings
        self._a, self._b = map(_View.of, (a, b), inputs)
        *_, self._row, self._column = _NO_AXIS, _NO_AXIS, *self._output
        self._check_positions()

    def shape(self, name: str) -> Shape:
        """The shape of an output, or the one against which another operand broadcasts."""
        is_halved = self._settings.gate and not role_of(name).is_before_the_gate
        return tuple(
            [
                self._sizes[x] // (2 if is_halved and x == self._column else 1)
                for x in self._labels(name)
            ]
        )

    def arranged(self, operands: Mapping[str, Value]) -> tuple[dict[str, Value], Settings]:
        """The operands and the Settings of the `gemm` that does this contraction."""
        arrays = {x: y for x, y in operands.items() if isinstance(y, Array)}
        views = {x: self._view(x, y.layout) for x, y in arrays.items() if x not in ("a", "b")}
        m, n = self._sides(views)
        batch = [x for x in self._output if x not in m + n and self._sizes[x] != 1]
        k, *summed = self._depths()
        outer = [*(_Run(x, self._sizes[x]) for x in batch), *summed]
        rows, columns = (_Run(x, self._sizes.get(x, 1)) for x in (m, n))
        layouts = {
            name: view.along(*zip(*outer, *matrix, strict=True))
            for name, view, matrix in (("a", self._a, (rows, k)), ("b", self._b, (k, columns)))
        }
        for name, view in views.items():
            if role_of(name).broadcasting == Broadcasting.PROBLEMS:
                layouts[name] = view.along(batch, [self._sizes[x] for x in batch])
            else:
                reduced = self._settings.reduced.get(name, "")
                kept = (y for x, y in zip("mn", (m, n), strict=True) if x not in reduced)
                layouts[name] = view.along([] if reduced == "mn" else [*batch, *kept])
        viewed = {name: x._replace(layout=layouts[name]) for name, x in arrays.items()}
        return {**operands, **viewed}, replace(self._settings, summed_axes=len(summed))

    @property
    def _fixed_axes(self) -> str:
        """Those of m and n that must be the result's own rows and columns."""
        settings = self._settings
        is_reduced = any(x != "mn" for x in settings.reduced.values())
        if is_reduced or ROW.name in settings.extras or PROBLEM.name in settings.extras:
            return "mn"
        return "n" if settings.gate or COLUMN.name in settings.extras else ""

    def _check_positions(self) -> None:
        fixed, settings = self._fixed_axes, self._settings
        if ("n" in fixed and self._column in self._a.sizes) or (
            "m" in fixed and self._row in self._b.sizes
        ):
            raise ArgumentError(
                "a gate, ROW, COLUMN, PROBLEM or a reduction along an axis needs a result whose"
                " columns come from one operand alone, and whose rows come from the other"
            )
        if len(self._output) < 2 and any(x != "mn" for x in settings.reduced.values()):
            raise ArgumentError("epilogue reduces along an axis, which needs a result with two")
        if settings.gate and self._sizes.get(self._column, 1) % 2:
            raise ArgumentError(
                f"the product has shape {self.shape('c')}; with a gate it needs an even number of"
                " columns"
            )

    def _labels(self, name: str) -> str:
        reduced = self._settings.reduced.get(name, "")
        dropped = {"m": self._row, "n": self._column, "mn": self._output}.get(reduced, "")
        return "".join(x for x in self._output if x not in dropped)

    def _view(self, name: str, layout: Layout) -> _View:
        rule, given, full = role_of(name).broadcasting, layout.shape, self.shape(name)
        labels = self._labels(name)
        if rule in (Broadcasting.PROBLEMS, Broadcasting.LINES) and given == full[:-2]:
            return _View.of(layout, labels[:-2])
        fits = len(given) <= max(len(full), 2 * (rule == Broadcasting.LINES)) and all(
            x in (1, y) for x, y in zip(given[::-1], padded(full, 2)[::-1], strict=False)
        )
        if rule == Broadcasting.NONE:
            fits = given == full
        elif rule == Broadcasting.PROBLEMS:
            fits = not given
        elif rule == Broadcasting.LINES:
            fits = fits and (1 in given[-2:] or not given)
        if not fits:
            raise ArgumentError(
                f"{argument_name(name)} has shape {given}, which does not suit a result of shape"
                f" {full}"
            )
        return _View.of(layout, labels)

    def _sides(self, views: Mapping[str, _View]) -> tuple[str, str]:
        """The labels of the rows and of the columns. A scalar is the same along both, and a scale
        along one."""

        def varying(rule: Broadcasting) -> list[dict[str, int]]:
            return [y.sizes for x, y in views.items() if role_of(x).broadcasting == rule]

        def free(other: _View, chosen: str) -> list[str]:
            bound = varying(Broadcasting.PROBLEMS)
            bound += [x for x in varying(Broadcasting.LINES) if chosen in x]
            usable = (x for x in self._output if x != chosen and self._sizes[x] != 1)
            return [x for x in usable if not other.step(x) and not any(x in y for y in bound)]

        fixed, d = self._fixed_axes, views["d"]
        n = self._column if "n" in fixed else self._best(free(self._a, _NO_AXIS), d, self._b).label
        m = self._row if "m" in fixed else self._best(free(self._b, n), d, self._a).label
        return m, n

    def _depths(self) -> list[_Run]:
        """k, and then the other runs that are summed, from the outermost in."""
        summed = [x for x, size in self._sizes.items() if x not in self._output and size != 1]
        if any(self._sizes[x] == 0 for x in summed):
            return [_Run(_NO_AXIS, 0)]
        k, runs = self._best(summed, self._a, self._b), self._runs(summed, self._a, self._b)

        def nearness(run: _Run) -> int:
            return -min(abs(x.step(run.label)) or _FAR for x in (self._a, self._b))

        return [k, *sorted((x for x in runs if x.label != k.label), key=nearness)]

    def _best(self, labels: Sequence[str], *views: _View) -> _Run:
        """The run along which the most moved elements adjoin, or else the longest."""
        reloads = prod(self._sizes.values()) // _SIDE_OF_A_TILE

        def moved(view: _View) -> int:
            elements = prod(view.sizes.values())
            # A store to part of a sector reads it too.
            return elements + (reloads if view is self._a or view is self._b else elements)

        def worth(run: _Run) -> tuple[int, int]:
            dense = (x for x in views if x.step(run.label) == x.layout.dtype.size)
            return sum(map(moved, dense)) if run.size >= _SHORTEST_USEFUL_RUN else 0, run.size

        return max(self._runs(labels, *views), key=worth, default=_Run(_NO_AXIS, 1))

    def _runs(self, labels: Sequence[str], *views: _View) -> list[_Run]:
        runs = [_Run(x, self._sizes[x]) for x in labels]
        while pair := next(
            (
                (inner, outer)
                for inner in runs
                for outer in runs
                if inner is not outer
                and all(x.step(outer.label) == x.step(inner.label) * inner.size for x in views)
            ),
            None,
        ):
            inner, outer = pair
            joined = _Run(inner.label, inner.size * outer.size)
            runs = [joined if x is inner else x for x in runs if x is not outer]
        return runs
