import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmgen
from tests.support.programs import run_script


@pytest.mark.parametrize("threads", [1, 3])
def test_the_thread_count_is_obeyed(threads):
    script = """
        import pathlib, numpy as np, gemmgen
        a = np.ones((8, 300, 300), np.float32)
        assert (gemmgen.gemm(a, a) == 300).all()
        names = [x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")]
        print(sum("gemmgen-helper" in name for name in names))
    """
    assert int(run_script(script, GEMMGEN_NUM_THREADS=threads)) == threads - 1


@pytest.mark.parametrize("setting", ["0", "-2", "many"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", setting)
    with pytest.raises(gemmgen.Error, match=f"GEMMGEN_NUM_THREADS is '{setting}'"):
        gemmgen.gemm(*np.ones((2, 8, 8), np.float32))


def test_callers_share_the_workers(host, monkeypatch):
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", "3")
    a, b = host.integers(2, 24, 2, 300, 300).astype(np.float32)
    with ThreadPoolExecutor(12) as pool:
        host.check(np.array(list(pool.map(gemmgen.gemm, a, b))), a @ b)


def test_calls_that_meet_helpers_awake_asleep_and_waking(monkeypatch):
    """Each adds to its output, so a share that is lost or done twice shows."""
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", "5")

    def add_up(seed):
        (a, d), pauses = np.ones((2, 40, 16, 16)), np.random.default_rng(seed).random(400)
        for pause in pauses:
            gemmgen.gemm(a, a, d, out=d)
            time.sleep(max(0, pause - 0.5) / 2000)
        return set(d.flat)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(add_up, range(3))) == [{1 + 400 * 16}] * 3


def test_a_call_does_without_threads_that_the_system_refuses():
    script = """
        import numpy as np, gemmgen
        from gemmgen.runtime import cpu_helpers
        cpu_helpers._STACK_BYTES = 2**60
        a = np.ones((8, 300, 300), np.float32)
        print((gemmgen.gemm(a, a) == 300).all())
    """
    assert run_script(script, GEMMGEN_NUM_THREADS=4) == "True"


def test_a_forked_child_works():
    script = """
        import os, sys, numpy as np, gemmgen
        a = np.ones((8, 300, 300), np.float32)
        gemmgen.gemm(a, a)
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
        assert (gemmgen.gemm(a, a) == 300).all()
    """
    assert run_script(script, GEMMGEN_NUM_THREADS=2) == "0"


def test_a_child_forked_while_other_threads_are_at_work():
    """They import, compile, choose and run, and the interpreter switches often."""
    script = """
        import itertools, os, signal, sys, threading, numpy as np, gemmgen

        def check(m, k):
            a = np.ones((m, k), np.float32)
            assert (gemmgen.gemm_grouped([a], [a.T])[0] == k).all()

        def work(first):
            for m in itertools.takewhile(lambda m: not done, itertools.cycle(range(first, 40))):
                check(m, 3 + len(statuses))

        sys.setswitchinterval(1e-5)
        done, statuses = False, []
        threads = [threading.Thread(target=work, args=(x,)) for x in (2, 9, 17)]
        for thread in threads:
            thread.start()
        for number in range(40):
            if not (child := os.fork()):
                signal.alarm(100)
                check(5, 50)
                os._exit(0)
            statuses.append(os.waitpid(child, 0)[1])
            done = any(statuses)
            if done:
                break
        done = True
        print(set(statuses))
    """
    assert run_script(script, GEMMGEN_NUM_THREADS=2) == "{0}"


@pytest.mark.gpu
def test_a_forked_child_is_told_that_it_has_no_card():
    script = """
        import os, signal, torch, gemmgen
        a, d = torch.ones(2, 8, 8, device="cuda")
        gemmgen.gemm(a, a, out=d)
        if child := os.fork():
            print(os.waitpid(child, 0)[1], gemmgen.gemm(a, a).sum().item())
        else:
            signal.alarm(100)
            try:
                gemmgen.gemm(a, a, out=d)
            except gemmgen.Error:
                os._exit(0)
            os._exit(1)
    """
    assert run_script(script) == "0 512.0"
