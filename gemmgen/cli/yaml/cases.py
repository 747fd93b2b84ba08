"""Counts and writes out the cases of one test, by hipBLASLt's rules for lists."""

import re
from collections.abc import Iterator
from itertools import islice, product
from math import prod
from typing import Any

from gemmgen.cli.yaml.file import Item
from gemmgen.cli.yaml.keys import FOR_THE_HARNESS, Groups, states_the_problem
from gemmgen.model.errors import ArgumentError

Keys = dict[str, Any]

# These hold mappings, whose keys replace the test's own and those of an earlier one.
_MERGED = (
    "arguments",
    "transA_transB",
    "alpha_beta",
    "alphai_betai",
    "matrix_size",
    "precision",
    "function",
)
_MOST_GROUPS = 10_000
_PER_GROUP = re.compile(r"[MNK]|ld[a-e]|stride_[a-e]")
_SIZES = {"m": "M", "n": "N", "k": "K"}
_RANGE = re.compile(r"(-?\d{1,18}) *\.\. *(-?\d{1,18})(?: *\.\. *(-?[1-9]\d{0,17}))?")


def keys_of(item: Item) -> Keys:
    """Return a test's keys, over its file's defaults."""
    own = _mapping("a problem", item.test)
    defaults = _mapping("Defaults", item.defaults or {})
    keys = {key: x for key, x in defaults.items() if states_the_problem(key) or key in _MERGED}
    keys |= own
    if own.get("grouped_gemm") and item.test.keys() & _SIZES.keys():
        # A profile writes the sizes again for each group, in lower case.
        listed = {_SIZES.get(key, key): each for key, each in item.repeated.items()}
        keys |= {key: Groups(each) for key, each in listed.items() if _PER_GROUP.fullmatch(key)}
        keys["grouped_gemm"] = 1
    return keys


def count(test: Keys) -> int:
    """Return how many cases there are at most, a group counting as one, and check their lists."""
    shared, sizes = map(_count_of, _parted(test))
    return max(sizes, shared * sum(groups or sizes for groups in _group_counts(test)))


def expanded(test: Keys) -> Iterator[Keys]:
    """Each case of a test.

    Every list multiplies the cases, but in a grouped test the sizes are those of its groups.
    """
    shared, sizes = _parted(test)
    for groups in _group_counts(test):
        if not groups:
            yield from _combinations({key: x for key, x in test.items() if key != "grouped_gemm"})
            continue
        each = list(islice(_combinations(sizes), groups))
        each += each[-1:] * (groups - len(each))
        keys = dict.fromkeys(key for group in each for key in group)
        columns = {key: _column(key, [group.get(key) for group in each]) for key in keys}
        yield from (case | columns | {"grouped_gemm": True} for case in _combinations(shared))


def _column(key: str, values: list[Any]) -> Any:
    """A key's values for the groups, as one case holds them.

    A group with no size has the default, and one with no pitch or stride the least.
    """
    if isinstance(values[0], Groups) or not _PER_GROUP.fullmatch(key):
        return values[-1]
    return Groups(128 * key.isupper() if x is None else x for x in values)


def _parted(test: Keys) -> tuple[Keys, Keys]:
    """Return the keys that groups share, and those that may differ among them."""
    sizes = {key: x for key, x in test.items() if key == "matrix_size" or _PER_GROUP.fullmatch(key)}
    return {key: x for key, x in test.items() if key not in sizes and key != "grouped_gemm"}, sizes


def _group_counts(test: Keys) -> list[int]:
    counts = _listed("grouped_gemm", test.get("grouped_gemm", 0))
    for each in (x for x in counts if not (isinstance(x, int) and 0 <= x <= _MOST_GROUPS)):
        raise ArgumentError(
            f"grouped_gemm is {each!r}; it must be a number of groups, up to {_MOST_GROUPS}"
        )
    return counts


def _count_of(keys: Keys) -> int:
    if "grouped_gemm" in keys:
        raise ArgumentError("grouped_gemm must be one of the test's own keys")
    return prod(
        sum(_count_of(x) if isinstance(x, dict) else len(x) for x in _alternatives(key, value))
        for key, value in keys.items()
    )


def _combinations(keys: Keys) -> Iterator[Keys]:
    names = sorted(keys, key=lambda key: key not in _MERGED)
    ranks = [_MERGED.index(key) if key in _MERGED else -1 for key in names]
    by_rank = sorted(range(len(names)), key=ranks.__getitem__)
    for choice in product(*(_choices(key, keys[key]) for key in names)):
        yield {key: x for i in by_rank for key, x in choice[i].items()}


def _choices(key: str, value: Any) -> Iterator[Keys]:
    for each in _alternatives(key, value):
        yield from _combinations(each) if isinstance(each, dict) else ({key: x} for x in each)


def _alternatives(key: str, value: Any) -> Iterator[Keys | range | list[Any]]:
    """Yield mappings to merge in, and runs of the key's own values."""
    for item in _listed(key, value):
        if isinstance(item, str) and (bounds := _RANGE.fullmatch(item)):
            if not (run := range(int(bounds[1]), int(bounds[2]) + 1, int(bounds[3] or 1))):
                raise ArgumentError(f"{key} is {item}, which holds no number")
            yield run
        elif not isinstance(item, dict):
            yield [item]
        elif key not in _MERGED:
            raise ArgumentError(f"{key} is a mapping; it must be a value, or a list of values")
        elif key == "function" and item:
            yield from ({key: name, "precision": types} for name, types in item.items())
        else:
            yield _mapping(key, item)


def _listed(key: str, value: Any) -> list[Any]:
    if value == []:
        raise ArgumentError(f"{key} is an empty list, so the test has no case")
    return [x for y in value for x in _listed(key, y)] if isinstance(value, list) else [value]


def _mapping(name: str, value: Any) -> Keys:
    if not isinstance(value, dict):
        raise ArgumentError(f"{name} must be a mapping, like {{function: matmul, M: 64}}")
    return {
        _SIZES.get(key, str(key)): x
        for key, x in value.items()
        if key not in FOR_THE_HARNESS and not (key in _MERGED and x is None)
    }
