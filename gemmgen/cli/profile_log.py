"""Reads hipBLASLt's YAML, a profile log or a file of tests, as lines of flags."""

from collections.abc import Callable, Sequence
from functools import partial

from gemmgen.cli import yaml_cases
from gemmgen.cli.yaml_file import items_of
from gemmgen.cli.yaml_keys import words_of
from gemmgen.model.errors import ArgumentError

_MOST_CASES = 250_000


def cases(path: str) -> list[tuple[str, Callable[[], Sequence[str]]]]:
    """Return where each case is, and what gives its words or raises its fault."""
    tests: list[tuple[str, yaml_cases.Keys | ArgumentError]] = []
    total = 0
    # All are counted before any is written out, so that too many are refused at once.
    for item in items_of(path):
        try:
            keys = yaml_cases.keys_of(item)
            total += yaml_cases.count(keys)
            tests.append((item.place, keys))
        except ArgumentError as error:
            tests.append((item.place, error))
        if total > _MOST_CASES:
            raise ArgumentError(f"{item.place}the file makes more than {_MOST_CASES} cases")
    return [(place, words) for place, test in tests for words in _distinct(test)]


def _distinct(test: yaml_cases.Keys | ArgumentError) -> list[Callable[[], Sequence[str]]]:
    if isinstance(test, ArgumentError):
        return [partial(_fail, test)]
    found: dict[object, Callable[[], Sequence[str]]] = {}
    for case in yaml_cases.expanded(test):
        try:
            words = tuple(words_of(case))
            found[words] = partial(list, words)
        except ArgumentError as error:
            found[str(error)] = partial(_fail, error)
    return list(found.values())


def _fail(error: ArgumentError) -> Sequence[str]:
    raise error
