"""Launches a prepared kernel on a call's operands."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gemmgen.arrays.array import Array, Device, Library
from gemmgen.arrays.dlpack import Export
from gemmgen.arrays.dlpack_library import DlpackLibrary
from gemmgen.arrays.table import Table
from gemmgen.calls.operands import Value
from gemmgen.calls.prepared import Prepared
from gemmgen.calls.repeats import counted
from gemmgen.model import fields
from gemmgen.model.kernel import Kernel
from gemmgen.runtime import cpu, holds
from gemmgen.runtime.cards import card


def launch(
    prepared: Prepared, operands: Mapping[str, Value], device: Device, library: Library, stream: int
) -> None:
    borrowed = borrowed_in(operands) if device.is_card else []
    # The first export was for the default stream, and a Pointers' may be long past.
    exports = [Export("an operand", x, stream) for x in borrowed]
    _owner, workspace = workspace_for(prepared, device, library, stream)
    bound(prepared, prepared.fields | arguments_of(operands, stream), device, stream, workspace)()
    if tables := [x for x in operands.values() if isinstance(x, Table)]:
        keep_alive(tables, {x.home for x in tables}, device, stream)
    if borrowed:
        # Their producers know nothing of this launch, and would reuse the memory.
        holds.hold((operands, exports), card(device).work_on(stream))


def borrowed_in(operands: Mapping[str, Value]) -> list[Any]:
    """The objects that are read through DLPack."""
    arrays: list[Array] = []
    for operand in operands.values():
        if isinstance(operand, Table):
            arrays += *operand.entries, *operand.device_columns.values()
        elif isinstance(operand, Array):
            arrays.append(operand)
    return [x.owner for x in arrays if type(x.library) is DlpackLibrary]


def keep_alive(
    tables: Sequence[Table], homes: set[int | None], device: Device, stream: int
) -> None:
    """Holds tables, and with them their arrays, until the work that reads them has ended.

    The default stream, whose handle is 0, cannot be captured.
    """
    if device.is_card and (homes != {stream} or (stream and card(device).is_capturing(stream))):
        holds.hold(tables, card(device).work_on(stream))


def workspace_for(
    prepared: Prepared, device: Device, library: Library, stream: int
) -> tuple[object, int]:
    """The owner and the address of a kernel's workspace.

    The owner may go once the kernel is launched, since a library reuses memory only in stream
    order.
    """
    if prepared.workspace_bytes or prepared.kernel.interface.repacked:
        return scratch_on(device, library)(prepared.workspace_bytes, device, stream)
    return None, 0


def scratch_on(
    device: Device, library: Library
) -> Callable[[int, Device, int], tuple[object, int]]:
    """What gives a workspace, as a library's `scratch` does."""
    return _scratch_of_the_thread if device.kind == "cpu" else library.scratch


def _scratch_of_the_thread(size: int, device: Device, stream: int) -> tuple[object, int]:
    return None, cpu.workspace(size)


def arguments_of(operands: Mapping[str, Value], stream: int) -> dict[str, float]:
    values: dict[str, float] = {}
    for name, operand in operands.items():
        if isinstance(operand, Array):
            values[fields.address(name)] = operand.address
        elif isinstance(operand, Table):
            operand.upload(stream)
            values.update(operand.fields(name))
        else:
            values[name], values[fields.imaginary(name)] = operand.value.real, operand.value.imag
    return values


def bound(
    prepared: Prepared, values: dict[str, float], device: Device, stream: int, workspace: int
) -> Callable[[], None]:
    """Returns what launches the kernel with these arguments. It adds the workspace to `values`."""
    place_workspace(prepared, values, workspace)
    return binder_on(device)(prepared.kernel, values, stream)


def place_workspace(prepared: Prepared, values: dict[str, float], workspace: int) -> None:
    values[fields.WORKSPACE] = workspace + prepared.repacked_bytes
    for copy in prepared.kernel.interface.repacked:
        values[fields.address(copy)] = workspace + values[fields.offset(copy)]


def binder_on(device: Device) -> Callable[[Kernel, dict[str, float], int], Callable[[], None]]:
    if device.kind == "cpu":
        return lambda kernel, values, stream: counted(kernel, values, cpu.bound(kernel, values))
    return card(device).bound


def trimmed(prepared: Prepared, arguments: Mapping[str, float]) -> Prepared:
    """The Prepared with the `arguments` added, and without the fields that its launch does not
    read, which would have to be computed for each new size."""
    every, read = {**prepared.fields, **arguments}, _fields_read_by(prepared.kernel)
    values = {name: x for name, x in every.items() if name in read}
    return prepared._replace(fields={**values, fields.WORKSPACE: 0})


def _fields_read_by(kernel: Kernel) -> set[str]:
    interface = kernel.interface
    mapped = (x for each in interface.tensor_maps for x in (*each.extents, *each.strides))
    return {
        fields.WORKERS,
        *(x.name for x in interface.fields),
        *(x.grid for x in interface.launches),
        *(x for x in mapped if isinstance(x, str)),
        *map(fields.offset, interface.repacked),
    }
