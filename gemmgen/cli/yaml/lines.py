"""Reads hipBLASLt's YAML, a profile log or a file of tests, as lines of flags."""

from collections.abc import Callable, Sequence
from functools import partial

from gemmgen.cli.yaml.cases import Keys, count, expanded, keys_of
from gemmgen.cli.yaml.file import items_of
from gemmgen.cli.yaml.keys import words_of
from gemmgen.model.errors import ArgumentError

_MOST_CASES = 250_000


def lines_of(path: str) -> list[tuple[str, Callable[[], Sequence[str]]]]:
    """Return where each case is, and what gives its words or raises its fault."""
    tests: list[tuple[str, Keys | ArgumentError]] = []
    total = 0
    # All are counted before any is written out, so that too many are refused at once.
    for item in items_of(path):
        try:
            keys = keys_of(item)
            total += count(keys)
            tests.append((item.place, keys))
        except ArgumentError as error:
            tests.append((item.place, error))
        if total > _MOST_CASES:
            raise ArgumentError(f"{item.place}the file makes more than {_MOST_CASES} cases")
    return [(place, words) for place, test in tests for words in _distinct(test)]


def _distinct(test: Keys | ArgumentError) -> list[Callable[[], Sequence[str]]]:
    if isinstance(test, ArgumentError):
        return [partial(_fail, test)]
    found: dict[object, Callable[[], Sequence[str]]] = {}
    for case in expanded(test):
        try:
            words = tuple(words_of(case))
            found[words] = partial(list, words)
        except ArgumentError as error:
            found[str(error)] = partial(_fail, error)
    return list(found.values())


def _fail(error: ArgumentError) -> Sequence[str]:
    raise error
