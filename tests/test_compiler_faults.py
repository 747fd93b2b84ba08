"""A compiler that crashes, hangs or is interrupted leaves no process or file, and no harm."""

import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import gemmgen
from gemmgen.compiler import client
from tests.support.compiler import run_as_users_do
from tests.support.programs import output_of, start

# Like the real one, it has a child and a temporary file of its own.
HANGS = """
import os, pathlib, subprocess, tempfile
child = subprocess.Popen(["sleep", "600"])
tempfile.mkstemp()
pathlib.Path(os.environ["STARTED"], str(child.pid)).touch()
child.wait()
"""
WITH_A_HANGING_COMPILER = f"""
import signal, sys, numpy as np, gemmgen
from gemmgen.compiler import client
signal.signal(signal.SIGINT, signal.default_int_handler)
real, client._COMMAND = client._COMMAND, (sys.executable, "-c", {HANGS!r})
a = np.ones((8, 8), np.float32)
"""


@pytest.fixture
def started(tmp_path, monkeypatch):
    """A folder that names each hanging compiler's child. All must be gone in the end."""
    for name in ("STARTED", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield tmp_path / "STARTED"
    assert not list((tmp_path / "TMPDIR").iterdir())
    wait_until(lambda: not any(is_running(x.name) for x in (tmp_path / "STARTED").iterdir()))


def is_running(process):
    with suppress(OSError):
        return Path("/proc", process, "cmdline").read_bytes().startswith(b"sleep")
    return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def interrupted(started, script, *arguments):
    process = start("-c", script, *arguments, GEMMGEN_CACHE_DIR=started.parent / "cache")
    wait_until(lambda: any(started.iterdir()))
    process.send_signal(signal.SIGINT)
    return process


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("import os; os.abort()", "exited with status -6"),
        ("import sys; sys.exit('out of luck')", "status 1: out of luck"),
        ("print('no reply')", "could not be run"),
        (HANGS, "took over 2 s"),
    ],
    ids=["abort", "exit", "noise", "hang"],
)
def test_a_fault_is_an_error(monkeypatch, started, program, message):
    a = np.ones((8, 8), np.float32)
    plan = gemmgen.plan(gemmgen.gemm, a, a)
    monkeypatch.setattr(client, "_run", run_as_users_do)
    monkeypatch.setattr(client, "_COMMAND", (sys.executable, "-c", program))
    monkeypatch.setattr(client, "_TIME_LIMIT_SECONDS", 2 if program == HANGS else 120)
    with pytest.raises(gemmgen.Error, match=message):
        plan.with_ir("// never compiled before")
    assert (plan(a, a) == 8).all()


@pytest.mark.parametrize("call", ["gemmgen.gemm(a, a)", "gemmgen.plan(gemmgen.gemm, a, a)"])
def test_after_ctrl_c_the_same_call_works(started, call):
    script = f"""{WITH_A_HANGING_COMPILER}
try:
    {call}
except KeyboardInterrupt:
    client._COMMAND = real
    print(gemmgen.gemm(a, a).sum())
"""
    assert output_of(interrupted(started, script)) == "512.0"


def test_ctrl_c_ends_a_build_with_no_traceback_and_no_bundle(started, tmp_path):
    script = WITH_A_HANGING_COMPILER + "import gemmgen.__main__"
    line = "build -r f32_r -m 512 -n 1:4096 -k 256 --target sm_80 gfx942 -o"
    process = interrupted(started, script, *line.split(), tmp_path / "bundle")
    _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    assert not (tmp_path / "bundle").exists()
