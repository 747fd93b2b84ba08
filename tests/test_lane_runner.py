"""The lane runner notices the faults that it exists to find."""

import re

import msgspec
import numpy as np
import pytest

import gemmgen
from gemmgen.model.kernel import TensorMap
from tests.support import calls
from tests.support.folding import in_order, picking
from tests.support.lanes.library import LaneError
from tests.support.lanes.tensor_maps import encoded
from tests.support.products import check_product, configs

BARRIER = r"(?m)^.*call void @llvm\.nvvm\.barrier\.cta.*$"
WARP_SYNC = r"(?m)^.*call void @llvm\.nvvm\.bar\.warp\.sync.*$"
WAIT = r"(?m)^.*call void @llvm\.nvvm\.cp\.async\.wait.*$"


def without(pattern, number):
    def edit(kernel):
        text = kernel.binary.decode()
        line = list(re.finditer(pattern, text))[number]
        return msgspec.structs.replace(
            kernel, binary=(text[: line.start()] + text[line.end() :]).encode()
        )

    return edit


@pytest.mark.parametrize(
    ("family", "pattern", "number"),
    [
        # The first barrier and wait are those of idle warps.
        ("staged-64x64x32", BARRIER, 1),
        ("staged-64x64x32", BARRIER, 2),
        ("staged-64x64x32", WARP_SYNC, 0),
        ("staged-64x64x32", WAIT, 1),
        ("tiny", BARRIER, 0),
        ("tiny", BARRIER, 1),
        ("tiny", BARRIER, 2),
        ("tiny", WAIT, 0),
    ],
    ids=lambda x: {BARRIER: "barrier", WARP_SYNC: "warp_sync", WAIT: "wait"}.get(x),
)
def test_each_missing_barrier_or_wait_shows(lanes, family, pattern, number):
    lanes.target, shape = "sm_80", (40, 18, 20, 24) if family == "tiny" else (2, 64, 64, 224)
    check_product(lanes, family, "float16", shape)
    lanes.edit = without(pattern, number)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check_product(lanes, family, "float16", shape)


@pytest.mark.parametrize(("barrier", "number"), [("s", 0), ("s", 1), ("wave", 0)])
def test_each_missing_barrier_shows_on_amd(lanes, barrier, number):
    lanes.target = "gfx942"
    check_product(lanes, "staged-64x64x64", "float16", (2, 64, 64, 160))
    lanes.edit = without(rf"(?m)^.*call void @llvm\.amdgcn\.{barrier}\.barrier.*$", number)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check_product(lanes, "staged-64x64x64", "float16", (2, 64, 64, 160))


def test_a_load_to_shared_memory_that_is_not_waited_for_shows(lanes):
    lanes.target = "gfx950"
    check_product(lanes, "staged-64x64x64", "float16", (2, 64, 64, 160))
    lanes.edit = without(r"(?m)^.*call void @llvm\.amdgcn\.s\.waitcnt.*$", 0)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check_product(lanes, "staged-64x64x64", "float16", (2, 64, 64, 160))


def test_an_unknown_intrinsic_is_refused(lanes):
    lanes.target = "sm_80"
    lanes.edit = lambda x: msgspec.structs.replace(
        x, binary=x.binary.replace(b"ctaid.x", b"ctaid.y")
    )
    with pytest.raises(NotImplementedError, match="ctaid_y"):
        check_product(lanes, "staged-64x64x32", "float16", (2, 64, 64, 224))


def replacing(pattern, replacement):
    def edit(kernel):
        text, count = re.subn(pattern, replacement, kernel.binary.decode())
        assert count, pattern
        return msgspec.structs.replace(kernel, binary=text.encode())

    return edit


def with_flags(wrong):
    return replacing(r'(asm sideeffect "", "=s,0"\(i32) (131072|822099968)\)', rf"\1 {wrong})")


