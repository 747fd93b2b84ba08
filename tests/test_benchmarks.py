from itertools import islice
from typing import get_args

import pytest

pytest.importorskip("torch")

import torch

from benchmarks import (
    cpu,
    everyday,
    layer,
    other_target,
    peers,
    quantized,
    report,
    samples,
    tables,
    timing,
    workload,
)
from benchmarks.everyday_sweep import everyday_draws
from benchmarks.layer_workload import Layer
from benchmarks.measure import WrongResultError
from benchmarks.quantized_peers import quantized_peers
from benchmarks.result import Pair, Result, Run
from benchmarks.suite import Row, Step, everyday_rows, rows
from benchmarks.sweep import random_rows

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
        assert work.error() is None
        if (result := call()) is not None and row.mode == "ragged":
            work.whole[2].copy_(result)
        assert work.error() < 10
    work.parts[0][2][..., 0, 0] += 1
    assert work.error() is None


def test_the_suite_parses():
    assert {"large", "experts"} <= {row.family for row in rows("gpu")}
    assert "large" in {row.family for row in rows("cpu")}
    for device in ("gpu", "cpu"):
        listed = [*rows(device), *everyday_rows(device)]
        assert len({row.name for row in listed}) == len(listed)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_sweep_is_seeded_and_has_every_family(device):
    drawn = random_rows(device, 0)
    assert drawn == random_rows(device, 0) != random_rows(device, 1)
    assert len(drawn) == 100
    assert {"large", "experts", "mixed", "tiny", "unaligned", "wide"} < {x.family for x in drawn}
    assert any(x.m == 1 for x in drawn)
    assert min(x.k for x in drawn if x.k) < 8 < 30_000 < max(x.k for x in drawn)


def test_a_saved_row_is_drawn_against_its_peer_and_the_floor():
    chart = pytest.importorskip("benchmarks.chart")
    row = Row(dtype="float32", mode="strided", **SMALL)
    result = Result(row, 1.0, {"slow": 8.0, "fast": 4.0}, {"default": 5.0}, {}, 1.0)
    (panel,) = chart.draw(Run("a machine", "cuda", [result])).axes
    assert [bar.get_width() for bar in panel.patches] == pytest.approx([0.2, 0.25])
    assert [text.get_text() for text in panel.texts] == ["0.80"]


