"""The transform-dialect schedules that make the `tiled` and `vector` stages."""

from iree.compiler import ir
from iree.compiler.dialects import arith, math
from iree.compiler.dialects.transform import interpreter

from gemmgen.dialects import gemm
from gemmgen.model.config import Tile
from gemmgen.passes.traversal import find, replacing, run_passes
from gemmgen.passes.widenings import epilogues, fuse_widenings, widenings

_GIVES = "gemm.gives"
"""Tells the schedules a generic's result: the output, or the left or the right factor."""

_SEQUENCE = """
!op = !transform.any_op
module attributes {{transform.with_named_sequence}} {{
  transform.named_sequence @__transform_main(%root: !op {{transform.readonly}}) {{
    %function = transform.structured.match ops{{["func.func"]}} in %root : (!op) -> !op
    %epilogue = transform.structured.match attributes{{gemm.gives = "mn"}} in %root : (!op) -> !op
    %left = transform.structured.match attributes{{gemm.gives = "mk"}} in %root : (!op) -> !op
    %right = transform.structured.match attributes{{gemm.gives = "kn"}} in %root : (!op) -> !op
    %fills = transform.structured.match ops{{["linalg.fill"]}} in %root : (!op) -> !op
    %products = transform.structured.match ops{{["linalg.matmul", "linalg.batch_matmul"]}}
      in %root : (!op) -> !op
    {steps}
    transform.yield
  }}
}}"""

# No CSE may run before vectorization: it can add an unmasked read of the output.
_TILE = """
    %tile, %tiles = transform.structured.tile_using_forall %epilogue tile_sizes {output}
      : (!op) -> (!op, !op)
    %fused, %with_products = transform.structured.fuse_into_containing_op %products into %tiles
      : (!op, !op) -> (!op, !op)
    %start, %with_fills = transform.structured.fuse_into_containing_op %fills into %with_products
      : (!op, !op) -> (!op, !op)
    %step, %depth = transform.structured.tile_using_for %fused tile_sizes {reduction}
      : (!op) -> (!op, !op)"""

_DROP_THE_UNUSED = "transform.apply_dce to %function : !op"

_VECTORIZE = """
    transform.structured.vectorize %products vector_sizes {product} create_named_contraction : !op
    transform.structured.vectorize %left vector_sizes {left} : !op
    transform.structured.vectorize %right vector_sizes {right} : !op
    transform.structured.vectorize %fills vector_sizes {output} : !op
    transform.structured.vectorize %epilogue vector_sizes {output} : !op
    transform.apply_patterns to %function {{
      transform.apply_patterns.vector.lower_masked_transfers
      transform.apply_patterns.canonicalization
    }} : !op
    transform.apply_cse to %function : !op"""

_JOIN_FIRST_LOOPS = """
    %loops = transform.structured.match ops{{["scf.for"]}} in %function : (!op) -> !op
    %each:{count} = transform.split_handle %loops : (!op) -> ({handles})
    %joined = transform.loop.fuse_sibling %each#0 into %each#1 : (!op, !op) -> !op"""

_HOIST_SUMS = "func.func(iree-codegen-optimize-tensor-insert-extract-slices,canonicalize,cse)"


def tile(module: ir.Module, sizes: Tile) -> None:
    """Make a loop over output tiles, with the products fused in, each in a loop over k."""
    output = _output_sizes(module, sizes)
    sides = widenings(module.operation)
    for generic in find(module.operation, "linalg.generic"):
        axes = ("mk", "kn")[sides[generic]] if generic in sides else "mn"
        generic.attributes[_GIVES] = ir.StringAttr.get(axes)
    _apply(module, _TILE.format(output=output, reduction=[0] * len(output) + [sizes.k]))
    fuse_widenings(module.operation)
    _apply(module, _DROP_THE_UNUSED)


def vectorize(module: ir.Module, sizes: Tile) -> None:
    """Turn each tile into masked tile-sized vectors, and join the products' loops into one."""
    output = _output_sizes(module, sizes)
    _disguise_amaxes(module)
    *batch, m, n = output
    factors = {"left": [*batch, m, sizes.k], "right": [*batch, sizes.k, n]}
    _apply(module, _VECTORIZE.format(output=output, product=[*output, sizes.k], **factors))
    _widen_mixed_factors(module)
    while (count := len(find(module.operation, "scf.for"))) > 1:
        _apply(module, _JOIN_FIRST_LOOPS.format(count=count, handles=", ".join(["!op"] * count)))
    run_passes(module, _HOIST_SUMS)


def _disguise_amaxes(module: ir.Module) -> None:
    """Write each amax as a marked `math.absf`, since only MLIR's own elementwise ops are
    vectorized. That op folds a constant as an amax would."""
    for op in find(module.operation, gemm.Amax.NAME):
        with replacing(op) as use:
            use(magnitude := math.absf(op.operands[0]))
            magnitude.owner.attributes[gemm.Amax.NAME] = op.attributes["columns"]


def _widen_mixed_factors(module: ir.Module) -> None:
    """Give each contraction's factors one type, which the schedule does not see to."""
    for contract in find(module.operation, "vector.contract"):
        left, right, sums = (x.type.element_type for x in contract.operands)
        outer = contract.parent if contract.parent.name == "vector.mask" else contract
        for position in range(2 if left != right else 0):
            factor = contract.operands[position]
            if factor.type.element_type != sums:
                with ir.InsertionPoint(outer):
                    widened = ir.VectorType.get(factor.type.shape, sums)
                    contract.operands[position] = arith.extf(widened, factor)


def _output_sizes(module: ir.Module, sizes: Tile) -> list[int]:
    (epilogue,) = epilogues(module.operation)
    return [1, sizes.m, sizes.n][-epilogue.results[0].type.rank :]


def _apply(module: ir.Module, steps: str) -> None:
    script = ir.Module.parse(_SEQUENCE.format(steps=steps))
    interpreter.apply_named_sequence(module.operation, script.body.operations[0], script.operation)
