"""The axes and tables of reduced outputs, and the calls that cannot have one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gemmgen.arrays.pointers import Pointers, table_of
from gemmgen.arrays.table import Table
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls.options import Settings
from gemmgen.model.errors import ArgumentError
from gemmgen.model.roles import argument_name, number_in, numbered


def kept_labels(labels: str, reduced: str, split: str) -> str:
    """A reduced output's axes, given a whole one's. Groups that it sums apart are its first."""
    if reduced == "mn":
        return ""
    return "p" * (reduced == split and "p" not in labels) + labels.replace(reduced, "")


def table_labels(reduced: str) -> str:
    return "mn".replace(reduced, "_")


def reduced_table(name: str, given: Any, reduced: str) -> Table:
    """A reduced output's Table, from a list of vectors or Pointers to single rows or columns."""
    if isinstance(given, Pointers):
        return replace(table_of(name, given), axes=table_labels(reduced))

    def widened(values: tuple[Any, ...], own: Any) -> tuple[Any, ...]:
        return (own, *values) if reduced == "m" else (*values, own)

    vectors = Table.of(name, given, 1)
    shape, strides = widened(vectors.shape, 1), widened(vectors.strides, 0)
    ranges = vectors.ranges and widened(vectors.ranges, None)
    return replace(vectors, shape=shape, strides=strides, ranges=ranges, axes=table_labels(reduced))


def check_reducible(layouts: Mapping[str, Any], settings: Settings) -> None:
    for name, x in layouts.items():
        if isinstance(x, TableLayout) and "_" in (x.axes or "") and name not in settings.reduced:
            raise ArgumentError(f"{argument_name(name)} has a reduction's shape, but is none")
    for name, axis in settings.reduced.items():
        scale = numbered("scale_d", number_in(name))
        for other in (scale, "c" * (name == "d")):
            if other in layouts:
                raise ArgumentError(
                    f"{argument_name(other)} is given, but {argument_name(name)} is a reduction,"
                    " which takes none; pass it in extras=, and apply it in the epilogue"
                )
        if isinstance(a := layouts["a"], TableLayout):
            if axis == "mn" and not a.problems:
                raise ArgumentError("a is empty, so its reduction has neither a type nor a device")
            own = layouts.get(name)
            if own and getattr(own, "axes", None) != (None if axis == "mn" else table_labels(axis)):
                raise ArgumentError(f"{argument_name(name)} does not have a reduction's shape")
        if axis != "mn" and (settings.batch_axis or any(len(layouts[x].shape) == 1 for x in "ab")):
            raise ArgumentError(
                "epilogue reduces along an axis, which needs factors of two dimensions or more,"
                " and batch_axis=0"
            )
