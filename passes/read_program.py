"""Reads the `vector` stage into a TileProgram, and refuses whatever it would have to ignore."""

from dataclasses import replace

from iree.compiler import ir

from gemmgen.dialects import gemm, types
from gemmgen.model.errors import ArgumentError
from gemmgen.model.roles import Place
from gemmgen.passes.tile_program import (
    Access,
    Amax,
    Elementwise,
    Expression,
    Loop,
    Position,
    Product,
    Reduction,
    Slice,
    Sums,
    TileProgram,
    Uniform,
    Widening,
    Write,
    leaves_of,
)
from gemmgen.passes.traversal import find, is_inside, producer, run_passes, unmasked
from gemmgen.passes.views import (
    LOADS,
    folded_slice,
    index_behind,
    is_whole,
    mixed_indices,
    operand_behind,
    slice_of,
    unsliced,
    viewed_memref,
    whole_memref,
)

_NO_AXIS = "_"
_READ = "vector.transfer_read"


def read_program(module: ir.Module) -> TileProgram:
    run_passes(module, "func.func(lower-affine)")
    return _Reader(module.operation).program()


class _Reader:
    def __init__(self, root: ir.Operation) -> None:
        k_loops = find(root, "scf.for")
        if len(k_loops) != 1:
            raise ArgumentError("the IR's result must depend on products that share one k")
        self.root = root
        (self.k_loop,) = k_loops
        self.tile_loop = self.k_loop.parent
        self.axes = "pmn"[-self.tile_loop.results[0].type.rank :]
        self.accesses: dict[tuple[ir.Value, str], Access] = {}
        self.expressions: dict[tuple[ir.Value, str], Expression] = {}
        self.wholes: dict[tuple[ir.Value, tuple[Slice, ...], str], Access] = {}
        self.tile: dict[str, int] = {}
        arguments = find(root, "func.func")[0].regions[0].blocks[0].arguments
        self.widens = any(gemm.operand_of(x).role.part_of in ("a", "b") for x in arguments)

    def program(self) -> TileProgram:
        body = self.k_loop.regions[0].blocks[0]
        loops = dict(zip(self.axes, _forall_loops(self.tile_loop), strict=True))
        loops["k"] = Loop(body.arguments[0], self.k_loop.operands[1])
        gather = next(map(gemm.Gather, find(self.root, gemm.Gather.NAME)), None)
        if gather:
            (loops["p"],) = _forall_loops(self.tile_loop.parent)
        sums = body.operations[-1].operands
        products = tuple(map(self._product, sums, list(self.k_loop.operands)[3:]))
        writes = tuple(map(self._write, find(self.root, "iree_codegen.store_to_buffer")))
        reductions = tuple(map(self._reduction, find(self.root, gemm.Reduce.NAME)))
        scales = tuple(map(self._write, find(self.root, gemm.StoreBlocks.NAME)))
        leaves = dict.fromkeys(self.expressions.values())
        reads = tuple(x for x in leaves if isinstance(x, Access) and "k" not in x.axes)
        tails = tuple(map(gemm.FillTail, find(self.root, gemm.FillTail.NAME)))
        (function,) = find(self.root, "func.func")
        tf32 = str(function.attributes.get(gemm.COMPUTE)) == '"tf32"'
        program = TileProgram(loops, self.tile, products, reads, writes, gather, tails, tf32)
        return replace(program, reductions=reductions, scales=scales)

    def _product(self, sums: ir.Value, initial: ir.Value) -> Product:
        contract = unmasked(sums)
        if contract.name != "vector.contract":
            raise ArgumentError(f"cannot lower a product made of {contract.name}")
        *factor_maps, sums_map = (_positions(x) for x in contract.attributes["indexing_maps"])
        letters = dict(zip(sums_map, self.axes, strict=True))
        factors = []
        for value, positions in zip(list(contract.operands)[:2], factor_maps, strict=True):
            axes = "".join(letters.get(position, "k") for position in positions)
            self.tile.update(zip(axes, value.type.shape, strict=True))
            factors.append(self._factor(value, axes))
        if sorted("".join(sorted(x.axes.replace("p", ""))) for x in factors) != ["km", "kn"]:
            raise ArgumentError("a product's factors must run along (m, k) and (k, n)")
        start = self._expression(initial, self.axes)
        assert isinstance(start, Uniform), "a linalg.fill gives one value"
        return Product((factors[0], factors[1]), start)

    def _factor(self, value: ir.Value, axes: str) -> Access:
        extension = producer(value, "arith.extf")
        is_mixed = extension and not self.widens and producer(extension.operands[0], _READ)
        if is_mixed or producer(value, _READ):
            return self._read(extension.operands[0] if extension else value, axes)
        if (value, axes) not in self.accesses:
            self.accesses[value, axes] = _widened(self._expression(value, axes), value.type)
        return self.accesses[value, axes]

    def _reduction(self, op: ir.Operation) -> Reduction:
        write, combiner = self._write(op), str(op.attributes["combiner"].value)
        return Reduction(write.access, write.value, combiner, Uniform(op.operands[2]))

    def _write(self, store: ir.Operation) -> Write:
        tensor, memref, *_ = store.operands
        if producer(tensor, "scf.forall") != self.tile_loop:
            raise ArgumentError("only results of the linalg.generic can be stored")
        shared = (
            self.tile_loop.regions[0].blocks[0].arguments[len(self.axes) + tensor.result_number]
        )
        inserts = find(self.tile_loop, "tensor.parallel_insert_slice")
        insert = next(op for op in inserts if op.operands[1] == shared)
        write = producer(insert.operands[0], "vector.transfer_write")
        if write is None or _positions(write.attributes["permutation_map"]) != list(
            range(len(self.axes))
        ):
            raise ArgumentError(
                "the linalg.generic must write each result in the order of its loops"
            )
        access = self._access(memref, (slice_of(insert),), self.axes, "")
        return Write(access, self._expression(write.operands[0], self.axes))

    def _expression(self, value: ir.Value, axes: str) -> Expression:
        """A vector's Expression. `axes` names the loop that runs along each dimension of the
        vector."""
        if (value, axes) not in self.expressions:
            self.expressions[value, axes] = self._new_expression(value, axes)
        return self.expressions[value, axes]

    def _new_expression(self, value: ir.Value, axes: str) -> Expression:
        if not isinstance(value.type, ir.VectorType) or producer(value, "arith.constant"):
            return Uniform(value)
        op = value.owner.operation
        match op.name:
            case "scf.for" if axes == self.axes:
                return Sums(value.result_number)
            case "vector.transfer_read":
                return self._read(value, axes)
            case "math.absf" if gemm.Amax.NAME in op.attributes:
                columns = op.attributes[gemm.Amax.NAME].value
                return Amax(self._expression(op.operands[0], axes), columns)
            case "vector.step":
                return Position(axes)
            case "vector.broadcast" | "vector.shape_cast" | "vector.transpose":
                return self._expression(op.operands[0], _source_axes(op, axes))
            case name if name.startswith(("arith.", "math.")) and len(op.results) == 1:
                return Elementwise(op, tuple(self._expression(x, axes) for x in op.operands))
        raise ArgumentError(f"cannot lower an epilogue that needs {op.name} along {axes!r}")

    def _read(self, value: ir.Value, vector_axes: str) -> Access:
        if (value, vector_axes) in self.accesses:
            return self.accesses[value, vector_axes]
        read = producer(value, _READ)
        if read is None:
            raise ArgumentError("a product's factors must be operands, or slices of them")
        tensor, slices = unsliced(read.operands[0])
        positions = _positions(read.attributes["permutation_map"])
        rank = read.operands[0].type.rank
        axes = "".join(vector_axes[positions.index(x)] for x in range(rank))
        if tensor.type.rank != rank:
            raise ArgumentError("a tensor.extract_slice must keep its source's rank")
        if not producer(tensor, *LOADS):
            raise ArgumentError("the IR reads a tensor that is not loaded from an operand")
        memref = viewed_memref(tensor)
        stated = [slice_of(piece) for piece in slices if not is_inside(piece, self.tile_loop)]
        trimmed = "".join(
            axis
            for dimension, axis in enumerate(axes)
            if not all(is_whole(piece, memref, dimension) for piece in stated)
        )
        pieces = [*map(slice_of, slices), *folded_slice(read, positions)]
        access = self._access(memref, tuple(pieces), axes, trimmed)
        self.accesses[value, vector_axes] = access
        return access

    def _access(
        self, memref: ir.Value, slices: tuple[Slice, ...], axes: str, trimmed: str
    ) -> Access:
        stored = whole_memref(memref)
        access = Access(
            operand_behind(stored), stored, slices, axes, trimmed, index=index_behind(stored)
        )
        if stored == memref:
            return access
        if producer(memref, gemm.Halves.NAME):
            pair = self.wholes.setdefault((stored, slices, axes), replace(access, takes_pairs=True))
            return replace(access, part=memref.result_number, pair=pair)
        whole = self.wholes.setdefault((stored, slices, axes), access)
        return replace(access, part=memref.result_number, whole=whole)


