"""Launches the kernel for a checked call."""

from collections.abc import Mapping

from gemmgen.arrays.array import Array, Device, Library
from gemmgen.arrays.table import Table
from gemmgen.calls import lookup
from gemmgen.calls.bind import Call
from gemmgen.calls.machines import machine_of
from gemmgen.calls.operands import Value
from gemmgen.calls.prepared import Prepared
from gemmgen.model import fields
from gemmgen.model.dtypes import DType
from gemmgen.runtime import cpu
from gemmgen.runtime.cards import card


def run(call: Call) -> None:
    if not call.problem.is_empty:
        device, settings = call.device, call.settings
        prepared = lookup.prepared_for(
            call.problem, device, machine_of(device), settings.config, settings.max_workspace
        )
        launch(prepared, call.operands, device, call.library, call.stream)


def launch(
    prepared: Prepared, operands: Mapping[str, Value], device: Device, library: Library, stream: int
) -> None:
    """The workspace comes from the `library`."""
    values = prepared.fields.copy()
    for name, operand in operands.items():
        if isinstance(operand, Array):
            values[fields.address(name)] = operand.address
        elif isinstance(operand, Table):
            operand.upload(stream)
            values.update(operand.fields(name))
        else:
            values[name], values[fields.imaginary(name)] = operand.value.real, operand.value.imag
    if device.kind == "cpu":
        cpu.launch(prepared.kernel, values, prepared.workspace_bytes)
        return
    if prepared.workspace_bytes or prepared.kernel.interface.repacked:
        # Freeing it on return is safe: the library reuses memory only in stream order.
        words = -(-prepared.workspace_bytes // DType.INT64.size)
        workspace = library.empty((words,), DType.INT64, device, stream)
        start = library.view("workspace", workspace).address
        values[fields.WORKSPACE] = start + prepared.repacked_bytes
        for copy in prepared.kernel.interface.repacked:
            values[fields.address(copy)] = start + values[fields.offset(copy)]
    card(device).launch(prepared.kernel, values, stream)
