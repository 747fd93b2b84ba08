"""The threads of a bundle's C."""

import os
import subprocess
from pathlib import Path

import pytest

import gemmgen
from tests.support.c_bundle import cc, sources
from tests.support.places import Host

CORES = len(os.sched_getaffinity(0))
VERSION_1 = {
    "proc/self/cgroup": "3:memory:/\n2:cpu,cpuacct:/job\n",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/cpu.max": "100000 100000\n",
}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder, a = tmp_path_factory.mktemp("threads"), gemmgen.Placeholder((300, 300), "float32")
    gemmgen.build({"product": gemmgen.plan(gemmgen.gemm, a, a, max_workspace=0)}, folder / "c")
    cc("-shared", "-fPIC", *sources(folder / "c", Host()), "-o", folder / "c.so")
    source = Path(__file__).with_name("programs") / "threads.c"
    cc("-rdynamic", f"-I{folder}/c", source, "-ldl", "-o", folder / "program")
    return [folder / "program", folder / "c.so"]


def steps(command, root, files=(), **environment):
    for name, text in dict(files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    output = subprocess.check_output(command, env=environment | {"FAKE_ROOT": root}, text=True)
    return {name: int(x) for name, x in (each.split("=") for each in output.split())}


def test_threads_last_between_calls_and_not_past_a_fork_or_an_unload(command, tmp_path):
    found = steps(command, tmp_path, GEMMGEN_NUM_THREADS="3", OMP_NUM_THREADS="2")
    assert found == {"region": 1, "default": 3, "child": 2, "asked": 4, "same": 1, "unloaded": 1}


def test_the_default_is_openmps_setting_or_else_the_cores_in_the_quota(command, tmp_path):
    assert steps(command, tmp_path, OMP_NUM_THREADS="3,1")["default"] == 3
    if CORES <= 4:
        assert steps(command, tmp_path)["default"] == CORES
    assert steps(command, tmp_path / "1", VERSION_1)["default"] == 1
    assert steps(command, tmp_path / "2", VERSION_2)["default"] == 1
