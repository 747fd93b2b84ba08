"""Writes a Spec as linalg IR, the only statement of a kernel's arithmetic."""

from collections.abc import Mapping, Sequence
from functools import reduce
from math import inf

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, func, iree_codegen, linalg, memref, scf, tensor

from gemmgen.compiler.dequantizing import dequantized
from gemmgen.compiler.elementwise import Elementwise, scaling_of
from gemmgen.dialects import gemm, types
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import DType
from gemmgen.model.formula import COLUMN, PROBLEM, ROW, Reduction
from gemmgen.model.quantization import LEAST_AMAX, largest_code
from gemmgen.model.roles import index_of, role_of
from gemmgen.model.spec import Operand, Spec

Values = Mapping[str, ir.Value]

_INDEX_AXES = {PROBLEM.name: "p", ROW.name: "m", COLUMN.name: "n"}


def build(spec: Spec) -> ir.Module:
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = func.FuncOp("gemm", ([gemm.argument_type(x) for x in spec.operands], []))
    function.arg_attrs = ir.ArrayAttr.get([gemm.argument_attributes(x) for x in spec.operands])
    if spec.compute != "strict":
        function.attributes[gemm.COMPUTE] = ir.StringAttr.get(spec.compute)
    names = [operand.name for operand in spec.operands]
    body = function.body.blocks.append(
        *function.type.inputs, arg_locs=[ir.Location.name(name) for name in names]
    )
    arguments = dict(zip(names, body.arguments, strict=True))
    with ir.InsertionPoint(body):
        for name in (x.name for x in spec.operands if x.picked or x.taken):
            with ir.Location.name(f"{name}_rows"):
                arguments[name] = gemm.Pick.build(arguments[name], arguments.get(index_of(name)))
        arguments = {name: x for name, x in arguments.items() if not spec[name].role.picks_for}
        is_plain = spec.mode == "strided" and not (spec.has_indices or spec.has_reductions)
        if is_plain and spec["a"].batch_axes == "p":
            _multiply(spec, arguments, {})
        else:
            _multiply_each(spec, arguments)
        func.ReturnOp([])
    return module


def _multiply_each(spec: Spec, arguments: Values) -> None:
    """A loop over problems, each of which gathers its own matrices."""
    offsets = arguments.get(spec.cutter)
    gathered = [x for x in arguments if spec[x].storage != "number" and x != spec.cutter]
    joined = "segments" if spec.has_segments else "axes" if spec.summed_axes else ""
    counted = spec.cutter if spec.split or spec.has_segments else "d" if joined else "a"
    with ir.Location.name("count"):
        count = gemm.Count.build(arguments[counted])
    problems = scf.ForallOp([0], [count], [1])
    (problem,) = problems.induction_variables
    problem.set_location(ir.Location.name("problem"))
    with ir.InsertionPoint(problems.body):
        with ir.Location.name("views"):
            sources = [arguments[name] for name in gathered]
            uniform = spec.mode in ("strided", "array") and not spec.split
            views = gemm.Gather.build(problem, sources, offsets, spec.split, uniform, joined)
        starts = {"p": problem}
        if spec.packed_axis in (_INDEX_AXES.get(name) for name in spec.extras):
            with ir.Location.name("start"):
                starts[spec.split] = gemm.Start.build(problem, offsets)
        _multiply(spec, {**arguments, **dict(zip(gathered, views, strict=True))}, starts)
        scf.InParallelOp()
    for output in spec.whole_outputs if spec.packed_axis in ("m", "n") else ():
        source = arguments.get("c") if output.name == "d" and not spec["b"].gate else None
        conjugate = ("c" in spec.conjugated) != ("d" in spec.conjugated)
        gemm.FillTail.build(offsets, arguments[output.name], source, conjugate)
        for scales in spec.parts_of(output.name):
            least = np.float32(LEAST_AMAX) / np.float32(largest_code(output.dtype))
            gemm.FillTail.build(offsets, arguments[scales.name], None, False, float(least))


