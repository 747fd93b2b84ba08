"""A program ends with status 0, whatever its daemon threads are doing in gemmgen."""

import textwrap
import time

import pytest

from tests.support.programs import start

# The interpreter lingers after its exit handlers, so that a daemon thread's call returns then.
PRELUDE = """
import atexit, sys, threading, time, types, numpy as np

class Lingers:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

sys.modules["lingers"] = types.ModuleType("lingers")
sys.modules["lingers"].instance = Lingers()
"""


def outcome_of(script, **environment):
    process = start("-c", PRELUDE + textwrap.dedent(script), **environment)
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    return process.returncode, output.strip(), errors


@pytest.mark.parametrize("threads", [1, 3])
def test_daemon_threads_in_cpu_calls(threads):
    script = """
        import gemmgen
        a, calling = np.ones((600, 600), np.float32), threading.Barrier(3)

        def work():
            gemmgen.gemm(a, a)
            calling.wait()
            while True:
                gemmgen.gemm(a, a)

        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        calling.wait()
        time.sleep(0.05)
    """
    assert outcome_of(script, GEMMGEN_NUM_THREADS=threads) == (0, "", "")


@pytest.mark.parametrize("threads", [1, 3])
def test_the_exit_does_not_wait_for_a_call_of_hours(threads):
    script = """
        import gemmgen
        a = np.broadcast_to(np.float32(1), (2048, 2**30))
        plan = gemmgen.plan(gemmgen.gemm, a, a.T)
        threading.Thread(target=plan, args=(a, a.T), daemon=True).start()
        time.sleep(0.5)
    """
    assert outcome_of(script, GEMMGEN_NUM_THREADS=threads) == (0, "", "")


def test_an_exit_handler_may_wait_for_a_daemon_thread_and_make_calls():
    script = """
        @atexit.register
        def finish():
            stop.set()
            thread.join()
            print(set(verdicts), is_right())

        import gemmgen
        a, verdicts, stop = np.ones((900, 900), np.float32), [], threading.Event()

        def is_right():
            return bool((gemmgen.gemm(a, a, out=np.zeros_like(a)) == 900).all())

        def work():
            while not stop.is_set():
                verdicts.append(is_right())
            verdicts.append(is_right())

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        while not verdicts:
            time.sleep(0.01)
    """
    assert outcome_of(script, GEMMGEN_NUM_THREADS=3) == (0, "{True} True", "")


@pytest.mark.parametrize("is_waited_for", [False, True])
def test_a_daemon_thread_in_a_compile(tmp_path, is_waited_for):
    script = f"""
        if {is_waited_for}:
            atexit.register(lambda: (thread.join(), print(d.sum())))

        import gemmgen
        from gemmgen.compiler import client
        a, d = np.ones((2, 8, 8), np.float32)
        thread = threading.Thread(target=lambda: gemmgen.gemm(a, a, out=d), daemon=True)
        thread.start()
        while not client._running:
            time.sleep(0.01)
    """
    (temporary := tmp_path / "temporary").mkdir()
    outcome = outcome_of(script, GEMMGEN_CACHE_DIR=tmp_path / "cache", TMPDIR=temporary)
    assert outcome == (0, "512.0" * is_waited_for, "")
    while any(temporary.iterdir()):
        time.sleep(0.05)


def test_the_exit_does_not_wait_for_a_daemon_threads_many_compiles(tmp_path):
    """Each compiler lasts as long as the program."""
    script = """
        import os, gemmgen
        from gemmgen.compiler import client
        waits = f"import os, time\\nwhile os.getppid() == {os.getpid()}: time.sleep(0.1)"
        client._COMMAND = sys.executable, "-c", waits
        a = gemmgen.Placeholder((range(1, 99), 8), "float32"), np.ones((8, 8), np.float32)
        threading.Thread(target=gemmgen.plan, args=(gemmgen.gemm, *a), daemon=True).start()
        while not client._running:
            time.sleep(0.01)
    """
    assert outcome_of(script, GEMMGEN_CACHE_DIR=tmp_path, TMPDIR=tmp_path) == (0, "", "")