def _widened(value: Expression, type_: ir.Type) -> Access:
    reads = [x for x in leaves_of(value) if isinstance(x, Access)]
    codes = [x for x in reads if x.operand.role.place == Place.FACTOR]
    blocked = tuple(x for x in reads if x.operand.role.part_of)
    if len(codes) != 1 or len(reads) != 1 + len(blocked):
        shown = ", ".join(x.operand.name for x in reads) or "nothing"
        raise ArgumentError(
            f"a widened factor must read a or b once, and else only scales and zeros, not {shown}"
        )
    return replace(codes[0], widening=Widening(value, types.dtype_of(type_), codes[0], blocked))


def _forall_loops(forall: ir.Operation) -> list[Loop]:
    starts, steps = (list(forall.attributes[x]) for x in ("staticLowerBound", "staticStep"))
    if set(starts) != {0} or set(steps) != {1}:
        raise ArgumentError("the loop over problems must start at 0 and step by 1")
    stops = mixed_indices(forall.attributes["staticUpperBound"], forall.opview.dynamicUpperBound)
    return list(map(Loop, forall.regions[0].blocks[0].arguments, stops))


def _positions(attribute: ir.Attribute) -> list[int | None]:
    """The dimension in each result of an affine map; None where it broadcasts."""
    results = attribute.value.results
    return [x.position if isinstance(x, ir.AffineDimExpr) else None for x in results]


def _source_axes(op: ir.Operation, axes: str) -> str:
    """The loops along the source of an op that only moves or repeats elements."""
    source = op.operands[0].type
    if not isinstance(source, ir.VectorType):
        return ""
    if op.name == "vector.transpose":
        order = list(op.attributes["permutation"])
        return "".join(axes[order.index(dimension)] for dimension in range(source.rank))
    if op.name == "vector.broadcast":
        last = slice(len(axes) - source.rank, None)
        sizes = zip(axes[last], source.shape, op.result.type.shape[last], strict=True)
        return "".join(axis if before == after else _NO_AXIS for axis, before, after in sizes)
    # The schedules' shape casts only add and drop dimensions of size 1.
    kept = iter(axis for axis, size in zip(axes, op.result.type.shape, strict=True) if size > 1)
    return "".join(next(kept) if size > 1 else _NO_AXIS for size in source.shape)