def _multiply(spec: Spec, views: Values, starts: Values) -> None:
    """The products, then one generic for the whole epilogue.

    `starts` is where the views lie in the whole result. Without a p in it, they have a batch axis.
    Complex factors make a real product for each pair of their parts, and a gate makes two.
    """
    axes, factors = "mn" if "p" in starts else "pmn", spec.dtype
    parts = {name: _parts(spec[name], x) for name, x in views.items() if name != spec.cutter}
    scalars = {x.name: parts.pop(x.name) for x in spec.operands if x.storage == "number"}
    destinations = {x.name: parts.pop(x.name) for x in (*spec.outputs, *spec.output_scales)}
    tensors = {name: [_load(name, view) for view in each] for name, each in parts.items()}
    sizes = {axis: _size(axis, views["d"], position) for position, axis in enumerate(axes)}
    depth = _size("k", views["a"], len(axes) - 1)
    with ir.Location.name("zero"):
        sums = DType.INT64 if spec.has_exact_sums else factors.sums.real
        start = zero = Number.constant(0, types.element(sums))
        if factors == DType.INT8:
            # In 64 bits nothing wraps on its way to a wider output. LLVM narrows what it can.
            working = DType.INT64 if spec.stays_integer else factors.floating
            zero = Number.constant(0, types.element(working))
    elements = {name: list(map(Number, each)) for name, each in scalars.items()}
    # Stated before the product, so that a zero alpha can skip it.
    scaling = scaling_of(elements["alpha"], depth, zero) if "alpha" in scalars else None
    lengths = {**sizes, "k": depth}
    a, b = (_factor(spec, name, tensors, elements, lengths) for name in "ab")
    products = _products(a, b, sizes, start.value)

    with ir.Location.name("unset"):
        unset = {
            name: [tensor.empty(list(sizes.values()), x.type.element_type) for x in each]
            for name, each in destinations.items()
        }
    inputs = {"product": products, **tensors}
    maps = {
        name: _map(axes, spec[name].axes if name in tensors else axes) for name in inputs | unset
    }
    epilogue, given = _generic("result", inputs, unset, maps)
    with ir.InsertionPoint(epilogue.regions[0].blocks[0]):
        elements |= given | {x: [_index(x, axes, starts)] for x in _INDEX_AXES if x in spec.extras}
        body = Elementwise(spec, elements, zero)
        scaling = scaling or scaling_of(body.input("alpha"), depth, zero)
        linalg.YieldOp([x.value for x in body.results(given["product"], scaling)])
    results = iter(epilogue.results)
    for number, (name, each) in enumerate(destinations.items()):
        for view in each:
            if spec[name].role.part_of:
                gemm.StoreBlocks.build(next(results), view)
            elif reduction := spec.epilogue and spec.epilogue.reduction(number):
                reduced = _reduced(next(results), reduction, sizes)
                gemm.StoreReduced.build(reduced, view, reduction.axis)
            else:
                iree_codegen.store_to_buffer(next(results), view)


def _reduced(result: ir.Value, reduction: Reduction, sizes: Values) -> ir.Value:
    scalar = result.type.element_type
    kept = [size for axis, size in sizes.items() if axis not in reduction.axis]
    least = -inf if isinstance(scalar, ir.FloatType) else -(2 ** (scalar.width - 1))
    with ir.Location.name(reduction.function):
        nothing = Number.constant(least if reduction.function == "max" else 0, scalar)
        start = tensor.splat(types.tensor(len(kept), scalar), nothing.value, kept)
        dimensions = ["mn".index(axis) for axis in reduction.axis]
        op = linalg.ReduceOp([start.type], [result], [start], dimensions)
    body = op.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(body):
        x, so_far = map(Number, body.arguments)
        linalg.YieldOp([(x.at_least(so_far) if reduction.function == "max" else x + so_far).value])
    return op.result


def _generic(
    label: str,
    inputs: Mapping[str, Sequence[ir.Value]],
    outputs: Mapping[str, Sequence[ir.Value]],
    maps: Mapping[str, ir.AffineMapAttr],
) -> tuple[linalg.GenericOp, dict[str, list[Number]]]:
    """A linalg.generic with an empty body, and the body's elements of each operand."""
    operands = {**inputs, **outputs}
    labels = [name for name, each in operands.items() for _ in each]
    ins, outs = ([x for each in side.values() for x in each] for side in (inputs, outputs))
    parallel = ir.Attribute.parse("#linalg.iterator_type<parallel>")
    with ir.Location.name(label):
        generic = linalg.GenericOp(
            [x.type for x in outs],
            ins,
            outs,
            ir.ArrayAttr.get([maps[name] for name in labels]),
            ir.ArrayAttr.get([parallel] * outs[0].type.rank),
        )
    body = generic.regions[0].blocks.append(
        *(x.type.element_type for x in generic.operands),
        arg_locs=[ir.Location.name(f"{name}_element") for name in labels],
    )
    remaining = map(Number, body.arguments)
    return generic, {name: [next(remaining) for _ in each] for name, each in operands.items()}


