"""The targets that differ from another only in rates or memory, and the cards that run each."""

import pytest

import gemmgen
from gemmgen import Placeholder
from gemmgen.arrays.array import Device
from gemmgen.calls.machines import targets_of
from gemmgen.plans.planned import planned_call
from gemmgen.plans.selecting import wanted_for
from tests.support.assembler import amd_assembly
from tests.support.products import check_product, configs

AMD = ["gfx1101", "gfx1102", "gfx1151", "gfx1200"]


@pytest.mark.parametrize("target", ["sm_86", "sm_100", "sm_120", *AMD])
def test_the_largest_tile_fits_and_is_right(lanes, target):
    lanes.target = target
    dtype = "float8_e4m3fn" if target in ("sm_100", "sm_120", "gfx1200") else "bfloat16"
    check_product(lanes, r"staged-128x\d\d\d?x", dtype, (1, 70, 83, 150), out_dtype="float32")


@pytest.mark.parametrize("target", AMD)
def test_each_amd_target_assembles_for_its_own_chip(target):
    a = Placeholder((8, 2048, 2048), "bfloat16")
    text = amd_assembly(target, gemmgen.gemm, a, a)
    assert "v_wmma_f32_16x16x16_bf16" in text
    assert target in text.partition(".amdgcn_target")[2].partition("\n")[0]


def test_a_card_takes_the_newest_code_that_it_runs(lanes):
    lanes.target = "sm_120"
    assert targets_of(Device("cuda")) == ["sm_120", "sm_100", "sm_89", "sm_86", "sm_80"]


def test_an_sm_80_bundle_serves_cards_with_and_without_the_a100s_memory(
    lanes, tmp_path, no_bundles, uninstall
):
    a, b = lanes.integers(70, 96), lanes.integers(96, 88)
    arrays, taken = (lanes.input(a, "bfloat16"), lanes.input(b, "bfloat16")), []
    config = configs("roomy", gemmgen.gemm, *arrays, target="sm_80")[0]
    gemmgen.build([gemmgen.plan(gemmgen.gemm, *arrays, target="sm_80", config=config)], tmp_path)
    uninstall()
    (plan,) = gemmgen.load(tmp_path).values()

    def note(kernel):
        taken.append(kernel.interface.launches[0].shared_bytes)
        return kernel

    lanes.edit = note
    for lanes.target in ("sm_80", "sm_86", "sm_120"):
        lanes.check(plan(*arrays), a @ b)
    assert taken[0] > 99 * 1024 >= max(taken[1:])
    assert "<= v[GG_shared_bytes]" in (tmp_path / "bundle_cuda.c").read_text()


def test_a_bundle_holds_a_large_tile_for_each_amount_of_shared_memory():
    a = Placeholder((16, 2048, 2048), "bfloat16")
    (wanted,) = wanted_for(planned_call(gemmgen.gemm, (a, a), "sm_80", {}))
    order = [wanted.recipes[x].config for x in wanted.routing.routes[-1].kernels]
    assert [x.roomy for x in order] == [True, False, False]
    assert order[1].pipelined
