"""Reads hipBLASLt's YAML, a profile log or a file of tests, as lines of flags."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from typing import Any

import yaml

from gemmgen.cli.files import text_of
from gemmgen.cli.words import REFUSED, STEERING_SWITCHES
from gemmgen.model.errors import ArgumentError

_MERGED = (
    "<<",
    "arguments",
    "matrix_size",
    "transA_transB",
    "alpha_beta",
    "alphai_betai",
    "precision",
)
_PER_GROUP = re.compile(r"[mnk]|ld[a-e]|stride_[a-e]")
_FOR_THE_HARNESS = """name category gpu_arch gpu_arch_exclude known_bug_platforms call_count
solution_Name kernel_name threads streams devices threads_streams timing unit_check pad fortran algo
norm_check_assert use_ext use_ext_setproblem user_allocated_workspace workspace_size
print_solution_found matmul_algo"""
_SWITCHES = """any_stride c_equal_d bias_vector use_e scaleAlpha_vector print_kernel_info verify"""
_RENAMED = {
    **dict.fromkeys(("norm_check", "allclose_check"), "verify"),
    **{"M": "sizem", "N": "sizen", "K": "sizek", "m": "sizem", "n": "sizen", "k": "sizek"},
    **{"requested_solution_num": "requested_solution", "gsu_vector": "splitk", "wgm_vector": "wgm"},
}
_TRUTHS = {"true": "1", "false": "0"}
_UNSET = ("hipblaslt_datatype_invalid", "non-supported type", "*", "")
_MOST_CASES = 100_000

Pairs = list[tuple[str, str]]
"""A case's keys and values. A grouped call's log repeats some keys."""


def cases(path: str) -> Iterator[tuple[str, Callable[[], Sequence[str]]]]:
    """Where each is, and what gives its words."""
    lines = list(_spliced(path, ()))
    places = [place for place, _ in lines]
    try:
        # Nodes keep their lines and their repeated keys, and no tag in them is acted on.
        root = yaml.compose("\n".join(text for _, text in lines), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = places[min(mark.line, len(places) - 1)] if mark else f"{path}: "
        raise ArgumentError(f"{place}{getattr(error, 'problem', 'it is not YAML')}") from None
    tests = [root] if root else []
    if isinstance(root, yaml.MappingNode):
        tests = [value for key, value in root.value if key.value == "Tests"]
    for test in (x for each in tests for x in _items(each)):
        place = places[test.start_mark.line]
        try:
            found = dict.fromkeys(tuple(_words(x)) for x in _limited(_cases(test)))
        except (ArgumentError, RecursionError) as error:
            yield place, partial(_fail, str(error))
            continue
        yield from ((place, partial(list, words)) for words in found)


def _spliced(path: str, including: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Includes are textual, since anchors cross files."""
    if os.path.realpath(path) in including:
        raise ArgumentError(f"{path} includes itself")
    for number, text in enumerate(text_of(path).split("\n"), 1):
        if included := re.match(r"include\s*:\s*([^#]*[^#\s])", text):
            other = os.path.join(os.path.dirname(path), included[1])
            try:
                yield from _spliced(other, (*including, os.path.realpath(path)))
            except ArgumentError as error:
                raise ArgumentError(f"{path}, line {number}: {error}") from None
        elif text.strip() not in ("---", "..."):
            yield f"{path}, line {number}: ", text


def _fail(reason: str) -> Sequence[str]:
    raise ArgumentError(reason)


def _limited(found: Iterator[Pairs]) -> list[Pairs]:
    if len(listed := list(islice(found, _MOST_CASES + 1))) > _MOST_CASES:
        raise ArgumentError(f"its lists make more than {_MOST_CASES} cases")
    return listed


def _items(node: yaml.Node) -> list[Any]:
    return (
        [x for y in node.value for x in _items(y)]
        if isinstance(node, yaml.SequenceNode)
        else [node]
    )


def _cases(test: yaml.Node) -> Iterator[Pairs]:
    """Every list multiplies the cases, but in a grouped test the sizes are those of its groups."""
    entries = _entries(test)
    counts = [value for key, value in entries if key == "grouped_gemm"]
    if not counts or any(key in "mnk" for key, _ in entries):
        yield from _expanded(entries)
        return
    sizes = [x for x in entries if x[0] == "matrix_size" or _PER_GROUP.fullmatch(x[0].lower())]
    for shared in _expanded([x for x in entries if x not in sizes]):
        count = dict(shared)["grouped_gemm"]
        count = _TRUTHS.get(count.lower(), count)
        if not count.isdecimal():
            raise ArgumentError(f"grouped_gemm is {count!r}; it must be a number of groups")
        groups = _limited(_expanded(sizes))
        if int(count):
            yield shared + [
                pair
                for i in range(min(int(count), _MOST_CASES))
                for pair in groups[min(i, len(groups) - 1)]
            ]
        else:
            yield from (shared + group for group in groups)


def _entries(node: yaml.Node) -> list[tuple[str, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise ArgumentError("a problem must be a mapping, like {function: matmul, M: 64}")
    return [
        (str(key.value), x) for key, x in node.value if key.value not in _FOR_THE_HARNESS.split()
    ]


def _expanded(entries: Sequence[tuple[str, yaml.Node]]) -> Iterator[Pairs]:
    # What is merged in gives way to the case's own keys.
    ordered = sorted(entries, key=lambda entry: entry[0] not in _MERGED)
    for choice in product(*(_limited(_choices(*entry)) for entry in ordered)):
        yield [pair for pairs in choice for pair in pairs]


def _choices(key: str, node: yaml.Node) -> Iterator[Pairs]:
    for item in _items(node):
        if isinstance(item, yaml.ScalarNode):
            yield [(key, item.value)]
        elif key == "function":
            for name, precisions in _entries(item):
                yield from ([(key, name), *x] for x in _choices("precision", precisions))
        elif key in _MERGED:
            yield from _expanded(_entries(item))
        else:
            raise ArgumentError(f"{key} is a mapping; it must be a value, or a list of values")


def _words(pairs: Pairs) -> Iterator[str]:
    is_grouped = _TRUTHS.get((count := dict(pairs).get("grouped_gemm", "0")).lower(), count) != "0"
    yield from ("--initialization", "rand_int", *["--grouped_gemm"] * is_grouped)
    repeated = [x for x in pairs if is_grouped and _PER_GROUP.fullmatch(x[0].lower())]
    for key, value in (*repeated, *(x for x in dict(pairs).items() if x not in repeated)):
        flag, value = f"--{_RENAMED.get(key, key)}", _TRUTHS.get(value.lower(), value)
        if key == "grouped_gemm" or value in _UNSET:
            continue
        if flag[2:] in _SWITCHES.split() or flag in STEERING_SWITCHES or flag in REFUSED:
            yield from [flag] * (value != "0")
        elif key == "compute_type":
            yield from (flag, re.sub("^c_|_fast|_pedantic", "", value))
        else:
            # In the tests, NaN stands for a zero that must hide the NaNs in its operand.
            yield from (
                flag,
                "0" if value.lower() == ".nan" else re.sub(r"\.inf", "inf", value, flags=re.I),
            )
