"""PROBLEM: hipblaslt-bench's flags, and those that say what it has none for."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any

from typer import Context, Option

Given = dict[str, Any]
"""The flags that were on a line, by their fields."""


def _value(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, metavar=metavar, help=text, show_default=False, **limits)


def _like(name: str, **limits: Any) -> Any:
    """An option that is hidden, since the help of its sibling covers it."""
    return Option(name, hidden=True, **limits)


def _switch(text: str, *names: str) -> Any:
    return Option(*names, help=text, show_default=False)


Texts = list[str] | None
Counts = list[int] | None


@dataclass(frozen=True)
class Flags:
    m: Annotated[
        Texts, _value("N", "Rows of D: 128, or a range FIRST:LAST[:STEP].", "-m", "--sizem")
    ] = None
    n: Annotated[Texts, _value("N", "Columns of D.", "-n", "--sizen")] = None
    k: Annotated[Texts, _value("N", "Length of each sum.", "-k", "--sizek")] = None
    batch_count: Annotated[str, _value("N", "Number of products.", "--batch_count")] = "1"
    mode: Annotated[str | None, _value("MODE", "strided, array, grouped or ragged.", "--mode")] = (
        None
    )
    batch_mode: Annotated[int, _value("0|1", "1 is --mode array.", "--batch_mode")] = 0
    grouped_gemm: Annotated[
        bool, _switch("--mode grouped: repeat sizes for each group.", "--grouped_gemm")
    ] = False
    split: Annotated[
        str | None, _value("m|n|k", "What a ragged batch's groups cut.", "--split")
    ] = None
    trans_a: Annotated[str, _value("N|T|C", "How A is stored. Likewise --transB.", "--transA")] = (
        "N"
    )
    trans_b: Annotated[str, _like("--transB")] = "N"
    lda: Annotated[
        Counts, _value("N", "A's leading dimension. Likewise to --lde.", "--lda", min=0)
    ] = None
    ldb: Annotated[Counts, _like("--ldb", min=0)] = None
    ldc: Annotated[Counts, _like("--ldc", min=0)] = None
    ldd: Annotated[Counts, _like("--ldd", min=0)] = None
    lde: Annotated[Counts, _like("--lde", min=0)] = None
    stride_a: Annotated[
        Counts,
        _value("N", "From one A to the next. Likewise to --stride_e.", "--stride_a", min=0),
    ] = None
    stride_b: Annotated[Counts, _like("--stride_b", min=0)] = None
    stride_c: Annotated[Counts, _like("--stride_c", min=0)] = None
    stride_d: Annotated[Counts, _like("--stride_d", min=0)] = None
    stride_e: Annotated[Counts, _like("--stride_e", min=0)] = None
    any_stride: Annotated[bool, _switch("Do not raise strides that are small.", "--any_stride")] = (
        False
    )
    alpha: Annotated[
        float, _value("X", "Factor of the product; --alphai is imaginary.", "--alpha")
    ] = 1.0
    alphai: Annotated[float, _like("--alphai")] = 0.0
    beta: Annotated[float, _value("X", "Factor of C; --betai is imaginary.", "--beta")] = 0.0
    betai: Annotated[float, _like("--betai")] = 0.0
    c_equal_d: Annotated[bool, _switch("Write D over C.", "--c_equal_d")] = False
    precision: Annotated[
        str,
        _value("TYPE", "f16_r, bf16_r, f32_r, f64_r, f8_r, i8_r, f32_c...", "-r", "--precision"),
    ] = "f16_r"
    a_type: Annotated[str | None, _value("TYPE", "A's own. Likewise to --d_type.", "--a_type")] = (
        None
    )
    b_type: Annotated[str | None, _like("--b_type")] = None
    c_type: Annotated[str | None, _like("--c_type")] = None
    d_type: Annotated[str | None, _like("--d_type")] = None
    a_format: Annotated[
        str | None,
        _value(
            "NAME",
            "A is quantized: block_fp8, mxfp4, nvfp4, int4:32... Likewise --b_format.",
            "--a_format",
        ),
    ] = None
    b_format: Annotated[str | None, _like("--b_format")] = None
    int4_encoding: Annotated[str, _like("--int4_encoding")] = "signed"
    compute_type: Annotated[
        str | None, _value("TYPE", "xf32_r asks for TF32.", "--compute_type")
    ] = None
    input_type_a: Annotated[str | None, _like("--compute_input_typeA")] = None
    input_type_b: Annotated[str | None, _like("--compute_input_typeB")] = None
    function: Annotated[str, Option("-f", "--function", hidden=True)] = "matmul"
    bias_vector: Annotated[
        bool, _switch("Add a value to each row; see --bias_type, --bias_stride.", "--bias_vector")
    ] = False
    bias_type: Annotated[str, _like("--bias_type")] = "default"
    bias_source: Annotated[str, _like("--bias_source")] = "d"
    bias_stride: Annotated[int, _like("--bias_stride", min=0)] = 0
    activation: Annotated[
        str,
        _value(
            "NAME",
            "relu, gelu, gelu_erf, swish, sigmoid, clamp, swiglu or geglu.",
            "--activation_type",
        ),
    ] = "none"
    activation_arg1: Annotated[float, _like("--activation_arg1")] = 0.0
    activation_arg2: Annotated[float, _like("--activation_arg2")] = float("inf")
    gate: Annotated[str | None, _value("ORDER", "halves or interleaved.", "--gate")] = None
    use_e: Annotated[
        bool, _switch("Also write the activation's input, as --aux_type.", "--use_e")
    ] = False
    gradient: Annotated[
        bool, _switch("Apply the activation's slope at E, and sum into the bias.", "--gradient")
    ] = False
    amax_d: Annotated[bool, _switch("Also write D's largest magnitude.", "--amaxD")] = False
    aux_type: Annotated[str, _like("--aux_type")] = "default"
    scale_a: Annotated[
        int, _value("KIND", "0 none, 1 one, 2 a vector, 3 MX. Likewise to --scaleD.", "--scaleA")
    ] = 0
    scale_b: Annotated[int, _like("--scaleB")] = 0
    scale_c: Annotated[int, _like("--scaleC")] = 0
    scale_d: Annotated[int, _like("--scaleD")] = 0
    block_rows_a: Annotated[int, _like("--scaleABlockRowSize", min=0)] = 0
    block_columns_a: Annotated[int, _like("--scaleABlockColSize", min=0)] = 0
    block_rows_b: Annotated[int, _like("--scaleBBlockRowSize", min=0)] = 0
    block_columns_b: Annotated[int, _like("--scaleBBlockColSize", min=0)] = 0
    alpha_vector: Annotated[bool, _like("--scaleAlpha_vector")] = False
    array: Annotated[
        Texts,
        _value(
            "OPERAND", "Any layout: NAME:TYPE:SHAPE[:STRIDES], as GEMMGEN_LOG writes.", "--array"
        ),
    ] = None
    table: Annotated[Texts, _like("--table")] = None
    number: Annotated[Texts, _like("--number")] = None
    conjugate: Annotated[Texts, _like("--conjugate")] = None
    take: Annotated[Texts, _like("--take")] = None
    epilogue: Annotated[str | None, _like("--epilogue")] = None
    extras: Annotated[str | None, _like("--extras")] = None
    summed_axes: Annotated[
        int, _value("N", "Add up along the last batch axes.", "--summed_axes", min=0, max=31)
    ] = 0
    config: Annotated[str | None, _value("NAME", "Pin a configuration.", "--config")] = None
    workspace: Annotated[
        int | None, _value("BYTES", "Cap scratch memory.", "--workspace", min=0)
    ] = None
    max_sms: Annotated[
        int,
        _value(
            "N", "Cap a persistent kernel's multiprocessors.", "--max_sms", min=0, max=2**31 - 1
        ),
    ] = 0
    batch_invariant: Annotated[
        bool, _switch("A row's bits do not depend on its batch.", "--batch_invariant")
    ] = False
    name: Annotated[str | None, _value("NAME", "build: the plan's name.", "--name")] = None
    verify: Annotated[
        bool, _switch("bench: check against float64.", "-v", "--verify", "--verify_strict")
    ] = False
    iters: Annotated[int, _value("N", "bench: timed calls.", "-i", "--iters", min=0, max=10**6)] = (
        10
    )
    cold_iters: Annotated[
        int, _value("N", "bench: calls before those.", "-j", "--cold_iters", min=0)
    ] = 2
    rotating: Annotated[
        int, _value("MIB", "bench: cycle through copies this large.", "--rotating", min=0)
    ] = 0
    initialization: Annotated[
        str, _value("NAME", "bench: hpl, rand_int, norm_dist...", "--initialization")
    ] = "hpl"
    device: Annotated[int | None, _like("--device", min=0)] = None
    print_kernel_info: Annotated[bool, _like("--print_kernel_info")] = False
    log_function_name: Annotated[bool, _like("--log_function_name")] = False
    lines: Annotated[
        str | None, _value("FILE", "Take a problem from each line; - is standard input.", "--from")
    ] = None
    yaml: Annotated[
        str | None, _value("FILE", "Take them from hipBLASLt's profile log or tests.", "--yaml")
    ] = None


def takes_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command all those flags, and hand it the Given in its first parameter."""
    shared = inspect.signature(Flags).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def with_flags(context: Context, **values: Any) -> Any:
        sources = {name: (context.get_parameter_source(name), values.pop(name)) for name in shared}
        given = {
            name: x for name, (source, x) in sources.items() if source and source.name != "DEFAULT"
        }
        return command(given, **values)

    first = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)
    rest: Sequence[inspect.Parameter] = [*own, *shared.values()]
    parameters = [first, *(x.replace(kind=first.kind) for x in rest)]
    with_flags.__annotations__ = {x.name: x.annotation for x in parameters}
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    return with_flags
