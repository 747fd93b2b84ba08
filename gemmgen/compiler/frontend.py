"""Writes a Spec as linalg IR, the only statement of a kernel's arithmetic."""

from collections.abc import Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, func, iree_codegen, linalg, memref, scf, tensor

from gemmgen.compiler import numbers
from gemmgen.compiler.numbers import Number
from gemmgen.dialects import gemm, types
from gemmgen.model.spec import Spec

Values = Mapping[str, ir.Value]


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
        if spec.mode == "strided" and spec["d"].batch_axes == "p":
            _multiply(spec, arguments, "pmn")
        else:
            _multiply_each(spec, arguments)
        func.ReturnOp([])
    return module


def _multiply_each(spec: Spec, arguments: Values) -> None:
    """A loop over problems, each of which gathers its own matrices."""
    offsets = arguments.get("offsets")
    gathered = [x.name for x in spec.operands if x.storage != "number" and x.name != "offsets"]
    with ir.Location.name("count"):
        count = gemm.Count.build(arguments["offsets" if spec.split else "a"])
    problems = scf.ForallOp([0], [count], [1])
    (problem,) = problems.induction_variables
    problem.set_location(ir.Location.name("problem"))
    with ir.InsertionPoint(problems.body):
        with ir.Location.name("views"):
            sources = [arguments[name] for name in gathered]
            uniform = spec.mode in ("strided", "array")
            views = gemm.Gather.build(problem, sources, offsets, spec.split, uniform)
        _multiply(spec, {**arguments, **dict(zip(gathered, views, strict=True))}, "mn")
        scf.InParallelOp()
    if spec.split in ("m", "n"):
        conjugate = ("c" in spec.conjugated) != ("d" in spec.conjugated)
        gemm.FillTail.build(offsets, arguments["d"], arguments.get("c"), conjugate)


def _multiply(spec: Spec, views: Values, axes: str) -> None:
    """The products, then one generic for the whole epilogue. `axes` are the output's.

    Complex factors make four real products, one for each pair of their parts.
    """
    sums, output = types.element(spec["a"].dtype.sums.real), types.element(spec["d"].dtype.real)
    parts = {name: _parts(name, view) for name, view in views.items() if name != "offsets"}
    scalars = {x.name: parts.pop(x.name) for x in spec.operands if x.storage == "number"}
    destinations = parts.pop("d")
    tensors = {name: [_load(name, view) for view in each] for name, each in parts.items()}
    sizes = {axis: _size(axis, views["d"], position) for position, axis in enumerate(axes)}
    depth = _size("k", views["a"], len(axes) - 1)
    with ir.Location.name("zero"):
        zero = arith.constant(sums, 0.0)
    # Stated before the product, so that a zero alpha can skip it.
    scaling = _scaling(scalars["alpha"], depth, zero) if "alpha" in scalars else None
    products = _products(tensors.pop("a"), tensors.pop("b"), sizes, depth, zero)

    with ir.Location.name("unset"):
        unset = [tensor.empty(list(sizes.values()), output) for _ in destinations]
    arguments = {"product": products, **tensors, "d": unset}
    labels = [name for name, each in arguments.items() for _ in each]
    with ir.Location.name("result"):
        epilogue = linalg.GenericOp(
            [each.type for each in unset],
            [value for each in (products, *tensors.values()) for value in each],
            unset,
            ir.ArrayAttr.get([_map(axes, spec[x].axes if x in tensors else axes) for x in labels]),
            ir.ArrayAttr.get([ir.Attribute.parse("#linalg.iterator_type<parallel>")] * len(axes)),
        )
    body = epilogue.regions[0].blocks.append(
        *(operand.type.element_type for operand in epilogue.operands),
        arg_locs=[ir.Location.name(f"{name}_element") for name in labels],
    )
    with ir.InsertionPoint(body):
        remaining = iter(body.arguments)
        elements = {name: [next(remaining) for _ in each] for name, each in arguments.items()}
        inputs = scalars | {
            name: _as_stored(spec, name, numbers.converted(elements[name], sums))
            for name in tensors
        }
        scale, skipped = scaling or _scaling(inputs["alpha"], depth, zero)
        with ir.Location.name("kept"):
            kept = numbers.select(skipped, [zero] * len(products), elements["product"])
        x = numbers.combine(kept, "a" in spec.conjugated, "b" in spec.conjugated)
        x = _finish(numbers.multiply(scale, x), inputs, zero, spec.activation)
        linalg.YieldOp(numbers.converted(_as_stored(spec, "d", x), output))
    for result, destination in zip(epilogue.results, destinations, strict=True):
        iree_codegen.store_to_buffer(result, destination)


def _products(
    a: Sequence[ir.Value], b: Sequence[ir.Value], sizes: Values, depth: ir.Value, zero: ir.Value
) -> list[ir.Value]:
    with ir.Location.name("unset_sums"):
        unset_sums = tensor.empty(list(sizes.values()), zero.type)
    with ir.Location.name("zeros"):
        zeros = linalg.fill(zero, outs=[unset_sums])
    batch = [sizes["p"]] if "p" in sizes else []
    if len(a) > 1:
        # The products' k loops can be joined only if one value is the end of all.
        a = [_resized(part, [*batch, sizes["m"], depth]) for part in a]
        b = [_resized(part, [*batch, depth, sizes["n"]]) for part in b]
    with ir.Location.name("product"):
        multiply = linalg.batch_matmul if batch else linalg.matmul
        return [multiply(left, right, outs=[zeros]) for left in a for right in b]


def _scaling(alpha: Number, depth: ir.Value, zero: ir.Value) -> tuple[Number, ir.Value]:
    """The product's factor and whether it is dropped: BLAS ignores it if alpha or k is 0."""
    is_empty = arith.cmpi(arith.CmpIPredicate.eq, depth, arith.constant(types.index(), 0))
    with ir.Location.name("scale"):
        scale = numbers.select(is_empty, [zero] * len(alpha), alpha)
    with ir.Location.name("skipped"):
        return scale, numbers.is_zero(scale, zero)


def _finish(
    x: Number, inputs: Mapping[str, Number], zero: ir.Value, activation: str | None
) -> Number:
    if "c" in inputs:
        ignores_c = numbers.is_zero(inputs["beta"], zero)
        x = numbers.select(
            ignores_c, x, numbers.add(x, numbers.multiply(inputs["beta"], inputs["c"]))
        )
    if "bias" in inputs:
        x = numbers.add(x, inputs["bias"])
    return [arith.maximumf(x[0], zero)] if activation == "relu" else x


def _as_stored(spec: Spec, name: str, x: Number) -> Number:
    return numbers.conjugate(x) if name in spec.conjugated else x


def _parts(name: str, source: ir.Value) -> Sequence[ir.Value]:
    with ir.Location.name(f"{name}_parts"):
        return gemm.Parts.build(source)


def _load(name: str, view: ir.Value) -> ir.Value:
    with ir.Location.name(f"{name}_values"):
        loaded = types.tensor(view.type.rank, view.type.element_type)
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
