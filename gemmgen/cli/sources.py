"""Gathers a command's problems: from its own flags, from a file of lines, or from YAML."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import typer

from gemmgen.cli.edited_ir import stated_by
from gemmgen.cli.files import text_of
from gemmgen.cli.flags import Given
from gemmgen.cli.line_parser import given_by
from gemmgen.cli.log_lines import is_beside_commands
from gemmgen.cli.problem import Line, line_from
from gemmgen.cli.words import respelled
from gemmgen.model.errors import ArgumentError, Error

# What stands before the flags: a prompt, variables or a count, and the program with its path.
_PROGRAM = re.compile(
    r"[^#]*?(hipblaslt-bench(\.exe)?[\"']?|gemmgen[\"']?(\s+(bench|tune|build|ir))?)(?=\s+[-#]|\s*$)"
)


class Entry(NamedTuple):
    """A problem, and the `place` that names its file and line, if it has one."""

    place: str
    line: Line


class Problems:
    """A command's problems.

    Each fault is reported as it is found, so that one bad line hides no other.
    """

    def __init__(self, given: Given, ignored: Sequence[str], edited: str | None = None) -> None:
        """`edited` is the path of IR for all of them, which with no other file states the one."""
        if edited == "-" and "-" in (given.get("lines"), given.get("yaml")):
            raise ArgumentError("--input and the problems cannot both be standard input")
        self._edited_ir = None if edited is None else text_of(edited)
        self._faults: set[str] = set()
        self.entries: list[Entry] = []
        self._parsed: dict[tuple[str, ...], Line] = {}
        self._ignored = dict.fromkeys(ignored)
        sources = _sources(given)
        is_alone = given.keys().isdisjoint(("lines", "yaml"))
        if self._edited_ir and is_alone and (stated := stated_by(self._edited_ir, given)):
            sources = [(f"{edited}: ", partial(_words, stated.strip()))]
        for place, words in sources:
            self._attempt(place, partial(self._add, place, words, given))
        if self.entries and self._ignored:
            names = ", ".join(self._ignored)
            typer.echo(f"gemmgen: ignored, since they steer only hipBLASLt: {names}", err=True)

    def for_each(self, work: Callable[[Line], object]) -> None:
        for place, line in self.entries:
            self._attempt(place, partial(work, line))

    def stop_if_faulty(self) -> None:
        if self._faults:
            sys.exit(1)

    def _add(self, place: str, words: Callable[[], Sequence[str]], given: Given) -> None:
        kept, ignored = respelled(words())
        # A log has a line for every call, and few of them differ.
        if (key := tuple(kept)) not in self._parsed:
            own = given_by(kept)
            if own.keys() & {"lines", "yaml"}:
                raise ArgumentError("a line cannot name another file of problems")
            self._parsed[key] = line_from(own | given)._replace(edited_ir=self._edited_ir)
        self.entries.append(Entry(place, self._parsed[key]))
        self._ignored |= dict.fromkeys(ignored)

    def _attempt(self, place: str, work: Callable[[], object]) -> None:
        try:
            work()
        except (Error, MemoryError, typer.TyperException) as error:
            reason = error.format_message() if isinstance(error, typer.TyperException) else error
            if (fault := f"gemmgen: {place}{reason}") not in self._faults:
                typer.echo(fault, err=True)
            self._faults.add(fault)


Source = tuple[str, Callable[[], Sequence[str]]]


def _sources(given: Given) -> list[Source]:
    if "lines" in given and "yaml" in given:
        raise ArgumentError("--from and --yaml cannot both be given")
    if "yaml" in given:
        from gemmgen.cli.yaml.lines import lines_of

        found = lines_of(given["yaml"])
    else:
        found = list(_lines(given["lines"])) if "lines" in given else [("", list)]
    if not found:
        raise ArgumentError(
            f"{given.get('lines') or given['yaml']} holds no problem;"
            " --from takes commands, and --yaml a profile or a list of Tests"
        )
    return found


def _lines(path: str) -> Iterator[Source]:
    """Each command in a file. A backslash at its end continues a line."""
    held, first = "", 0
    for number, text in enumerate([*text_of(path).split("\n"), ""], 1):
        text, first = text.strip(), first if held else number
        if is_beside_commands(text) and not _PROGRAM.match(text):
            continue
        if not text.startswith("#"):
            held += text.removesuffix("\\") + " "
        if not text.endswith("\\") or not held:
            if whole := held.strip():
                yield f"{path}, line {first}: ", partial(_words, whole)
            held = ""


def _words(text: str) -> list[str]:
    program = _PROGRAM.match(text)
    if not program and not text.startswith("-"):
        raise ArgumentError(f"{text[:40]!r} is neither a hipblaslt-bench command nor its flags")
    try:
        # A paste from a web page may have spaces that do not break.
        return shlex.split(" ".join(text[program.end() if program else 0 :].split()), comments=True)
    except ValueError as error:
        raise ArgumentError(str(error).lower()) from None
