"""How time and workspace grow with the batch, or with the number of groups."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

import gemmgen
from benchmarks import workload
from benchmarks.suite import Row
from benchmarks.timing import median_seconds

_FACTOR = 10
_LEAST_BATCH = 3


class Cost(NamedTuple):
    seconds: float
    workspace_bytes: int


def tenfold_growth(rows: Iterable[Row], device: str) -> Iterator[tuple[Row, list[Cost]]]:
    """For each family's first large batch in each mode, a tenth of it and ten such tenths."""
    plain = (x for x in rows if not x.fused and not x.quantized)
    large = [x for x in plain if x.batch >= _FACTOR * _LEAST_BATCH]
    for row in reversed({(x.family, x.mode, x.split): x for x in reversed(large)}.values()):
        tenth = row.batch // _FACTOR
        yield row, [_cost(_with_batch(row, x), device) for x in (tenth, _FACTOR * tenth)]


def _with_batch(row: Row, batch: int) -> Row:
    """Ragged groups keep their average size."""
    total = {row.split: getattr(row, row.split) // row.batch * batch}
    return msgspec.structs.replace(row, batch=batch, **total if row.mode == "ragged" else {})


def _cost(row: Row, device: str) -> Cost:
    call = workload.build(row, device).gemmgen_call()
    planned = gemmgen.plan(call.func, *call.args, **call.keywords)
    return Cost(median_seconds({"gemmgen": call}, device)["gemmgen"], planned.workspace_bytes)
