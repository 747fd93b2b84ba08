"""Tuning, and the records that it leaves."""

import json
import os

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, cache, records
from gemmgen.calls import lookup
from gemmgen.measure.timing import Timer
from gemmgen.plans import tuning
from tests.support import calls
from tests.support.programs import command, output_of

SQUARE = Placeholder((150, 150), "float32")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "_folder", lambda: tmp_path / "tuning")
    yield tmp_path / "tuning"
    lookup.forget_choices()


@pytest.fixture
def backwards(monkeypatch):
    """The clock is replaced: the candidate that is timed last is the fastest."""
    seconds = {}

    class Rigged(Timer):
        def __init__(self, copies, prepared, calls):
            self.seconds = seconds.setdefault(prepared.kernel, 1 - len(seconds) / 100)

        def seconds_for_each(self):
            return self.seconds

    monkeypatch.setattr(tuning, "Timer", Rigged)


@pytest.mark.parametrize("make", [calls.tiny, calls.epilogue, calls.uneven, calls.ragged_rows])
def test_no_right_candidate_is_rejected(place, make):
    function, arrays, options, outputs = make(place)
    plan, heard = gemmgen.plan(function, *arrays, **options), []
    best = tuning.tuned(plan._planned, lambda problem, trials: heard.extend(trials))
    assert {(x.config, x.fault) for x in heard} == {(x, None) for x in plan.candidates()}
    assert best.config == min(heard, key=lambda x: x.seconds).config
    function(*arrays, **options)
    calls.check(outputs)


def test_later_calls_plans_and_builds_take_the_winner(backwards, tmp_path):
    plan = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)
    tuned = plan.tune()
    assert tuned.config == plan.candidates()[-1] != plan.config
    records._records.cache_clear()
    later = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)
    assert later.config == tuned.config
    assert "was the fastest when tuned" in later.explain()
    problem, machine = later._planned.problem, later._planned.machine
    assert lookup.choose(problem, machine, None, None) == tuned.config
    assert lookup.choose(problem, machine, None, 2**40) == plan.config
    gemmgen.build([later], tmp_path / "kernels")
    assert str(tuned.config) in (tmp_path / "kernels/manifest.json").read_text()


def test_a_wrong_candidate_cannot_win(backwards, monkeypatch):
    plan = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)
    *_, runner_up, fastest = plan.candidates()
    pinned = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE, config=fastest)
    wrong = pinned.with_ir(pinned.ir().replace("arith.mulf", "arith.addf"))
    monkeypatch.setitem(cache._kernels, pinned._planned.recipe, wrong._first.kernel)
    heard = []
    assert tuning.tuned(plan._planned, lambda _, trials: heard.extend(trials)).config == runner_up
    assert heard[-1].config == fastest
    assert "out[0, 0, 0] is" in heard[-1].fault


def test_an_edited_plan_is_tuned_but_not_recorded(backwards, folder):
    plan = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE, alpha=3)
    tuned = plan.with_ir(plan.ir().replace("arith.mulf", "arith.addf")).tune()
    ones = np.ones((150, 150), np.float32)
    assert tuned.config == plan.candidates()[-1]
    assert (tuned(ones, ones) == 153).all()
    assert not folder.exists()


@pytest.mark.parametrize(
    "change", [{"format": records.FORMAT + 1}, {"config": "gone"}, {"key": None}]
)
def test_a_record_that_cannot_be_used_costs_only_its_speed(backwards, folder, change):
    plan = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE)
    plan.tune()
    (path,) = folder.iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    records._records.cache_clear()
    assert gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE).config == plan.config


def test_each_card_has_its_own_records():
    planned = gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE, target="sm_80")._planned
    problem, (first, second, third) = planned.problem, ("NVIDIA A100", "NVIDIA A30", "NVIDIA A40")
    for card in (second, first):
        records.store(problem, planned.machine._replace(card=card), None, f"best on {card}", 1.0)
    records._records.cache_clear()
    winners = [
        records.winner(problem, planned.machine._replace(card=card), None)
        for card in (first, second, third, "")
    ]
    assert winners == [f"best on {first}", f"best on {second}", "", f"best on {first}"]


@pytest.mark.timeout(20)
def test_a_pipe_among_the_records_is_passed_over(folder):
    folder.mkdir()
    os.mkfifo(folder / "pipe.json")
    assert gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE).config


def test_a_target_that_is_not_here_cannot_be_tuned():
    with pytest.raises(gemmgen.Error, match=r"AMD|gfx1201"):
        gemmgen.plan(gemmgen.gemm, SQUARE, SQUARE, target="gfx1201").tune()


def test_the_commands_store_use_and_clear_a_record(tmp_path):
    def run(line):
        return output_of(command(line, GEMMGEN_CACHE_DIR=tmp_path / "cache"))

    problem = "-r s -m 70 -n 70 -k 70 --workspace 150000 --target cpu"
    winner = run(f"tune {problem}").splitlines()[1].split()
    assert winner[-1] == "stored"
    assert json.loads(run(f"bench {problem} --json"))["config"] == winner[-2]
    (tmp_path / "cache/mine.txt").touch()
    assert "kept 1 tuning records" in run("cache clear")
    assert run("cache").splitlines()[1:] == ["0 kernels, 0.0 MB", "1 tuning records"]
    run("cache clear --tuning")
    assert [x.name for x in (tmp_path / "cache").rglob("*.*")] == ["mine.txt"]