@pytest.mark.parametrize(
    ("target", "edit", "message"),
    [
        ("gfx942", with_flags(0), "plain bytes"),
        ("gfx1201", with_flags(0x11004000), "plain bytes"),
        ("gfx1201", with_flags(0x31804000), "plain bytes"),
        (
            "gfx942",
            replacing(r"(buffer\.load\.v4i32\(.*, i32) %\S+(, i32 0\))", r"\1 2\2"),
            "misal",
        ),
    ],
    ids=["no format", "bounds by index", "a lane's number added", "an odd offset"],
)
def test_a_buffer_load_that_amd_would_read_otherwise_shows(lanes, target, edit, message):
    lanes.target, lanes.edit = target, edit
    with pytest.raises(LaneError, match=message):
        check_product(lanes, "staged-64x64x(64|32)", "float16", (2, 64, 64, 160))


def without_each(intrinsic):
    return replacing(rf"(?m)^.*call void @llvm\.nvvm\.{intrinsic}.*$", "")


def with_arrivals(right, wrong):
    return replacing(rf"(call void @llvm\.nvvm\.mbarrier\.init.*, i32) {right},", rf"\1 {wrong},")


def with_no_swizzle_in_map(number):
    def edit(kernel):
        maps = list(kernel.interface.tensor_maps)
        maps[number] = msgspec.structs.replace(maps[number], swizzle_bytes=0)
        interface = msgspec.structs.replace(kernel.interface, tensor_maps=tuple(maps))
        return msgspec.structs.replace(kernel, interface=interface)

    return edit


def several_laps(place):
    """Of the ring of stages, and of the buffers that results leave through."""
    arrays, d, expected = calls.strided(place, "float16", (5,), 128, 256, 600)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


ALONE = several_laps, "128x256.*cooperative-tma$"
CLUSTER = several_laps, "256x256.*cooperative-tma-2blocks$"
ELASTIC = several_laps, "-64x128.*elastic"
TABLES = calls.grouped, "128x128.*claimed"
WRONG = AssertionError, "Arrays are not equal"
OVERWRITTEN = LaneError, "a copy overwrites shared memory at .* that a wgmma .* is still reading"
WGMMA_WAIT = r"wgmma\.wait_group\.sync\.aligned"
# The high word of A's matrix descriptor: its swizzle, and 1024 bytes from 8 rows to the next.
SWIZZLE_128, SWIZZLE_64 = (f"a, {{low, {mode << 30 | 1024 // 16}" for mode in (1, 2))

HOPPER_FAULTS = {
    "a wrong swizzle in wgmma": (ALONE, replacing(SWIZZLE_128, SWIZZLE_64), WRONG),
    "a wrong swizzle in a load": (ALONE, with_no_swizzle_in_map(0), WRONG),
    "a wrong swizzle in a store": (ALONE, with_no_swizzle_in_map(2), WRONG),
    # The stage before is then released while its wgmmas are in flight.
    "a stage released early": (
        ALONE,
        replacing(rf"({WGMMA_WAIT})\(i64 1\)", r"\1(i64 2)"),
        OVERWRITTEN,
    ),
    "too few arrivals": (ALONE, with_arrivals(8, 7), OVERWRITTEN),
    "too many arrivals": (
        ALONE,
        with_arrivals(8, 9),
        (LaneError, r"(?s)deadlock.*warp 1 waits for .* mbarrier .* lacks 1 of 9 arrivals"),
    ),
    "arrivals from only one block": (
        CLUSTER,
        with_arrivals(16, 8),
        (LaneError, "gets more than its 1 arrivals in one phase"),
    ),
    "too few bytes expected": (
        ALONE,
        replacing(r"(call i64 @llvm\.nvvm\.mbarrier\.arrive\.expect.*, i32) .*\)", r"\1 8192)"),
        (LaneError, "a wgmma reads shared memory at .* that a copy is still writing"),
    ),
    "sums read before the last wait": (
        ALONE,
        replacing(rf"({WGMMA_WAIT})\(i64 0\)", r"\1(i64 1)"),
        (LaneError, "wgmma"),
    ),
    "no wgmma fence": (ALONE, without_each(r"wgmma\.fence"), (LaneError, "no wgmma.fence")),
    "no wait for a store": (
        ALONE,
        without_each(r"cp\.async\.bulk\.wait"),
        (LaneError, "writes shared memory at .* that asynchronous work still uses"),
    ),
    "no proxy fence": (
        ALONE,
        without_each(r"fence\.proxy\.async"),
        (LaneError, "no fence.proxy.async"),
    ),
    "no barrier in a warpgroup": (
        ELASTIC,
        without_each(r"barrier\.cta\.sync\.aligned\.count"),
        (LaneError, "writes shared memory at .* that asynchronous work still uses"),
    ),
    "no barrier in a cluster": (
        CLUSTER,
        without_each(r"barrier\.cluster"),
        (LaneError, "mbarrier at .* was never initialized"),
    ),
    "too many registers": (
        ALONE,
        replacing(r"(setmaxnreg\.inc.*)\(i32 224\)", r"\1(i32 232)"),
        (LaneError, "(?s)deadlock.*more registers"),
    ),
    "a tensor map not acquired": (
        TABLES,
        without_each(r"fence\.proxy\.tensormap_generic\.acquire"),
        (LaneError, "never acquired"),
    ),
    "a tensor map not released": (
        TABLES,
        without_each(r"fence\.proxy\.tensormap_generic\.release"),
        (LaneError, "never released"),
    ),
    "no wait for the launch before": (
        TABLES,
        without_each(r"griddepcontrol\.wait"),
        (LaneError, "a tensor map is invalid"),
    ),
}


