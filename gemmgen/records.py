"""Tuning records: the configuration that was fastest for a problem on a device."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from gemmgen.formats import Upgrade, Version, upgraded
from gemmgen.model.errors import StorageError
from gemmgen.model.problem import Alignment, Problem
from gemmgen.model.selection import Sizes
from gemmgen.model.spec import Spec
from gemmgen.store import folder, publish
from gemmgen.targets.chip import lineage
from gemmgen.targets.heuristics.choose import Machine


class Key(msgspec.Struct, frozen=True):
    target: str
    spec: Spec
    sizes: Sizes
    alignments: tuple[Alignment, ...]
    max_workspace: int | None


class Record(msgspec.Struct, frozen=True):
    """The configuration that won one tuning, and its time.

    `config` is in its printed form. `card` is the GPU's name, or empty for the CPU.

    One that `predates_folding` may be for a call with a shared factor, as it was given.
    """

    format: int
    config: str
    card: str
    seconds: float
    key: Key
    predates_folding: bool = False


Records = dict[tuple[str, Spec, int | None], list[Record]]
"""Records by target, Spec and limit. Of those with one key and card, the last counts."""


def _from_format_1(record: Any) -> None:
    record["card"] = record.pop("device").removeprefix("CPU")


def _from_format_2(record: Any) -> None:
    record["predates_folding"] = True


def _from_format_3(record: Any) -> None:
    """Format 4 adds blocks to operands, and none had any."""


def _from_format_4(record: Any) -> None:
    """Format 5 adds segments and summed axes, and no call had any."""


UPGRADES: list[Upgrade] = [_from_format_1, _from_format_2, _from_format_3, _from_format_4]
FORMAT = len(UPGRADES) + 1


def winner(problem: Problem, machine: Machine, limit: int | None) -> str:
    """The fastest configuration on the machine's GPU, or "" if it was not tuned there.

    A plan for a target has no GPU, and takes the record of the first by name that has one.
    """
    record = _found(problem, machine, limit)
    return record.config if record else ""


def predates_folding(problem: Problem, machine: Machine, limit: int | None) -> bool:
    record = _found(problem, machine, limit)
    return bool(record and record.predates_folding)


def _found(problem: Problem, machine: Machine, limit: int | None) -> Record | None:
    """The tuning record for a problem on a machine, if there is one.

    A chip runs all configurations of those that it extends, so their records serve too. So do a
    GPU's own from before it had a target, when it ran sm_80.
    """
    sizes, records, targets = Sizes.of(problem), _records(_folder()), lineage(machine.chip.name)
    targets += ["sm_80"] * bool(machine.card)
    alike = (x for name in targets[::-1] for x in records.get((name, problem.spec, limit), ()))
    by_card = {
        x.card: x for x in alike if (x.key.sizes, x.key.alignments) == (sizes, problem.alignments)
    }
    return by_card.get(machine.card or min(by_card, default=""))


def store(
    problem: Problem, machine: Machine, limit: int | None, config: str, seconds: float
) -> None:
    record = Record(FORMAT, config, machine.card, seconds, _key(problem, machine, limit))
    name = hashlib.sha256(msgspec.json.encode((record.key, record.card))).hexdigest()[:32]
    try:
        publish(_folder() / f"{name}.json", msgspec.json.encode(record) + b"\n")
    except OSError as error:
        raise StorageError(f"{config} won, but its record cannot be stored: {error}") from error
    _add(record, _records(_folder()))


def stored_records() -> list[Path]:
    return list(_folder().glob("*.json"))


def _folder() -> Path:
    return folder() / "tuning"


def _key(problem: Problem, machine: Machine, limit: int | None) -> Key:
    return Key(machine.chip.name, problem.spec, Sizes.of(problem), problem.alignments, limit)


def _add(record: Record, records: Records) -> None:
    key = record.key
    records.setdefault((key.target, key.spec, key.max_workspace), []).append(record)


@cache
def _records(place: Path) -> Records:
    """A folder's records. A damaged or newer one costs only its speed."""
    records = []
    with suppress(OSError):
        # Reading a pipe would never end.
        for path in sorted(filter(Path.is_file, place.glob("*.json"))):
            with suppress(OSError, ValueError, RecursionError):
                stored = msgspec.json.decode(path.read_text("utf-8-sig"))
                if (number := msgspec.convert(stored, Version).format) <= FORMAT:
                    records.append(msgspec.convert(upgraded(stored, number, UPGRADES), Record))
    found: Records = {}
    # Tuning again leaves the file of an earlier format, which has another name.
    for record in sorted(records, key=lambda x: x.format):
        _add(record, found)
    return found
