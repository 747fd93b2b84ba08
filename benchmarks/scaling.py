"""How time and workspace grow with the batch, the groups, the segments or a list's entries."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

import gemmgen
from benchmarks import contractions, workload
from benchmarks.host import random_lists
from benchmarks.suite import Row
from benchmarks.timing import cold_seconds, median_seconds

_FACTOR = 10
_LEAST_BATCH = 3
_ENTRIES = 300


class Cost(NamedTuple):
    """Repeated on the host, a tenth may stay in a cache that the whole outgrows. So each is also
    timed `cold`, as a GPU's calls always are."""

    seconds: float
    cold: float
    workspace_bytes: int


def tenfold_growth(rows: Iterable[Row], device: str) -> Iterator[tuple[str, list[Cost]]]:
    """A tenth, and ten such tenths: of each family's first large batch in each mode, of each
    block-sparse product, and of a list."""
    plain = (x for x in rows if not x.fused and not x.quantized)
    large = [x for x in plain if x.batch >= _FACTOR * _LEAST_BATCH]
    for row in reversed({(x.family, x.mode, x.split): x for x in reversed(large)}.values()):
        tenth = row.batch // _FACTOR
        works = (workload.build(_with_batch(row, x), device) for x in (tenth, _FACTOR * tenth))
        yield row.name, [_cost(x.gemmgen_call(), device) for x in works]
    for case in contractions.families()["block-sparse"]:
        assert isinstance(case, contractions.BlockSparse)
        fewer = {x: getattr(case, x) // _FACTOR for x in ("products", "segments", "blocks")}
        cases = msgspec.structs.replace(case, **fewer), case
        yield case.name, [_cost(x.work(device).ours, device) for x in cases]
    lists = (random_lists(x, device, 0) for x in (_ENTRIES, _FACTOR * _ENTRIES))
    yield "a list", [_cost_on_host(partial(gemmgen.gemm_grouped, a, b, out=d)) for a, b, d in lists]


def _with_batch(row: Row, batch: int) -> Row:
    """Ragged groups keep their average size."""
    total = {row.split: getattr(row, row.split) // row.batch * batch}
    return msgspec.structs.replace(row, batch=batch, **total if row.mode == "ragged" else {})


def _cost(call: "partial[Any]", device: str) -> Cost:
    planned = gemmgen.plan(call.func, *call.args, **call.keywords)
    seconds = median_seconds({"gemmgen": call}, device)["gemmgen"]
    cold = cold_seconds(call) if device == "cpu" else seconds
    return Cost(seconds, cold, planned.workspace_bytes)


def _cost_on_host(call: "partial[Any]") -> Cost:
    """The host is a list's limit. A GPU's flush would hide a fixed part of that time, and so a
    larger share of the shorter list's."""
    return _cost(call, "cpu")
