"""The HIP runtime, through hip-python, against a library that only takes notes."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import msgspec
import pytest

import gemmgen
from gemmgen import Placeholder
from gemmgen.runtime.cards import present_cards
from tests.support.programs import run_script, start
from tests.test_rocm import TARGETS

pytest.importorskip("hip")


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rocm")
    (folder / "lib").mkdir()
    source = Path(__file__).parent / "support/mock_hip.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", folder / "lib/libamdhip64.so"], check=True
    )
    return folder


def metadata(code_object):
    """From the ELF note that HIP reads."""
    name = code_object.index(b"AMDGPU\0\0")
    _, size, _ = struct.unpack_from("<3I", code_object, name - 12)
    return msgspec.msgpack.decode(code_object[name + 8 : name + 8 + size])


LAUNCH = """
    import ctypes, json, os, numpy as np, gemmgen
    from gemmgen.arrays.array import Device
    from gemmgen.arrays.driver_library import DeviceCopy
    from hip import hip
    from tests.support.mock_hip import become

    library = become(os.environ["TARGET"])
    ctypes.c_int.in_dll(library, "block_bytes").value = int(os.environ["BLOCK_BYTES"])
    hosts = [np.zeros(x, np.float32) for x in [(33, 90000), (90000, 40), (33, 40)]]
    a, b, d = (DeviceCopy(x, Device("hip", 1)).view(x) for x in hosts)
    gemmgen.gemm(a, b, out=d, alpha=1.5, stream=77, config=os.environ["CONFIG"])
    print(json.dumps([a.address, b.address, d.address, hip.hipGetDevice()[1]]))
"""


@pytest.mark.parametrize("target", TARGETS)
def test_launches_match_the_code_objects_metadata(rocm, target):
    """A long k takes two launches. They go to the second card, and the first stays current."""
    arrays = Placeholder((33, 90000), "float32"), Placeholder((90000, 40), "float32")
    plan = gemmgen.plan(gemmgen.gemm, *arrays, target=target)
    kernel = plan._first.kernel
    declared = {x[".name"]: x for x in metadata(kernel.binary)["amdhsa.kernels"]}
    size = declared["multiply"][".kernarg_segment_size"]
    printed = run_script(
        LAUNCH, ROCM_PATH=rocm, TARGET=target, BLOCK_BYTES=size, CONFIG=plan.config
    )
    *launches, (a, b, d, current) = map(json.loads, printed.splitlines())
    assert current == 0
    assert [x["function"] for x in launches] == list(declared) == ["multiply", "finish"]
    for launch, entry in zip(launches, kernel.interface.launches, strict=True):
        own = declared[launch["function"]]
        assert own[".args"] == [{".offset": 0, ".size": size, ".value_kind": "by_value"}]
        assert launch["block"] == [own[".max_flat_workgroup_size"], 1, 1]
        assert own[".group_segment_fixed_size"] + launch["shared"] <= 65536
        assert own[".wavefront_size"] == (64 if target.startswith("gfx9") else 32)
        assert (launch["device"], launch["stream"]) == (1, 77)
        words = dict(zip((x.name for x in kernel.interface.fields), launch["words"], strict=True))
        assert launch["grid"][0] == words.get(entry.grid, launch["grid"][0]) > 1
        assert [words[f"{name}.address"] for name in "abd"] == [a, b, d]
        assert struct.pack("q", words["alpha"]) == struct.pack("d", 1.5)


BENCH = """
    import os, sys
    from gemmgen.cli.main import main
    from tests.support.mock_hip import become

    become(os.environ["ARCHITECTURE"], int(os.environ["CARDS"]))
    sys.argv[1:] = ["bench", "--target", "gfx942", "--batch_mode", "1", "-i", "3", "-j", "1"]
    sys.stderr = sys.stdout
    try:
        main()
    except SystemExit:
        pass
"""


def test_bench_replays_a_graph(rocm):
    lines = run_script(BENCH, ROCM_PATH=rocm, ARCHITECTURE="gfx942", CARDS=1).splitlines()
    assert [json.loads(x)["stream"] for x in lines[:4]] == [0, 55, 55, 55]
    assert lines[4].startswith("Device: Mock (gfx942), staged-")


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        (0, "no AMD card can be used here: hipGetDeviceCount failed with hipErrorNoDevice"),
        (2, "the target is gfx942, but nothing here runs it"),
    ],
)
def test_asking_for_a_card_that_is_not_there(rocm, cards, message):
    printed = run_script(BENCH, ROCM_PATH=rocm, ARCHITECTURE="gfx1100", CARDS=cards)
    assert printed == f"gemmgen: {message}"


@pytest.mark.skipif(("hip", 0) in present_cards(), reason="this machine has an AMD card")
def test_with_no_amd_card_the_error_is_one_line():
    process = start("-m", "gemmgen", "bench", "--target", "gfx942")
    output, errors = process.communicate()
    assert (process.returncode, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith("gemmgen: no AMD card can be used here: ")


def test_a_rocm_build_of_pytorch_gives_hip_devices(monkeypatch):
    torch = pytest.importorskip("torch")
    from gemmgen.arrays import torch_library

    monkeypatch.setattr(torch.version, "hip", "7.0")
    described = torch_library._described.__wrapped__
    _, device = described("a", torch.float16, (2, 2), (2, 1), 0, torch.device("cuda", 1))
    assert device == ("hip", 1)
    assert torch_library._torch_device(device) == torch.device("cuda", 1)


def test_the_runtime_that_is_already_loaded_is_used(rocm, tmp_path):
    """As a ROCm wheel of PyTorch loads its own, beside the host's in ROCM_PATH."""
    shutil.copytree(rocm / "lib", tmp_path / "lib")
    script = """
        import os
        from gemmgen.runtime.cards import card
        from tests.support.mock_hip import become

        become("gfx942", folder=os.environ["WHEEL"])
        print(card(("hip", 0)).architecture)
        print(os.environ["ROCM_PATH"] in open("/proc/self/maps").read())
    """
    assert run_script(script, ROCM_PATH=rocm, WHEEL=tmp_path).split() == ["gfx942", "False"]


def test_a_streams_work_is_watched_through_an_event(rocm):
    script = """
        import ctypes
        from gemmgen.runtime.cards import card
        from tests.support.mock_hip import become

        busy = ctypes.c_int.in_dll(become("gfx942"), "busy")
        work = card(("hip", 0)).work_on(77)
        for busy.value in (1, 0):
            print(work.has_ended())
    """
    assert run_script(script, ROCM_PATH=rocm).split() == ["False", "True"]
