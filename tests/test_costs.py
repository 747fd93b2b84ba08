"""The costs' files, and the command that fits them."""

import shutil
import tomllib
from itertools import product

import msgspec
import numpy as np
import pytest

import gemmgen
from benchmarks import fit, regression
from benchmarks.result import Sample, Timings
from gemmgen import Placeholder
from gemmgen.calls.machines import machine_like
from gemmgen.plans.planned import planned_call
from gemmgen.targets import costs
from gemmgen.targets.chip import chip_named
from gemmgen.targets.costs import CpuCosts, GpuCosts, costs_for
from gemmgen.targets.heuristics.choose import rank

HOPPER = machine_like(chip_named("sm_90a"))
H200 = costs_for(HOPPER.chip, "NVIDIA H200")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Stands in for targets/costs."""
    copy = shutil.copytree(costs.FOLDER, tmp_path / "costs")
    for path in copy.glob("*.toml"):
        if path.stem not in ("cpu", "H200", "others"):
            path.unlink()
    for module in (costs, fit):
        monkeypatch.setattr(module, "FOLDER", copy)
    costs_for.cache_clear()
    yield copy
    costs_for.cache_clear()


def write(folder, name, memory_speed):
    text = (folder / "H200.toml").read_text().partition("\nmemory_speed")
    rest = text[2].partition("\n")[2]
    (folder / f"{name}.toml").write_text(f"memory_speed = {memory_speed}\n{rest}")


def problem_of(dtype, count, m, n, k):
    arrays = Placeholder((count, m, k), dtype), Placeholder((count, k, n), dtype)
    return planned_call(gemmgen.gemm, arrays, "sm_90a", {}).problem


def perturbed(start, spread):
    draw = np.random.default_rng(0)
    values = {key: x * draw.lognormal(0, spread) for key, x in regression.flattened(start).items()}
    return regression.with_values(start, values)


def synthetic(machine, true_costs, count, dtypes):
    """Each problem's eight best candidates, timed with 1% of noise."""
    draw, samples = np.random.default_rng(1), []
    for number in range(count):
        shape = [int(2 ** draw.uniform(0, 6)), *(8 * int(2 ** draw.uniform(2, 8)) for _ in "mnk")]
        problem = problem_of(dtypes[number % len(dtypes)], *shape)
        ranked = rank(problem, machine, None, true_costs)[:8]
        seconds = {str(x.config): x.cycles * 1e-9 * draw.lognormal(0, 0.01) for x in ranked}
        samples.append(Sample(f"problem {number}", problem, seconds))
    return samples


def saved(path, machine, samples):
    timings = Timings(machine.chip.name, machine.capacity, machine.card, samples)
    path.write_bytes(msgspec.json.encode(timings))
    return path


@pytest.mark.parametrize("path", sorted(costs.FOLDER.glob("*.toml")), ids=lambda x: x.stem)
def test_each_file_has_every_cost(path):
    msgspec.convert(tomllib.loads(path.read_text()), CpuCosts if path.stem == "cpu" else GpuCosts)


@pytest.mark.parametrize(
    ("card", "memory_speed"),
    [
        ("NVIDIA H100 80GB HBM3", 0.7),
        ("NVIDIA H100 PCIe", 0.4),
        ("NVIDIA A100-SXM4-80GB", 0.9),
        ("NVIDIA A1000", H200.memory_speed),
        ("NVIDIA H200", H200.memory_speed),
        ("", H200.memory_speed),
    ],
)
def test_a_card_gets_the_file_that_names_it_best(folder, card, memory_speed):
    for name, speed in {"H100": 0.7, "H100-PCIe": 0.4, "A100": 0.9}.items():
        write(folder, name, speed)
    assert costs_for(HOPPER.chip, card).memory_speed == memory_speed


def test_a_fit_for_hopper_leaves_other_gpus_alone(folder):
    write(folder, "H200", 0.1)
    speeds = [costs_for(chip_named(x), "").memory_speed for x in ("sm_90a", "sm_80", "gfx942")]
    assert speeds[0] == 0.1 != speeds[1] == speeds[2]


