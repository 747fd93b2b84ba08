"""Refuses linalg IR that the schedules cannot take, or that no longer fits its caller."""

from iree.compiler import ir

from gemmgen.dialects import gemm, types
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError
from gemmgen.passes.traversal import find, producer, walk
from gemmgen.passes.views import LOADS
from gemmgen.passes.widenings import PRODUCTS, epilogues, widenings

_STRUCTURE = {
    *PRODUCTS,
    "func.func",
    "func.return",
    "scf.forall",
    "scf.forall.in_parallel",
    "linalg.fill",
    "linalg.generic",
    "linalg.index",
    "linalg.reduce",
    "linalg.yield",
    "memref.dim",
    "tensor.dim",
    "tensor.empty",
    "tensor.extract_slice",
    "tensor.splat",
    *LOADS,
    "iree_codegen.store_to_buffer",
    gemm.Amax.NAME,
    gemm.StoreBlocks.NAME,
    gemm.Count.NAME,
    gemm.Gather.NAME,
    gemm.FillTail.NAME,
    gemm.Parts.NAME,
    gemm.Pick.NAME,
    gemm.Halves.NAME,
    gemm.Start.NAME,
    gemm.StoreReduced.NAME,
}


def check_structure(module: ir.Module) -> None:
    """Refuse all but one function, in which products of operands feed one elementwise generic."""
    for op in walk(module.operation):
        if op.name not in _STRUCTURE and not op.name.startswith(("arith.", "math.")):
            raise ArgumentError(f"the IR holds {op.name}, which gemmgen does not lower")
    functions, generics = find(module.operation, "func.func"), epilogues(module.operation)
    for name, found in (("func.func", functions), ("linalg.generic", generics)):
        if len(found) != 1:
            raise ArgumentError(f"the IR must hold one {name}, not {len(found)}")
    (epilogue,) = generics
    for generic in widenings(module.operation):
        _check_widening(generic)
    for amax in find(module.operation, gemm.Amax.NAME):
        _check_amax(amax, epilogue)
    if "reduction" in str(epilogue.attributes["iterator_types"]):
        raise ArgumentError("the IR's linalg.generic must be elementwise, with no reduction")
    products = find(module.operation, *PRODUCTS)
    if not products:
        raise ArgumentError(f"the IR must hold a {' or a '.join(PRODUCTS)}")
    for product in products:
        is_used = product.result in list(epilogue.operands)
        if not is_used or not producer(product.operands[2], "linalg.fill"):
            raise ArgumentError(
                f"each {product.name} must start from a linalg.fill and feed the linalg.generic"
            )


def _check_widening(generic: ir.Operation) -> None:
    identity = ir.AffineMap.get_identity(generic.results[0].type.rank)
    if (
        len(generic.results) > 1
        or any(x.value != identity for x in generic.attributes["indexing_maps"])
        or "reduction" in str(generic.attributes["iterator_types"])
        or find(generic, "linalg.index")
    ):
        raise ArgumentError(
            "a linalg.generic that feeds a product must have one result, identity maps, and no"
            " reduction or linalg.index"
        )


def _check_amax(op: ir.Operation, epilogue: ir.Operation) -> None:
    if op.parent != epilogue:
        raise ArgumentError(
            f"{op.name} can only be in the linalg.generic that follows the products"
        )
    single, columns = types.element(DType.FLOAT32), op.attributes.get("columns")
    is_typed = [x.type for x in op.operands] == [x.type for x in op.results] == [single]
    if not (is_typed and isinstance(columns, ir.IntegerAttr)):
        raise ArgumentError(f"{op.name} must take one f32 and give one, and have its columns")


def check_edit(edited: ir.Module, original: ir.Module) -> None:
    """Refuse an edit that changes what the kernel takes or where it writes."""
    for before, after in zip(_contract(original), _contract(edited), strict=True):
        if before != after:
            raise ArgumentError(f"the edited IR must keep its {before}; it has {after}")


def _contract(module: ir.Module) -> list[str]:
    (function,) = find(module.operation, "func.func")
    labels = function.attributes.get("arg_attrs")
    batching = [
        x for x in walk(function) if x.name.startswith("gemm.") and x.name != gemm.Amax.NAME
    ]
    blocks = sorted({x.attributes["columns"].value for x in find(function, gemm.Amax.NAME)})
    stores = find(function, "iree_codegen.store_to_buffer")
    return [
        f"signature {function.attributes['function_type']}",
        f"argument labels {labels}",
        f"blocks of {gemm.Amax.NAME} {blocks}",
        f"widened factors {sorted({'ab'[x] for x in widenings(function).values()})}",
        f"batching ops [{'; '.join(map(_outline, batching))}]",
        f"outputs [{', '.join(_place(store.operands[1]) for store in stores)}]",
    ]


def _outline(op: ir.Operation) -> str:
    attributes = "".join(f" {name}={op.attributes[name]}" for name in op.attributes)
    results = ", ".join(str(result.type) for result in op.results)
    return f"{op.name}({', '.join(map(_place, op.operands))}){attributes} -> ({results})"


def _place(value: ir.Value) -> str:
    if isinstance(value, ir.BlockArgument):
        return f"argument {value.arg_number}"
    return f"result {value.result_number} of {value.owner.operation.name}"
