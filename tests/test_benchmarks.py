import pytest

pytest.importorskip("torch")

from benchmarks import peers, workload
from benchmarks.suite import Row, rows

SMALL = {"family": "test", "name": "small", "batch": 5, "m": 72, "n": 40, "k": 136}


@pytest.mark.parametrize(
    "kind",
    [
        {"mode": "strided"},
        {"mode": "strided", "batch_last": True},
        {"mode": "grouped", "sizes": (1, 64, 1), "sizes_on_device": True},
        {"mode": "array", "layout": "NT"},
        {"mode": "grouped", "sizes": (8, 64, 8)},
        {"mode": "ragged", "layout": "NT"},
        {"mode": "ragged", "layout": "TN", "split": "k"},
    ],
    ids=lambda kind: "-".join(map(str, kind.values())),
)
def test_every_contender_is_checked(place, kind):
    on_host = place.dtype == "float32"
    row = Row(dtype="float32" if on_host else "bfloat16", **SMALL, **kind)
    work = workload.build(row, "cpu" if on_host else "cuda")
    calls = (peers.cpu_peers if on_host else peers.gpu_peers)(work)
    for call in [*calls.values(), work.gemmgen_call()]:
        work.poison_outputs()
        assert not work.is_right()
        if (result := call()) is not None and row.mode == "ragged":
            work.whole[2].copy_(result)
        assert work.is_right()
    work.parts[0][2][..., 0, 0] += 1
    assert not work.is_right()


def test_the_suite_parses():
    assert {"large", "experts"} <= {row.family for row in rows("gpu")}
    assert "large" in {row.family for row in rows("cpu")}
