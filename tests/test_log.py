import numpy as np
import pytest

import gemmgen
import gemmgen.log
from gemmgen import Pointers
from gemmgen.calls.lookup import forget_choices
from gemmgen.calls.options import SUBSCRIPTS
from gemmgen.cli.sources import Problems
from gemmgen.model.selection import Sizes
from gemmgen.plans.planned import MODES, bind_in_order
from tests.support import calls
from tests.support.programs import command, output_of, run_script


@pytest.fixture
def log(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMGEN_LOG", str(tmp_path / "calls.log"))
    forget_choices()
    return tmp_path / "calls.log"


def backwards(place):
    a = np.ones((4, 6, 10), np.float32)
    options = {"batch_axis": -1, "compute": "tf32", "config": "cpu-48x64x128", "scale_d": 0.5}
    return gemmgen.gemm, (a[::-1, :, ::2], np.ones((6, 3, 1), np.float32)), options, []


def in_records(place):
    a = np.ones((5, 5), [("x", "f4"), ("y", "i2")])["x"]
    return gemmgen.gemm, (a, a, a[0]), {"beta": np.float32(2), "activation": "gelu"}, []


def on_the_device(place):
    column = gemmgen.Placeholder((9,), "int64")
    a = Pointers(column, "float16", (column, 64), alignment=8, max_shape=(300, 64))
    d = Pointers(column, "float16", (column, 16), (column, 1))
    options = {"out": d, "activation": "swiglu", "gate": "interleaved"}
    return gemmgen.gemm_grouped, (a, Pointers(column, "float16", (64, 32))), options, []


def contracted(place):
    a, b, d = place.integers(5, 3, 8, 20), place.integers(3, 4, 9, 20), place.output((5, 4, 8, 9))
    arrays, expected = (place.input(a), place.input(b)), np.einsum("aebf,ecdf->acbd", a, b)
    return gemmgen.gemm, arrays, {"out": d.array, SUBSCRIPTS: "aebf,ecdf->acbd"}, [(d, expected)]


@pytest.mark.parametrize("make", [*calls.CALLS, contracted, backwards, in_records, on_the_device])
def test_a_line_stands_for_its_call(host, log, make):
    function, arrays, options, _ = make(host)
    call = bind_in_order(MODES[function], arrays, options, dry=True)
    gemmgen.log.note(call)
    ((_, line),) = Problems({"lines": str(log)}, []).entries
    replayed, problem = line.sketch.problem({}), call.problem
    assert (replayed.spec, Sizes.of(replayed)) == (problem.spec, Sizes.of(problem))
    assert (replayed.alignments, replayed.fields) == (problem.alignments, problem.fields)
    for name in ("config", "max_workspace"):
        assert getattr(line.sketch.settings, name) == getattr(call.settings, name)


def test_bench_verifies_every_logged_call(place, log):
    makers = [*calls.CALLS, contracted] + [backwards, in_records, on_the_device] * (
        place.architecture == "cpu"
    )
    for make in makers:
        function, arrays, options, _ = make(place)
        gemmgen.log.note(bind_in_order(MODES[function], arrays, options, dry=True))
    where = "--target cpu" * (place.architecture == "cpu")
    output = output_of(command(f"bench -v -i 1 --json {where} --from", log))
    assert output.count('"fault":null') == len(makers)


def test_each_distinct_call_gets_one_line(log):
    a = np.ones((8, 16), np.float32)
    for alpha in (1.0, 2.0):
        gemmgen.gemm(a, a.T, alpha=alpha)
    gemmgen.plan(gemmgen.gemm, a[:4], a.T)(a[:4], a.T)
    first, second = log.read_text().splitlines()
    assert first.startswith("gemmgen bench --mode strided -m 8 -n 8 -k 16 --array a:float32:m,k ")
    assert " -m 4 " in second


def test_from_production_to_a_bundle(log, tmp_path):
    script = """
        import numpy as np, gemmgen
        {}
        for tokens in (100, {}):
            x, experts = np.ones((tokens, 32), np.float32), np.ones((2, 32, 16), np.float32)
            d = gemmgen.gemm_ragged(x, experts, np.array([9, tokens]), epilogue=lambda x: x * x)
            assert (d == 1024).all()
        print(gemmgen.cache_info().compiles)
    """
    run_script(script.format("", 100))
    log.write_text(log.read_text().replace("-m 100", "-m 2:5000") * 2)
    assert (
        len(output_of(command("build --target cpu --from", log, "-o", tmp_path / "k")).splitlines())
        == 1
    )
    loading = f"gemmgen.load({str(tmp_path / 'k')!r})"
    assert run_script(script.format(loading, 4321), GEMMGEN_CACHE_DIR=tmp_path / "empty") == "0"


def test_a_log_that_cannot_be_written_is_named(log, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMGEN_LOG", str(tmp_path / "absent/calls.log"))
    a, d = np.ones((8, 8), np.float32), np.zeros((8, 8), np.float32)
    with pytest.raises(gemmgen.Error, match=r"GEMMGEN_LOG is .*absent.*No such file"):
        gemmgen.gemm(a, a, out=d)
    assert not d.any()
