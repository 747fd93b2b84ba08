"""The lane runner notices the faults that it exists to find."""

import re

import msgspec
import pytest

from tests.support.products import check_product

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
    shape = (40, 18, 20, 24) if family == "tiny" else (2, 64, 64, 224)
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


def test_an_unknown_intrinsic_is_refused(lanes):
    lanes.edit = lambda x: msgspec.structs.replace(
        x, binary=x.binary.replace(b"ctaid.x", b"ctaid.y")
    )
    with pytest.raises(NotImplementedError, match="ctaid_y"):
        check_product(lanes, "staged-64x64x32", "float16", (2, 64, 64, 224))