def _factor(
    spec: Spec,
    name: str,
    tensors: dict[str, list[ir.Value]],
    numbers: Mapping[str, Sequence[Number]],
    lengths: Values,
) -> list[ir.Value]:
    """Each of a factor's parts or halves, as it is multiplied. It takes what it uses out of the
    `tensors`."""
    axes = "p" * ("p" in lengths) + spec[name].axes[-2:]
    sizes, names = [lengths[x] for x in axes], [name, *(x.name for x in spec.parts_of(name))]
    own = {x: tensors.pop(x) for x in names if x in tensors}
    if spec.real_products > 1:
        # The products' k loops can be joined only if one value is the end of all.
        own = {x: [_resized(part, sizes) for part in each] for x, each in own.items()}
    if not spec.quantized or spec[name].dtype == spec.widened:
        return own[name]
    widened = []
    for inputs in zip(*own.values(), strict=True):
        with ir.Location.name(f"unset_{name}"):
            unset = {"widened": [tensor.empty(sizes, types.element(spec.widened))]}
        given = {x: [each] for x, each in zip(own, inputs, strict=True)}
        maps = dict.fromkeys(given | unset, _map(axes, axes))
        generic, elements = _generic(f"{name}_widened", given, unset, maps)
        with ir.InsertionPoint(generic.regions[0].blocks[0]):
            each = {x: (elements[x] if x in own else numbers[x])[0] for x in names}
            linalg.YieldOp([dequantized(spec, name, each).value])
        widened.append(generic.result)
    return widened


def _products(
    a: Sequence[ir.Value], b: Sequence[ir.Value], sizes: Values, zero: ir.Value
) -> list[ir.Value]:
    with ir.Location.name("unset_sums"):
        unset_sums = tensor.empty(list(sizes.values()), zero.type)
    with ir.Location.name("zeros"):
        zeros = linalg.fill(zero, outs=[unset_sums])
    with ir.Location.name("product"):
        multiply = linalg.batch_matmul if "p" in sizes else linalg.matmul
        return [multiply(left, right, outs=[zeros]) for left in a for right in b]


def _index(name: str, axes: str, starts: Values) -> Number:
    axis = _INDEX_AXES[name]
    with ir.Location.name(name.lower()):
        terms = [starts[axis]] if axis in starts else []
        terms += [linalg.IndexOp(axes.index(axis)).result] if axis in axes else []
        return reduce(Number.__add__, [Number(x).to(types.integer(32)) for x in terms])


def _parts(operand: Operand, source: ir.Value) -> Sequence[ir.Value]:
    with ir.Location.name(f"{operand.name}_{'halves' if operand.gate else 'parts'}"):
        return (gemm.Halves if operand.gate else gemm.Parts).build(source)


def _load(name: str, view: ir.Value) -> ir.Value:
    with ir.Location.name(f"{name}_values"):
        loaded = types.tensor(view.type.rank, view.type.element_type)
        if role_of(name).part_of:
            return ir.Operation.create("bufferization.to_tensor", [loaded], [view]).result
        return iree_codegen.load_from_buffer(loaded, view)


def _resized(source: ir.Value, sizes: Sequence[ir.Value]) -> ir.Value:
    rank, unknown = len(sizes), ir.ShapedType.get_dynamic_size()
    return tensor.extract_slice(
        source.type, source, [], sizes, [], [0] * rank, [unknown] * rank, [1] * rank
    )


def _size(axis: str, view: ir.Value, dimension: int) -> ir.Value:
    position = arith.constant(types.index(), dimension)
    with ir.Location.name(axis):
        return memref.dim(view, position)


def _map(loops: str, axes: str) -> ir.AffineMapAttr:
    results = [ir.AffineDimExpr.get(loops.index(axis)) for axis in axes if axis in loops]
    return ir.AffineMapAttr.get(ir.AffineMap.get(len(loops), 0, results))
