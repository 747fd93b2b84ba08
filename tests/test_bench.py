"""`gemmgen bench`: what it prints, and its check against float64."""

import json

import numpy as np
import pytest

from gemmgen.arrays.array import CPU
from gemmgen.cache import kernel_for
from gemmgen.calls.machines import machine_of
from gemmgen.calls.prepared import prepare
from gemmgen.cli.problem import line_from
from gemmgen.measure.placed import copies_of
from gemmgen.measure.scratch import Filling, Scratch
from gemmgen.measure.verify import verify
from gemmgen.model.facts import Capacity
from gemmgen.plans.planned import PlannedCall
from gemmgen.targets.chip import card_chip, host_chip
from tests.support.programs import command, output_of, start

HEADER = (
    "[0]:transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,"
    "stride_c,ldd,stride_d,a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,scaleC,scaleD,"
    "amaxD,swizzle_a,swizzle_b,activation_type,bias_vector,bias_type,aux_type,rotating_buffer,"
    "flush,use_gpu_timer,hipblaslt-Gflops,hipblaslt-GB/s,us"
)


def target_of(place):
    return (host_chip() if place.architecture == "cpu" else card_chip(place.architecture)).name


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "-m 70 -k 40 --transA T --lda 50 --ldd 9 --beta -0.5 --batch_count 3",
            {"lda": 50, "ldd": 70, "stride_a": 3500},
        ),
        (
            "-r bf16_r --batch_mode 1 --batch_count 5 --beta 1 --bias_vector"
            " --activation_type gelu --use_e",
            {"mode": "array"},
        ),
        (
            "--grouped_gemm -m 64 -n 10 -m 128 -n 0 -m 7 -n 9 -k 3 -k 32 --lda 70 --lda 0"
            " --lda 9 --batch_count 2 --bias_vector --scaleA 2 --scaleB 2",
            {"grouped_gemm": 3, "k": [32] * 3, "lda": [70, 128, 9], "batch_count": 2},
        ),
        (
            "--mode ragged -n 5 -n 0 -n 77 -r s --bias_vector --bias_stride 130"
            " --activation_type swish",
            {"n": 82},
        ),
        (
            "--mode ragged --split k --batch_count 4 -r d --beta 2 --rotating 1",
            {"compute_type": "f64_r"},
        ),
        (
            "-r bf16_r -n 300 --batch_count 2 --gradient --activation_type gelu --use_e --aux_type"
            " f32_r --bias_vector --amaxD --scaleD",
            {"amaxD": 1, "aux_type": "f32_r", "bias_vector": 1},
        ),
        ("--gradient --bias_vector --bias_source b --bias_type f32_r", {"bias_type": "f32_r"}),
        ("--mode ragged --split m --batch_count 4 --activation_type swiglu", {"batch_count": 4}),
        ("-r z --transA C --transB c --alphai 2 --betai 1 -m 9 -n 7 -k 5", {"transB": "C"}),
        (
            "-r i8_r --c_type i32_r --d_type i32_r --alpha 2.000000 --beta 1 --c_equal_d",
            {"norm_error": 0},
        ),
        (
            "-r f8_r --scaleA --scaleB --scaleC --scaleD --beta 2"
            " --activation_type clamp --activation_arg2 3",
            {"scaleC": 1},
        ),
        (
            "--batch_count 4 --stride_a 0 --stride_b 0 --any_stride --scaleAlpha_vector",
            {"stride_a": 0},
        ),
        ("--batch_count 4 --stride_a 0 -r s --compute_type xf32_r -i 0 -j 0", {"stride_a": 16384}),
        ("-k 0 --alpha inf --sm_count_target 8 --adaptive", {"norm_error": 0}),
        ("--mode ragged --batch_count 0", {"batch_count": 0}),
        ("-k 0 --beta 1 -m 8 -m 9", {"m": 8}),
        ("--batch_count 0 --batch_mode 1", {"hipblaslt-Gflops": 0}),
    ],
)
def test_bench_verifies(place, flags, expected):
    row = json.loads(output_of(command(f"bench -v --json --target {target_of(place)} {flags}")))
    assert (row["fault"], row["target"]) == (None, target_of(place))
    assert {name: row[name] for name in expected} == expected


def test_a_pasted_line_prints_the_header_and_a_row():
    pasted = "./build/hipblaslt-bench --api_method c -m 96 -n 12 -k 40 --algo_method index --flush"
    output, notes = command(f"bench --target cpu {pasted} --print_kernel_info").communicate()
    _, header, row, index, *_ = output.splitlines()
    assert (header, index) == (HEADER, "    --Solution index: 0")
    assert row.startswith("    N,N,0,1,96,12,40,1,96,3840,0,40,480,96,1152,96,1152,f16_r,")
    rate, bandwidth, microseconds = map(float, row.split(",")[-3:])
    assert rate == pytest.approx(2 * 96 * 12 * 40 / microseconds / 1e3, 1e-4)
    assert bandwidth == pytest.approx(2 * (3840 + 480 + 1152) / 2**30 / microseconds * 1e6, 1e-4)
    assert "ignored, since they steer only hipBLASLt: --api_method, --algo_method, --flush" in notes


@pytest.mark.gpu
def test_bench_finds_the_card(gpu):
    assert f"({target_of(gpu)})" in output_of(command("bench"))


def test_a_failed_verification_exits_with_1():
    script = """if True:
        from gemmgen.measure.placed import Placed
        Placed.launch = lambda *arguments: None
        import gemmgen.__main__"""
    process = start("-c", script, "bench", "-v", "--target", "cpu")
    output, errors = process.communicate()
    assert (process.returncode, output.endswith("failed,failed\n")) == (1, True)
    assert "verification failed: out[0, 0, 0] is nan" in errors


@pytest.mark.parametrize("distribution", ["hpl", "rand_int"])
@pytest.mark.parametrize("activation", ["none", "gelu_erf"])
def test_verification_catches_one_wrong_element(distribution, activation):
    flags = {
        "precision": "s",
        "m": ["9"],
        "ldd": [10],
        "batch_count": "3",
        "activation": activation,
    }
    planned = PlannedCall.of(line_from(flags).sketch, machine_of(CPU))
    scratch = Scratch(planned.sketch, {}, Filling(distribution))
    prepared = prepare(kernel_for(planned.recipe), planned.problem, Capacity(1, 0), None)
    results = copies_of(scratch, CPU, 0, 1)[0].results(prepared)
    assert verify(scratch, results).fault is None
    (d,) = scratch.regions["d"].views(results["d"])
    right = d[2, 4, 77]
    for wrong in (np.nan, np.inf, right + 0.002):
        d[2, 4, 77] = wrong
        assert verify(scratch, results).fault.startswith("out[2, 4, 77] is ")
    d[2, 4, 77], results["d"][9 * 4] = right, 0
    assert verify(scratch, results).fault == "the padding of out was written"
