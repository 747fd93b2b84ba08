"""Tuning records: the configuration that was fastest for a problem on a target."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from gemmgen.model.errors import StorageError
from gemmgen.model.problem import Alignment, Problem
from gemmgen.model.selection import Sizes
from gemmgen.model.spec import Spec
from gemmgen.store import folder, publish

FORMAT = 1


class Key(msgspec.Struct, frozen=True):
    target: str
    spec: Spec
    sizes: Sizes
    alignments: tuple[Alignment, ...]
    max_workspace: int | None


class Record(msgspec.Struct, frozen=True):
    """`config` is in its printed form. `device` and `seconds` are for people to read."""

    format: int
    config: str
    device: str
    seconds: float
    key: Key


def winner(problem: Problem, target: str, limit: int | None) -> str | None:
    record = _records(_folder()).get(_key(problem, target, limit))
    return record.config if record else None


def store(
    problem: Problem, target: str, limit: int | None, config: str, device: str, seconds: float
) -> None:
    record = Record(FORMAT, config, device, seconds, _key(problem, target, limit))
    name = hashlib.sha256(msgspec.json.encode(record.key)).hexdigest()[:32]
    try:
        publish(_folder() / f"{name}.json", msgspec.json.encode(record) + b"\n")
    except OSError as error:
        raise StorageError(f"{config} won, but its record cannot be stored: {error}") from error
    _records(_folder())[record.key] = record


def stored_records() -> list[Path]:
    return list(_folder().glob("*.json"))


def _folder() -> Path:
    return folder() / "tuning"


def _key(problem: Problem, target: str, limit: int | None) -> Key:
    return Key(target, problem.spec, Sizes.of(problem), problem.alignments, limit)


@cache
def _records(place: Path) -> dict[Key, Record]:
    """One that is damaged, or of a newer format, costs only its speed."""
    found: dict[Key, Record] = {}
    with suppress(OSError):
        # Reading a pipe would never end.
        for path in sorted(filter(Path.is_file, place.glob("*.json"))):
            with suppress(OSError, ValueError):
                record = msgspec.json.decode(path.read_text("utf-8-sig"), type=Record)
                found |= {record.key: record} if record.format == FORMAT else {}
    return found
