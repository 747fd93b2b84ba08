"""Refuses a call that is not the one that was planned."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from gemmgen.arrays.array import Layout
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls.bind import Call
from gemmgen.calls.describe import Layouts
from gemmgen.calls.names import argument_name
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError
from gemmgen.plans.kept_options import fixed_options
from gemmgen.plans.outline import Outline
from gemmgen.sketches.extents import Values
from gemmgen.sketches.sketch import Matrices

Described = Layout | TableLayout | DType


class Likeness:
    def __init__(self, planned: Outline) -> None:
        self._sketch, self._fixed = planned.sketch, fixed_options(planned)
        self._check_layouts = lru_cache(maxsize=64)(self._compare)

    def check(self, call: Call) -> None:
        for name, before in self._fixed.items():
            if before != (now := getattr(call.settings, name)):
                raise ArgumentError(f"{name} is {now!r}, but was planned as {before!r}")
        self._check_layouts(call.layouts)
        if (extras := call.arithmetic.extras) != self._sketch.arithmetic.extras:
            raise ArgumentError(
                f"extras is {extras}, but was planned as {self._sketch.arithmetic.extras}"
            )

    def _compare(self, layouts: Layouts) -> None:
        given = dict(layouts)
        planned = dict(self._sketch.layouts(self._ranged_sizes(given)))
        for name in {**planned, **given}:
            before, now = planned.get(name), given.get(name)
            if not _is_alike(before, now):
                raise ArgumentError(
                    f"{argument_name(name)} is {_shown(now)}, but was planned as {_shown(before)}"
                )

    def _ranged_sizes(self, given: Mapping[str, Described]) -> Values:
        """Sizes that differ within a table are checked here, and then left open."""
        ranges, chosen = self._sketch.ranges, dict[str, int | None]()
        for operand in (x for x in self._sketch.operands if isinstance(x, Matrices)):
            layout = given.get(operand.name)
            if isinstance(layout, TableLayout):
                sizes = [layout.problems, *map(layout.sizes, range(len(layout.shape)))]
            else:
                sizes = [None, *layout.shape] if isinstance(layout, Layout) else []
            for letter, size in zip(("p", *operand.shape), sizes, strict=False):
                if letter not in ranges or (size is None and isinstance(layout, Layout)):
                    continue
                values = [] if size is None else np.unique(size).tolist()
                for value in (x for x in values if x not in ranges[letter]):
                    raise ArgumentError(
                        f"{argument_name(operand.name)} is {_shown(layout)}, but {value} is not"
                        f" in the planned {ranges[letter]}"
                    )
                chosen.setdefault(letter, values[0] if len(values) == 1 else None)
        return chosen


def _is_alike(before: Described | None, now: object) -> bool:
    if before is None or isinstance(before, DType):
        return type(now) is type(before)
    return before == now or before.matches(now)


def _shown(layout: Described | None) -> str:
    if layout is None:
        return "None"
    return "a number" if isinstance(layout, DType) else layout.outline()