@pytest.mark.parametrize("fault", HOPPER_FAULTS)
def test_each_fault_in_a_hopper_kernel_shows(lanes, fault):
    (make, pattern), edit, (error, message) = HOPPER_FAULTS[fault]
    lanes.target = "sm_90a"
    function, arrays, options, outputs = make(lanes)
    config = configs(pattern, function, *arrays, **options)[0]

    def run_and_check():
        function(*arrays, **options, config=config)
        calls.check(outputs)

    run_and_check()
    lanes.edit = edit
    with pytest.raises(error, match=message):
        run_and_check()


def test_picked_rows_need_a_fence_before_wgmma(lanes):
    lanes.target, a = "sm_90a", lanes.integers(9, 7, 64)
    arrays = lanes.input(a, **in_order(a.shape, (1, 0, 2))), lanes.input(np.eye(64))
    lanes.edit = without_each(r"fence\.proxy\.async")
    with picking(), pytest.raises(LaneError, match=r"a wgmma reads .* no fence\.proxy"):
        gemmgen.gemm(*arrays, config=configs("hopper-64x64.*tma$", gemmgen.gemm, *arrays)[0])


@pytest.mark.parametrize(
    ("layout", "values", "rule"),
    [
        ({}, {"start": 4104}, "address must be aligned"),
        ({}, {"pitch": 264}, "strides must be multiples of 16"),
        ({}, {"pitch": 2**40}, "below 2\\^40"),
        ({}, {"pitch": -256}, "below 2\\^40"),
        ({}, {"rows": 2**32 + 1}, "extents must be"),
        ({"box": (64, 257)}, {}, "sides must be 1 to 256"),
        ({"box": (60, 8)}, {}, "rows must be multiples of 16"),
        ({"swizzle_bytes": 64}, {}, "must fit in its swizzle"),
        ({"swizzle_bytes": 16}, {}, "swizzle must be"),
        ({"element_bytes": 3}, {}, "element type"),
        ({"extents": (64,) * 6, "strides": ("pitch",) * 5, "box": (8,) * 6}, {}, "1 to 5 axes"),
    ],
)
def test_a_tensor_map_is_refused_as_the_driver_would(layout, values, rule):
    sound = TensorMap(2, "start", (100, "rows"), ("pitch",), (64, 8), 128)
    sound_values = {"start": 4096, "rows": 9, "pitch": 256}
    assert any(encoded(sound, sound_values))
    with pytest.raises(LaneError, match=rule):
        encoded(msgspec.structs.replace(sound, **layout), sound_values | values)