def test_a_saved_run_rewrites_only_the_tables_that_it_has():
    pairs = [Pair("sums", "one", 2e-6, 1e-6, "NumPy"), Pair("sums", "two", 1e-6, 8e-6, "NumPy")]
    others = "\n<!-- cpu: sums -->\n| Old |\n\n<!-- cuda: sums large -->\n| Old |\n"
    run = Run("a machine", "cuda", pairs=pairs)
    assert tables.rewritten(f"<!-- cuda: sums -->\n| Old |\n|---|\n{others}", run) == (
        "<!-- cuda: sums -->\n| Row | gemmgen | Peer | Speed |\n|---|--:|--:|--:|\n"
        "| one | 2.0 | 1.0 | 0.50 |\n| two | 1.0 | 8.0 | 8.00 |\n"
        f"| **sums**, geometric mean |  |  | **2.00** |\n{others}"
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_first_problems_of_a_fit_already_have_every_family(device):
    first = list(islice(samples._spread(device, 0), samples._PROBLEMS_AT_ONCE))
    assert {x.family for x in random_rows(device, 0)} <= {x.family for x in first}
    assert first != list(islice(samples._spread(device, 1), samples._PROBLEMS_AT_ONCE))


@pytest.mark.parametrize(
    "kind",
    [
        {"a": "(3, 2, 40).transpose(0, 1)", "b": "(24, 40).T", "steps": ("bias", "interleaved")},
        {"a": "(72, 40).expand(5, -1, -1)", "b": "(5, 40, 24)", "steps": ("in-place",)},
        {"a": "(72, 40)", "b": "(40, 24)", "steps": ("backward",)},
        {"mode": "ragged", "batch": 5, "skew": 2.0, "a": "(72, 40)", "b": "(5, 24, 40).mT"},
        {"mode": "grouped", "problems": ((1, 72, 40, 136), (3, 8, 8, 8))},
    ],
    ids=["gated", "in-place", "backward", "ragged", "grouped"],
)
def test_both_sides_of_an_everyday_row_are_checked(place, kind):
    on_host = place.dtype == "float32"
    row = Row("test", "small", "float32" if on_host else "bfloat16", **kind)
    work = everyday.build(row, "cpu" if on_host else "cuda")
    for call in [*work.peers.values(), work.gemmgen_call()]:
        work.poison_outputs()
        assert work.error() is None
        work.keep(call())
        assert work.error() < 10
    work.outputs[-1][..., 0, 0] += 100
    assert work.error() is None


def test_a_long_sum_that_lacks_a_part_is_caught():
    row = Row("test", "long", "float32", a="(4, 400000)", b="(400000, 4)")
    work = everyday.build(row, "cpu")
    ((a, b, _),) = work.parts
    work.keep(a[:, 4000:] @ b[4000:])
    assert work.error() is None


def test_the_everyday_sweep_is_seeded_and_has_every_step_and_type():
    first, second = (everyday_draws("cuda", seed) for seed in (0, 1))
    assert everyday_draws("cuda", 0) == first != second
    assert len({x.name for x in first}) == 200
    drawn = first + second
    assert {step for x in drawn for step in x.steps} == set(get_args(Step))
    assert len({x.dtype for x in drawn}) == 8
    for view in (".expand(", ".permute(", "::2]", ".transpose("):
        assert any(view in x.a + x.b for x in drawn)


def small_case(model, kind):
    return layer.Case(model._replace(experts=16, top=2, hidden=32, width=16), 5, kind)


@pytest.mark.parametrize(
    ("model", "kind"),
    [(layer.GPT_OSS, "forward"), *((layer.QWEN3, x) for x in ("backward", "eager", "changing"))],
    ids=lambda x: getattr(x, "name", x),
)
def test_a_row_of_the_layer_has_a_line_for_each_peer(device, model, kind, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setattr(timing, "_SECONDS_FOR_THREADS_TO_SLEEP", 0)
    timed = layer.timed(small_case(model, kind), device, rounds=1)
    assert {"gemmgen", "transformers, gemmgen", "transformers, grouped_mm"} <= set(timed.seconds)
    assert ("gemmgen, batch_invariant" in timed.seconds) == (kind in ("forward", "backward"))
    assert bool(timed.kept_bytes) == (device == "cuda" and kind == "backward")
    report.print_layer_row(timed)
    assert capsys.readouterr().out.count(f"{model.name}-5-{kind}") == len(timed.seconds) - 1


def test_a_layer_with_a_wrong_gradient_is_caught(monkeypatch):
    def wrong(self, batch):
        return self.in_float32(batch._replace(x=2 * batch.x - batch.x.detach()))

    monkeypatch.setattr(Layer, "on_gemmgen", wrong)
    with pytest.raises(WrongResultError, match=r"^gemmgen: the result or a gradient differs"):
        layer.timed(small_case(layer.QWEN3, "backward"), "cpu")


@pytest.mark.parametrize(
    "kind",
    [
        {"quantized": "block-fp8", "mode": "ragged", "batch": 5, "top": 2},
        {"quantized": "mxfp4"},
        pytest.param({"quantized": "int4", "mode": "ragged", "batch": 5}, marks=pytest.mark.gpu),
        pytest.param({"quantized": "block-fp8"}, marks=pytest.mark.gpu),
    ],
    ids=lambda kind: "-".join(map(str, kind.values())),
)
def test_every_contender_of_a_quantized_row_is_checked(device, kind):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the peers of block fp8 need a Hopper card")
    work = quantized.build(Row("test", "small", "bfloat16", m=72, n=1152, k=512, **kind), device)
    for call in [*quantized_peers(work).values(), work.gemmgen_call()]:
        work.poison_outputs()
        assert work.error() is None
        work.keep(call())
        assert work.error() < 10
    work.out[-1, -1] += 1
    assert work.error() is None


def test_a_quantized_layer_goes_on_without_a_peer_that_fails(device, monkeypatch, capsys):
    def contenders(self, has_backward):
        wrong = {"wrong": lambda batch: 2 * self.on_gemmgen(batch), "broken": lambda batch: 1 / 0}
        return {"gemmgen": self.on_gemmgen} | wrong

    monkeypatch.setattr(timing, "_SECONDS_FOR_THREADS_TO_SLEEP", 0)
    monkeypatch.setattr(Layer, "contenders", contenders)
    model = layer.GPT_OSS.in_format("mxfp4")._replace(experts=8, top=2, hidden=160, width=192)
    case = layer.Case(model, 40, "forward")
    timed = layer.timed(case, device, rounds=1)
    report.print_layer_row(timed)
    printed = capsys.readouterr()
    assert [*timed.seconds] == ["gemmgen"]
    assert "gpt-oss-mxfp4-40-forward" in case.names & {*printed.out.split()}
    assert ("MiB at the peak" in printed.out) == (device == "cuda")
    assert "wrong is left out: WrongResultError" in printed.err
    assert "broken is left out: ZeroDivisionError" in printed.err


@pytest.mark.parametrize(
    "sizes", [{"shape": (40, 30, 50)}, {"sizes": (5, 13)}, {"shape": (50, 9, 7), "groups": 3}]
)
def test_every_contender_of_a_cpu_row_is_checked(sizes, monkeypatch):
    monkeypatch.setattr(cpu, "_MOST_BYTES_FROM_C", 0)
    work = cpu.work_of(cpu.Row("small", "float32", 3, **sizes))
    assert cpu.wrong_among(cpu.contenders(work) | {"idle": int}, work) == ["idle"]
    assert len(cpu.families()["libraries"]) == 19


def test_another_targets_rows_are_in_the_suite():
    assert set(other_target._USUAL.split()) <= {row.name for row in other_target._rows()}
    with pytest.raises(SystemExit, match="no card here runs the code of 'x86-64-v3'"):
        other_target.main("x86-64-v3")
