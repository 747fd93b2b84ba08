"""Loads the tests of a YAML file and of those that it includes, each with its place."""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, count
from typing import Any, NamedTuple

import yaml

from gemmgen.cli.files import text_of
from gemmgen.cli.log_lines import as_yaml
from gemmgen.cli.yaml.limits import LimitedLoader
from gemmgen.model.errors import ArgumentError

_MOST_INCLUDES = 100


class Item(NamedTuple):
    """One test of a file, with its place and the file's defaults.

    `repeated` has every value of a key that is written more than once, as groups' sizes are.
    """

    place: str
    test: Any
    repeated: dict[str, tuple[Any, ...]]
    defaults: Any


def items_of(path: str) -> list[Item]:
    places, lines = zip(*_spliced(path, (), count(1)), strict=True)
    starts = list(accumulate((len(line) + 1 for line in lines[:-1]), initial=0))

    def place_at(index: int) -> str:
        return str(places[bisect_right(starts, index) - 1])

    try:
        loaded = _loaded(LimitedLoader("\n".join(lines)))
        return [Item(place_at(index), *rest) for index, *rest in loaded]
    except yaml.reader.ReaderError as error:
        raise ArgumentError(f"{place_at(error.position)}{error.reason}") from None
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.index if error.problem_mark else 0
        raise ArgumentError(f"{place_at(index)}{_reason(error)}") from None


def _reason(error: yaml.MarkedYAMLError) -> str:
    problem = str(error.problem)
    if problem == "second occurrence":
        return str(error.context).partition(";")[0]
    advice = "; if it is hipBLASLt's, include hipblaslt_common.yaml"
    return problem + advice * problem.startswith("found undefined alias")


def _spliced(
    path: str, including: tuple[str, ...], includes: Iterator[int]
) -> Iterator[tuple[str, str]]:
    """Each line of a file and of those that it includes, after its place.

    Includes are textual, and stay within one document, since anchors cross files.
    """
    if os.path.realpath(path) in including:
        raise ArgumentError(f"{path} includes itself")
    for number, text in enumerate(text_of(path).split("\n"), 1):
        place = f"{path}, line {number}: "
        if included := re.match(r"include\s*:\s*([^#]*[^#\s])", text):
            other = os.path.join(os.path.dirname(path), included[1].strip("'\""))
            try:
                if next(includes) > _MOST_INCLUDES:
                    raise ArgumentError(f"more than {_MOST_INCLUDES} files are included")
                yield from _spliced(other, (*including, os.path.realpath(path)), includes)
            except ArgumentError as error:
                raise error if including else ArgumentError(f"{place}{error}") from None
            yield place, ""
        else:
            yield place, "" if including and text.strip() in ("---", "...") else as_yaml(text)


def _loaded(loader: LimitedLoader) -> Iterator[tuple[int, Any, Any, Any]]:
    """Yield where each test starts, and the rest of its Item. Only nodes know their lines."""
    while loader.check_node():
        root: Any = loader.get_node()
        sections = [("Tests", root)]
        if isinstance(root, yaml.MappingNode):
            loader.flatten_mapping(root)
            sections = [(key.value, node) for key, node in root.value]
        defaults = [loader.value_of(node) for name, node in sections if name == "Defaults"]
        for node in (x for name, tests in sections if name == "Tests" for x in _flattened(tests)):
            repeated = _repeated(loader, node)
            if (test := loader.value_of(node)) is not None:
                yield node.start_mark.index, test, repeated, defaults[-1] if defaults else None


def _flattened(node: Any) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        yield from (x for item in node.value for x in _flattened(item))
    else:
        yield node


def _repeated(loader: LimitedLoader, node: yaml.Node) -> dict[str, tuple[Any, ...]]:
    found = defaultdict(list)
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        found[str(key.value)].append(value)
    return {key: tuple(map(loader.value_of, each)) for key, each in found.items() if each[1:]}
