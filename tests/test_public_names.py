"""Programs are written against these. A release may add to them, and never take away."""

import inspect
import operator

import pytest
import typer

import gemmgen
from gemmgen.calls.options import Options
from gemmgen.cli import main
from gemmgen.cli.flags import takes_flags
from gemmgen.targets.chip import chips

LISTED = "(a, b, c=None, *, out=None, **options)"
FUSED = "bias=None, activation=None, gate=None, alpha=1, out_dtype=None"
SIGNATURES = {
    "gemm": LISTED,
    "gemm_array": LISTED,
    "gemm_grouped": LISTED,
    "einsum": "(subscripts, *operands, out=None, **options)",
    "gemm_ragged": "(a, b, offsets, c=None, *, out=None, **options)",
    "Pointers": (
        "(addresses, dtype, shape, strides=None, *, offset=0, alignment=None, max_shape=None)"
    ),
    "Pointers.of": "(arrays)",
    "Placeholder": "(shape, dtype, strides=None)",
    "plan": "(function, /, *arrays, target=None, **options)",
    "Plan.__call__": "(self, *arrays, **options)",
    "Plan.candidates": "(self)",
    "Plan.explain": "(self)",
    "Plan.ir": "(self, stage='linalg')",
    "Plan.tune": "(self)",
    "Plan.with_ir": "(self, text)",
    "build": "(plans, folder)",
    "load": "(folder)",
    "cache_info": "()",
    "configure": "(*, threads=None, max_sms=None, batch_invariant=None)",
    "take": "(x, index)",
    "Quantized": "(values, scales, block, *, element=None, zeros=None)",
    "Quantized.dequantize": "(self, dtype)",
    "quantize": "(x, block, dtype='float8_e4m3fn', *, power_of_two=False)",
    "torch.experts": (
        "(x, ids, weights, up, down, *, up_bias=None, down_bias=None, up_scale=None,"
        " down_scale=None, activation=None, gate=None, epilogue=None, quantize=None)"
    ),
    "torch.einsum": "(subscripts, *operands, **options)",
    "torch.gemm": f"(a, b, c=None, *, {FUSED}, **options)",
    "torch.gemm_ragged": f"(a, b, offsets, c=None, *, {FUSED}, **options)",
    "torch.grouped_mm": (
        "(a=None, b=None, offs=None, bias=None, out_dtype=None, *, mat_a=None, mat_b=None)"
    ),
    "transformers.register": "()",
    "jax.gemm": f"(a, b, *, {FUSED})",
    "jax.ragged_dot": (
        "(lhs, rhs, group_sizes, precision=None, preferred_element_type=None, group_offset=None,"
        f" out_sharding=None, *, {FUSED})"
    ),
}
VALUES = "COLUMN PROBLEM ROW Error Plan Plan.config Plan.workspace_bytes"
OPTIONS = """alpha beta bias counts segments activation gate epilogue extras scale_a scale_b scale_d
out_dtype conj_a conj_b batch_axis compute stream config max_workspace check"""
TARGETS = """x86-64-v3 x86-64-v3-vnni x86-64-v4 x86-64-v4-vnni x86-64-v4-bf16 x86-64-v4-amx
    aarch64 aarch64-dotprod aarch64-i8mm sm_80 sm_86 sm_89 sm_90a sm_100 sm_120
    gfx90a gfx942 gfx950 gfx1100 gfx1101 gfx1102 gfx1151 gfx1200 gfx1201"""
PROBLEM_FLAGS = """
-m --sizem -n --sizen -k --sizek --batch_count --mode --batch_mode --grouped_gemm --split --transA
--transB --lda --ldb --ldc --ldd --lde --stride_a --stride_b --stride_c --stride_d --stride_e
--any_stride --alpha --alphai --beta --betai --c_equal_d -r --precision --a_type --b_type --c_type
--d_type --compute_type --compute_input_typeA --compute_input_typeB -f --function --bias_vector
--bias_type --bias_source --bias_stride --activation_type --activation_arg1 --activation_arg2 --gate
--use_e --aux_type --scaleA --scaleB --scaleC --scaleD --scaleAlpha_vector --array --table --number
--conjugate --epilogue --extras --config --workspace --name -v --verify --verify_strict -i --iters
-j --cold_iters --rotating --initialization --device --print_kernel_info --log_function_name --from
--yaml --take --summed_axes --max_sms --batch_invariant --gradient --amaxD
--a_format --b_format --int4_encoding --scaleABlockRowSize --scaleABlockColSize --scaleBBlockRowSize
--scaleBBlockColSize
"""
OWN_FLAGS = {
    "bench": "--target --json --input",
    "tune": "--target",
    "build": "-o --output --target --vmfb --input --blas --shape",
    "ir": "--target --stage --input -o --output -q --quiet",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    if name.startswith(("torch", "transformers")):
        pytest.importorskip("torch")
    if name.startswith("jax"):
        pytest.importorskip("jax")
    found = inspect.signature(operator.attrgetter(name)(gemmgen))
    parameters = [x.replace(annotation=x.empty) for x in found.parameters.values()]
    assert str(inspect.Signature(parameters)) == SIGNATURES[name]


def test_nothing_else_is_public():
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    names = set(gemmgen.__all__)
    for package in ("jax", "torch", "transformers"):
        names |= {f"{package}.{x}" for x in getattr(gemmgen, package).__all__}
    for kind in (gemmgen.Plan, gemmgen.Pointers, gemmgen.Placeholder):
        names |= {f"{kind.__name__}.{x}" for x in dir(kind) if not x.startswith("_")}
    assert names == {*SIGNATURES, *VALUES.split()} - {"Plan.__call__", "Quantized.dequantize"}
    assert all(x in repr(getattr(gemmgen, x)) for x in gemmgen.__all__)
    assert list(vars(gemmgen.cache_info())) == ["compiles"]


def test_options_and_targets():
    assert set(Options.__annotations__) == set(OPTIONS.split())
    assert set(chips()) == set(TARGETS.split())


@pytest.mark.parametrize("name", OWN_FLAGS)
def test_flags(name):
    app = typer.Typer(add_completion=False)
    app.command()(takes_flags(getattr(main, name)))
    found = {flag for each in typer.main.get_command(app).params for flag in each.opts}
    assert found == {*PROBLEM_FLAGS.split(), *OWN_FLAGS[name].split()}
