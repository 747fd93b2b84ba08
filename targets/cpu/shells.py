"""The IREE program around a CPU kernel, and how the kernel finds its arguments in it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import memref

from gemmgen.dialects import types
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.dtypes import DType
from gemmgen.model.kernel import Field
from gemmgen.model.packaging import LIBRARY_NAME, Buffer, Standalone
from gemmgen.passes.traversal import find
from gemmgen.targets.cpu.geometry import CACHE_LINE
from gemmgen.targets.parts.arguments import Arguments, Memory

# NumPy's arrays may start at any byte.
_MEMORY = Memory(address_space=0, is_aligned=False)

WORKER_IN_A_WORKGROUP = 4
"""The offset of a workgroup's second coordinate, which no grid uses. A caller may put the worker's
number there, counted from 1, for all the workers of a launch. Otherwise they draw their numbers."""

_EXECUTABLE = """
stream.executable private @{name} {{
  stream.executable.export public @gemm workgroups(%workers: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %workers, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @gemm({parameters}) attributes {{
        translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>}} {{
      {prologue}
      return
    }}
  }}
}}"""
# IREE deletes a dispatch that has no result, so each is tied to a token that it never touches.
_RUN = """
util.func public @run(%view: !hal.buffer_view, %block: i64, %workers: index) -> !hal.buffer_view {{
  %token = hal.tensor.import %view : !hal.buffer_view -> tensor<1xi32>
  %done = flow.dispatch @{name}::@gemm[%workers](%token, %block) : (tensor<1xi32>, i64) -> %token
  %result = hal.tensor.export %done : tensor<1xi32> -> !hal.buffer_view
  util.return %result : !hal.buffer_view
}}"""
_BYTES = "memref<1xi8, strided<[1], offset: ?>>"
_VIEW = "!hal.buffer_view"


class BlockShell:
    """The program around a kernel that takes the address of its argument block."""

    def text(self) -> str:
        parameters = "%token: !stream.binding, %block: i64"
        return (_EXECUTABLE + _RUN).format(name=LIBRARY_NAME, parameters=parameters, prologue="")

    def arguments(self, function: ir.Operation, layout: list[Field]) -> Arguments:
        block = function.regions[0].blocks[0].arguments[1]
        return Arguments(Pointer.at(Int(block)), layout, _MEMORY)


class TensorShell:
    """A program whose `gemm` takes a tensor for each input, and returns zero-padded outputs.

    All that the kernel writes lies in one tensor, since IREE would give two that start out equal
    the same memory: the counter that hands out tiles, then the outputs, then the workspace.
    """

    def __init__(self, form: Standalone) -> None:
        self._form = form
        sizes = [1, *map(_size, form.outputs), form.workspace_bytes]
        padded = (-(-size // CACHE_LINE) * CACHE_LINE for size in sizes)
        *self._starts, self._workspace, size = accumulate(padded)
        self._buffers = (*form.inputs, Buffer("written", DType.INT8, (size,)))

    def text(self) -> str:
        names = [f"%{x.operand}" for x in self._buffers]
        subspans = (
            f"stream.binding.subspan {x}[%zero] : !stream.binding -> {_BYTES}" for x in names
        )
        executable = _EXECUTABLE.format(
            name=LIBRARY_NAME,
            parameters=", ".join(f"{x}: !stream.binding" for x in names),
            prologue="\n".join(["%zero = arith.constant 0 : index", *subspans]),
        )
        return executable + "\n".join(self._host(names))

    def arguments(self, function: ir.Operation, layout: list[Field]) -> Arguments:
        *starts, written = (
            Int(memref.extract_aligned_pointer_as_index(x.result)).to(64)
            + Int(memref.ExtractStridedMetadataOp(x.result).offset).to(64)
            for x in find(function, "stream.binding.subspan")
        )
        starts += [written + start for start in self._starts]
        names = (fields.address(x.operand) for x in (*self._form.inputs, *self._form.outputs))
        addresses = dict(zip(names, starts, strict=True))
        addresses[fields.WORKSPACE] = written + self._workspace
        return _Constants(Pointer.at(written), self._form, addresses)

    def _host(self, names: Sequence[str]) -> Iterator[str]:
        inputs, outputs, written = self._form.inputs, self._form.outputs, _tensor(self._buffers[-1])
        parameters = ", ".join(f"%{x.operand}_view: {_VIEW}" for x in inputs)
        returned = ", ".join([_VIEW] * len(outputs))
        yield f"util.func public @gemm({parameters}) -> ({returned}) {{"
        for x in inputs:
            name = x.operand
            yield f'%{name} = hal.tensor.import %{name}_view "{name}" : {_VIEW} -> {_tensor(x)}'
        yield f"""%zero = arith.constant 0 : i8
            %written = flow.tensor.splat %zero : {written}
            %workers = arith.constant {dict(self._form.integers)[fields.WORKERS]} : index
            %done = flow.dispatch @{LIBRARY_NAME}::@gemm[%workers]({", ".join(names)})
                : ({", ".join(map(_tensor, self._buffers))}) -> %written"""
        for x, start in zip(outputs, self._starts, strict=True):
            name, part = f"%{x.operand}", f"tensor<{_size(x)}xi8>"
            yield f"""{name}_start = arith.constant {start} : index
                {name}_size = arith.constant {_size(x)} : index
                {name}_bytes = flow.tensor.slice %done[{name}_start for {name}_size]
                    : {written} -> {part}
                {name} = flow.tensor.bitcast {name}_bytes : {part} -> {_tensor(x)}
                {name}_view = hal.tensor.export {name} : {_tensor(x)} -> {_VIEW}"""
        yield f"util.return {', '.join(f'%{x.operand}_view' for x in outputs)} : {returned} }}"


class _Constants(Arguments):
    """Arguments that are built into the kernel. Only the counter has a slot in memory."""

    def __init__(self, counter: Pointer, form: Standalone, addresses: Mapping[str, Int]) -> None:
        super().__init__(counter, [], _MEMORY)
        self._integers: dict[str, Int | int] = {**dict(form.integers), **addresses}
        self._reals = dict(form.reals)

    def integer(self, name: str) -> Int:
        return Int.of(self._integers[name])

    def real(self, name: str) -> ir.Value:
        return Number.constant(self._reals[name], types.element(DType.FLOAT64)).value


def given_worker() -> Int:
    """The number that the caller has given this worker, or -1."""
    attributes = {"dimension": ir.IntegerAttr.get(types.index(), 1)}
    op = ir.Operation.create("stream.dispatch.workgroup.id", [types.index()], [], attributes)
    return Int(op.result) - 1


def _size(buffer: Buffer) -> int:
    return buffer.dtype.size * prod(buffer.shape)


def _tensor(buffer: Buffer) -> str:
    element = types.element(buffer.dtype.real)
    element = f"complex<{element}>" if buffer.dtype.parts > 1 else element
    return f"tensor<{'x'.join(map(str, buffer.shape))}x{element}>"
