"""Writes a Spec as linalg IR, the only statement of a kernel's arithmetic."""

from collections.abc import Mapping

from iree.compiler import ir
from iree.compiler.dialects import arith, func, iree_codegen, linalg, memref, scf, tensor

from gemmgen.dialects import gemm, types
from gemmgen.dialects.vectors import convert
from gemmgen.model.spec import Spec

Values = Mapping[str, ir.Value]


def build(spec: Spec) -> ir.Module:
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = func.FuncOp("gemm", ([gemm.argument_type(x) for x in spec.operands], []))
    function.arg_attrs = ir.ArrayAttr.get([gemm.argument_attributes(x) for x in spec.operands])
    names = [operand.name for operand in spec.operands]
    body = function.body.blocks.append(
        *function.type.inputs, arg_locs=[ir.Location.name(name) for name in names]
    )
    arguments = dict(zip(names, body.arguments, strict=True))
    with ir.InsertionPoint(body):
        if spec.mode == "strided":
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
            views = gemm.Gather.build(problem, sources, offsets, spec.split, spec.mode == "array")
        _multiply(spec, {**arguments, **dict(zip(gathered, views, strict=True))}, "mn")
        scf.InParallelOp()
    if spec.split in ("m", "n"):
        gemm.FillTail.build(offsets, arguments["d"], arguments.get("c"))


def _multiply(spec: Spec, views: Values, axes: str) -> None:
    """The product, then one generic for the whole epilogue. `axes` are the output's."""
    sums, output = types.element(spec["a"].dtype.sums), types.element(spec["d"].dtype)
    arrays = [
        x.name for x in spec.operands if x.storage != "number" and x.name not in ("d", "offsets")
    ]
    tensors = {name: _load(name, views[name]) for name in arrays}
    sizes = [_size(axis, views["d"], position) for position, axis in enumerate(axes)]
    depth = _size("k", views["a"], len(axes) - 1)
    with ir.Location.name("zero"):
        zero = arith.constant(sums, 0.0)
    numbers = {x.name: views[x.name] for x in spec.operands if x.storage == "number"}
    # Stated before the product, so that a zero alpha can skip it.
    scaling = _scaling(numbers["alpha"], depth, zero) if "alpha" in numbers else None

    with ir.Location.name("unset_sums"):
        unset_sums = tensor.empty(sizes, sums)
    with ir.Location.name("zeros"):
        zeros = linalg.fill(zero, outs=[unset_sums])
    with ir.Location.name("product"):
        multiply = linalg.batch_matmul if "p" in axes else linalg.matmul
        product = multiply(tensors.pop("a"), tensors.pop("b"), outs=[zeros])

    with ir.Location.name("unset"):
        unset = tensor.empty(sizes, output)
    with ir.Location.name("result"):
        maps = [_map(axes, x) for x in (axes, *(spec[name].axes for name in tensors), axes)]
        epilogue = linalg.GenericOp(
            [types.tensor(len(axes), output)],
            [product, *tensors.values()],
            [unset],
            ir.ArrayAttr.get(maps),
            ir.ArrayAttr.get([ir.Attribute.parse("#linalg.iterator_type<parallel>")] * len(axes)),
        )
    body = epilogue.regions[0].blocks.append(
        *(operand.type.element_type for operand in epilogue.operands),
        arg_locs=[ir.Location.name(f"{name}_element") for name in ("product", *tensors, "d")],
    )
    with ir.InsertionPoint(body):
        x, *elements, _ = body.arguments
        inputs = numbers | {n: convert(e, sums) for n, e in zip(tensors, elements, strict=True)}
        scale, skipped = scaling or _scaling(inputs["alpha"], depth, zero)
        x = arith.mulf(scale, arith.select(skipped, zero, x, loc=ir.Location.name("kept")))
        linalg.YieldOp([convert(_finish(x, inputs, zero, spec.activation), output)])
    iree_codegen.store_to_buffer(epilogue.result, views["d"])


def _scaling(alpha: ir.Value, depth: ir.Value, zero: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The product's factor and whether it is dropped: BLAS ignores it if alpha or k is 0."""
    is_empty = arith.cmpi(arith.CmpIPredicate.eq, depth, arith.constant(types.index(), 0))
    with ir.Location.name("scale"):
        scale = arith.select(is_empty, zero, alpha)
    with ir.Location.name("skipped"):
        return scale, arith.cmpf(arith.CmpFPredicate.OEQ, scale, zero)


def _finish(x: ir.Value, inputs: Values, zero: ir.Value, activation: str | None) -> ir.Value:
    if "c" in inputs:
        ignores_c = arith.cmpf(arith.CmpFPredicate.OEQ, inputs["beta"], zero)
        x = arith.select(ignores_c, x, arith.addf(x, arith.mulf(inputs["beta"], inputs["c"])))
    if "bias" in inputs:
        x = arith.addf(x, inputs["bias"])
    return arith.maximumf(x, zero) if activation == "relu" else x


def _load(name: str, view: ir.Value) -> ir.Value:
    with ir.Location.name(f"{name}_values"):
        loaded = types.tensor(view.type.rank, view.type.element_type)
        return iree_codegen.load_from_buffer(loaded, view)


def _size(axis: str, view: ir.Value, dimension: int) -> ir.Value:
    position = arith.constant(types.index(), dimension)
    with ir.Location.name(axis):
        return memref.dim(view, position)


def _map(loops: str, axes: str) -> ir.AffineMapAttr:
    results = [ir.AffineDimExpr.get(loops.index(axis)) for axis in axes if axis in loops]
    return ir.AffineMapAttr.get(ir.AffineMap.get(len(loops), 0, results))