def test_a_cards_file_decides_its_ranking(folder):
    write(folder, "Slow", 0.1)
    problem = problem_of("float32", 100_000, 8, 8, 8)
    usual, slow = (rank(problem, HOPPER._replace(card=x), None)[0] for x in ("", "A Slow GPU"))
    assert slow.cycles > 5 * usual.cycles


@pytest.mark.parametrize("speed", ["0", "'fast'", "1\nno_such_cost = 1"])
def test_a_faulty_file_is_refused(folder, speed):
    write(folder, "Faulty", speed)
    with pytest.raises(msgspec.ValidationError):
        costs_for(HOPPER.chip, "Faulty")


@pytest.mark.parametrize("target", ["x86-64-v4", "sm_90a", "gfx942"])
def test_costs_order_the_candidates_but_never_change_them(target):
    machine = machine_like(chip_named(target))
    other = perturbed(costs_for(machine.chip, ""), 1.5)
    shapes = [(9000, 8, 8, 8), (1, 64, 64, 10**6), (7, 999, 777, 555), (9, 1, 900, 700)]
    for dtype, shape in product(["bfloat16", "float32"], shapes):
        own, others = (rank(problem_of(dtype, *shape), machine, None, x) for x in (None, other))
        assert {x.config for x in own} == {x.config for x in others}
        assert own != others


def test_a_fit_finds_a_cards_costs_from_its_saved_timings(folder, tmp_path, capsys):
    machine, true_costs = HOPPER._replace(card="NVIDIA X1 80GB"), perturbed(H200, 0.5)
    samples = synthetic(machine, true_costs, 44, ["bfloat16", "bfloat16", "float32"])
    parts = samples[:15], samples[15:30]
    fit.main([saved(tmp_path / f"{i}.json", machine, x) for i, x in enumerate(parts)])
    assert "held out  after" in capsys.readouterr().out
    assert (folder / "X1-80GB.toml").exists()
    costs_for.cache_clear()
    fitted = costs_for(machine.chip, machine.card)
    before, after = (regression.score(samples[30:], machine, x) for x in (H200, fitted))
    assert after.error < before.error / 2
    assert after.mean_regret < before.mean_regret / 2
    # No timing bears on this one.
    assert fitted.tiny.strip_start == H200.tiny.strip_start


def test_timings_that_cannot_be_fitted_are_refused(tmp_path):
    stale = Sample("stale", problem_of("float32", 1, 64, 64, 64), {"gone": 1.0, "lost": 2.0})
    one = saved(tmp_path / "one.json", HOPPER, [stale])
    other = saved(tmp_path / "other.json", HOPPER._replace(card="Another"), [])
    (tmp_path / "text.json").write_text("[]")
    for files, words in [
        ([one], "no problem is left"),
        ([one, other], "different machines"),
        ([one, tmp_path / "none.json"], "there is no"),
        ([tmp_path / "text.json"], "does not hold timings"),
    ]:
        with pytest.raises(SystemExit, match=words):
            fit.main(files, tmp_path / "costs.toml")
    assert not (tmp_path / "costs.toml").exists()


def test_a_machine_is_timed_and_fitted(device, tmp_path, monkeypatch):
    from benchmarks import samples
    from benchmarks.suite import Row

    rows = [
        Row("test", "strided", "float32", "strided", 5, 72, 40, 136),
        Row("test", "grouped", "float32", "grouped", 50, sizes=(1, 64, 1)),
    ]
    monkeypatch.setattr(samples, "_spread", lambda *_: iter(rows))
    timings, output = tmp_path / "timings.json", tmp_path / "costs.toml"
    fit.main([timings], output, candidates=2, held_out=0, cpu=device == "cpu")
    found = msgspec.json.decode(timings.read_bytes(), type=Timings)
    assert [len(x.seconds) for x in found.samples] == [2, 2]
    msgspec.convert(tomllib.loads(output.read_text()), CpuCosts if device == "cpu" else GpuCosts)
