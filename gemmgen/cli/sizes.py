"""The mode of a line, and its sizes by letter."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast, get_args

from gemmgen.cli.flags import Flags
from gemmgen.cli.values import one_of, size_of
from gemmgen.model.errors import ArgumentError
from gemmgen.model.roles import Mode
from gemmgen.model.spec import BATCH_AXES
from gemmgen.sketches.sketch import Sizes, Span

_DEFAULT_SIZE = "128"
_MOST_LISTED_PROBLEMS = 2**24

T = TypeVar("T")


class LineShape(NamedTuple):
    """A line's mode and sizes.

    A grouped line has `groups` of `repeats` problems. A ragged one may give its `cuts`.
    """

    mode: Mode
    sizes: Sizes
    groups: int = 1
    repeats: int = 1
    split: str = ""
    cuts: tuple[int, ...] | None = None

    def for_each(self, values: Sequence[T]) -> list[T]:
        """A flag's value for each group. As in hipblaslt-bench, a short list gives all its last."""
        if self.mode != "grouped":
            return [values[0]]
        return list(values) if len(values) == self.groups else [values[-1]] * self.groups

    def column(self, each: Sequence[int]) -> int | tuple[int, ...]:
        if len(set(each)) == 1:
            return each[0]
        return tuple(x for x in each for _ in range(self.repeats))


def shape_of(flags: Flags) -> LineShape:
    mode = _mode(flags)
    lists = {x: [size_of(f"-{x}", y) for y in getattr(flags, x) or [_DEFAULT_SIZE]] for x in "mnk"}
    batch = [size_of("--batch_count", text) for text in flags.batch_count.split(",")]
    has_segments = any(x.startswith("segments:") for x in flags.array or ())
    if len(batch) > (len(BATCH_AXES) if flags.array and mode == "strided" else 1 + has_segments):
        raise ArgumentError(f"--batch_count is {flags.batch_count!r}; that is too many batch axes")
    if flags.split and mode != "ragged":
        raise ArgumentError(f"--split is {flags.split!r}, but the mode is {mode}, not ragged")
    sizes: Sizes = {x: each[0] for x, each in lists.items()}
    sizes |= zip(BATCH_AXES, batch, strict=False)
    if mode == "grouped":
        return _grouped(flags, lists, sizes)
    return _ragged(flags, lists, sizes) if mode == "ragged" else LineShape(mode, sizes)


def _mode(flags: Flags) -> Mode:
    one_of("--batch_mode", flags.batch_mode, (0, 1))
    implied = "grouped" if flags.grouped_gemm else "array" if flags.batch_mode else None
    if flags.mode and implied not in (None, flags.mode):
        raise ArgumentError(f"--mode is {flags.mode!r}, but another flag asks for {implied}")
    mode = flags.mode or implied or "strided"
    one_of("--mode", mode, get_args(Mode))
    return cast(Mode, mode)


def _grouped(flags: Flags, lists: dict[str, list[int | Span]], sizes: Sizes) -> LineShape:
    others = (getattr(flags, f"{kind}{x}") or () for kind in ("ld", "stride_") for x in "abcde")
    groups = max(map(len, (*lists.values(), *others)))
    if groups == 1:
        return LineShape("grouped", sizes)
    (repeats,) = _fixed("--batch_count", [sizes["p"]])
    if groups * repeats > _MOST_LISTED_PROBLEMS:
        raise ArgumentError(
            f"--batch_count is {repeats}, which is too many for each of {groups} groups"
        )
    shape = LineShape("grouped", sizes | {"p": groups * repeats}, groups, repeats)
    for axis, given in lists.items():
        each = shape.for_each(given)
        shape.sizes[axis] = (
            each[0] if len(set(each)) == 1 else shape.column(_fixed(f"-{axis}", each))
        )
    return shape


def _ragged(flags: Flags, lists: dict[str, list[int | Span]], sizes: Sizes) -> LineShape:
    """A ragged line's shape. Groups cut n by default, where column-major experts have tokens."""
    repeated = "".join(axis for axis, each in lists.items() if len(each) > 1)
    split = flags.split or repeated[:1] or "n"
    one_of("--split", split, ("m", "n", "k"))
    if not repeated:
        return LineShape("ragged", sizes, split=split)
    if repeated != split:
        raise ArgumentError(
            f"groups cut only {split}, but -{repeated.replace(split, '')[0]} is repeated"
        )
    cuts = tuple(_fixed(f"-{split}", lists[split]))
    if sizes["p"] not in (1, len(cuts)):
        raise ArgumentError(
            f"--batch_count is {flags.batch_count}, but there are {len(cuts)} groups"
        )
    return LineShape("ragged", sizes | {"p": len(cuts), split: sum(cuts)}, split=split, cuts=cuts)


def _fixed(flag: str, sizes: Sequence[int | Span | tuple[int, ...]]) -> list[int]:
    if len(fixed := [x for x in sizes if isinstance(x, int)]) < len(sizes):
        raise ArgumentError(f"{flag} cannot be a range where groups are listed one by one")
    return fixed
