"""Whatever happens to the cache's folder costs at most a compile."""

import os
import pickle
import shutil
import signal
import stat
import time

import numpy as np
import pytest

import gemmgen
from gemmgen import cache, store
from gemmgen.compiler import client
from gemmgen.plans.planned import planned_call
from tests.support.programs import output_of, run_script, start

ONE_CALL = """
import numpy as np, gemmgen
a = np.ones((4, 64, 64), np.float32)
assert (gemmgen.gemm(a, a) == 64).all()
print(gemmgen.cache_info().compiles)
"""
# From the end of the compile, the kernel lets no file grow past 1000 bytes.
WITH_NO_ROOM = """
import resource, signal
from gemmgen.compiler import client

def compile_and_fill(recipe, compile_kernel=client.compile_kernel):
    kernel = compile_kernel(recipe)
    signal.signal(signal.SIGXFSZ, signal.{})
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return kernel

client.compile_kernel = compile_and_fill
"""
# Permissions bind root only once it has no capabilities.
AS_A_PLAIN_USER = """
import ctypes
assert not ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)())
"""
KEYS = [f"{number:064x}" for number in range(9)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch, request):
    """Makes the call as a new process would. A kernel that is compiled once stands for the rest."""
    a, asked = np.ones((4, 64, 64), np.float32), []
    recipe = planned_call(gemmgen.gemm, (a, a), None, {}).recipe
    kernel = cache.kernel_for(recipe)
    monkeypatch.setattr(client, "compile_kernel", lambda x: asked.append(x) or kernel)
    request.getfixturevalue("folder")

    def count():
        asked.clear()
        monkeypatch.setattr(cache, "_kernels", {})
        assert cache.kernel_for(recipe).binary == kernel.binary
        return len(asked)

    return count


def test_processes_race_for_an_empty_cache_and_the_next_compiles_nothing(folder):
    racers = [start("-c", ONE_CALL) for _ in range(8)]
    assert {"1"} <= {output_of(racer) for racer in racers} <= {"0", "1"}
    assert len(list(folder.iterdir())) == 1
    assert run_script(ONE_CALL) == "0"


def test_threads_share_one_compile(folder):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, gemmgen

        def work(thread):
            a = np.full((4, 64, 64), thread + 1, np.float32)
            return all((gemmgen.gemm(a, a / a) == 64 * (thread + 1)).all() for _ in range(50))

        assert all(ThreadPoolExecutor(8).map(work, range(8)))
        print(gemmgen.cache_info().compiles)
    """
    assert run_script(script) == "1"


DAMAGE = {
    "truncated": lambda entry, whole: entry.write_bytes(whole[: len(whole) // 2]),
    "empty": lambda entry, whole: entry.write_bytes(b""),
    "one bit": lambda entry, x: entry.write_bytes(x[:999] + bytes([x[999] ^ 1]) + x[1000:]),
    "a pipe": lambda entry, whole: (entry.unlink(), os.mkfifo(entry, 0o600)),
    "no folder": lambda entry, whole: shutil.rmtree(entry.parent),
    "writable by others": lambda entry, whole: entry.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_costs_one_compile(compiles, folder, damage):
    assert [compiles(), compiles()] == [1, 0]
    (entry,) = folder.iterdir()
    DAMAGE[damage](entry, entry.read_bytes())
    assert [compiles(), compiles()] == [1, 0]


def test_the_cache_is_private(compiles, folder, monkeypatch):
    before = os.umask(0)
    compiles()
    os.umask(before)
    assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, *folder.iterdir())] == [0o700, 0o600]
    another_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: another_user)
    assert compiles() == 1


def test_an_entry_is_never_unpickled_or_evaluated(compiles, folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "made",)

    compiles()
    (entry,) = folder.iterdir()
    for body in (pickle.dumps(MakesAFolder()), f"open('{tmp_path}/made', 'w')".encode()):
        store.write_kernel(entry.stem, body)
        assert compiles() == 1
    assert not (tmp_path / "made").exists()


def test_a_file_in_the_folders_place(compiles, folder):
    folder.touch()
    assert [compiles(), compiles()] == [1, 1]


def test_a_read_only_cache_is_read_and_not_written(folder):
    folder.mkdir(0o500)
    assert run_script(AS_A_PLAIN_USER + ONE_CALL) == "1"
    assert not list(folder.iterdir())
    folder.chmod(0o700)
    run_script(ONE_CALL)
    for path in (*folder.iterdir(), folder):
        path.chmod(0o500)
    assert run_script(AS_A_PLAIN_USER + ONE_CALL) == "0"


def test_a_full_disk_leaves_nothing(folder):
    assert run_script(WITH_NO_ROOM.format("SIG_IGN") + ONE_CALL, PYTHONDONTWRITEBYTECODE=1) == "1"
    assert not list(folder.iterdir())


def test_a_process_killed_while_it_writes_leaves_no_entry(compiles, folder):
    killed = start("-c", WITH_NO_ROOM.format("SIG_DFL") + ONE_CALL)
    killed.communicate()
    (draft,) = folder.iterdir()
    assert (killed.returncode, draft.stat().st_size) == (-signal.SIGXFSZ, 1000)
    assert [compiles(), compiles(), draft.exists()] == [1, 0, True]
    os.utime(draft, (0, time.time() - 2 * 3600))
    store.write_kernel(KEYS[0], b"")
    assert not draft.exists()


def test_the_kernels_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 3500)
    folder.mkdir()
    (folder / "my.kernel").write_bytes(bytes(5000))
    for age, key in enumerate(KEYS[:3]):
        store.write_kernel(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (age, age))
    assert store.read_kernel(KEYS[0]) == bytes(1000)
    store.write_kernel(KEYS[3], bytes(1000))
    assert {x.stem for x in folder.iterdir()} == {"my", KEYS[0], *KEYS[2:4]}


@pytest.mark.parametrize(
    ("edited", "changes_keys"),
    [
        ("costs/H200.toml", False),
        ("costs/a-new-card.toml", False),
        ("costs/__init__.py", False),
        ("heuristics/hopper.py", False),
        ("chips/sm_90a.toml", True),
        ("families.py", True),
        ("gpu/staged/geometry.py", True),
    ],
)
def test_keys_cover_the_compiler_but_not_choosing(tmp_path, monkeypatch, edited, changes_keys):
    package = shutil.copytree(
        os.path.dirname(cache.__file__), tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc")
    )
    before = cache._compiler_digest()
    monkeypatch.setattr(cache, "__file__", package / "cache.py")
    with open(package / "targets" / edited, "a") as file:
        file.write("# An edit.\n")
    assert (cache._compiler_digest.__wrapped__() != before) == changes_keys
