import sys

import numpy as np
import pytest

import gemmgen
from gemmgen.compiler import client
from tests.support.programs import output_of, run_script, start

ONE_CALL = """
import numpy as np, gemmgen
a = np.ones((4, 64, 64), np.float32)
assert (gemmgen.gemm(a, a) == 64).all()
print(gemmgen.cache_info().compiles)
"""


def test_a_second_process_compiles_nothing(tmp_path):
    assert [run_script(ONE_CALL, GEMMGEN_CACHE_DIR=tmp_path / "new") for _ in range(2)] == [
        "1",
        "0",
    ]


def test_processes_race_for_an_empty_cache(tmp_path):
    racers = [start("-c", ONE_CALL, GEMMGEN_CACHE_DIR=tmp_path) for _ in range(8)]
    assert {output_of(racer) for racer in racers} <= {"0", "1"}
    assert len(list(tmp_path.iterdir())) == 1


def test_a_damaged_entry_costs_a_compile(tmp_path):
    run_script(ONE_CALL, GEMMGEN_CACHE_DIR=tmp_path)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        entry.write_bytes(damaged)
        assert run_script(ONE_CALL, GEMMGEN_CACHE_DIR=tmp_path) == "1"
    assert run_script(ONE_CALL, GEMMGEN_CACHE_DIR=tmp_path) == "0"


def test_a_cache_that_cannot_be_written_costs_a_compile(tmp_path):
    (tmp_path / "file").touch()
    assert run_script(ONE_CALL, GEMMGEN_CACHE_DIR=tmp_path / "file" / "cache") == "1"


def test_threads_share_one_compile(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, gemmgen

        def work(thread):
            a = np.full((4, 64, 64), thread + 1, np.float32)
            return all((gemmgen.gemm(a, a / a) == 64 * (thread + 1)).all() for _ in range(50))

        assert all(ThreadPoolExecutor(8).map(work, range(8)))
        print(gemmgen.cache_info().compiles)
    """
    assert run_script(script, GEMMGEN_CACHE_DIR=tmp_path) == "1"


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("import os; os.abort()", "exited with status -6"),
        ("import time; time.sleep(60)", "took over"),
    ],
)
def test_a_compiler_fault_is_an_error(monkeypatch, program, message):
    plan = gemmgen.plan(gemmgen.gemm, *np.ones((2, 8, 8), np.float32))
    monkeypatch.setattr(client, "_COMMAND", (sys.executable, "-c", program))
    monkeypatch.setattr(client, "_TIME_LIMIT_SECONDS", 5 if "abort" in program else 0.5)
    with pytest.raises(gemmgen.Error, match=message):
        plan.with_ir("// never compiled before")
