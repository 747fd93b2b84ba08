"""Copies of scratch operands where a kernel runs."""

from dataclasses import replace

import numpy as np

from gemmgen.arrays.array import Array, Device, Library
from gemmgen.arrays.columns import host_column
from gemmgen.arrays.driver_library import DeviceCopy, DriverLibrary
from gemmgen.arrays.numpy_library import NumpyLibrary
from gemmgen.arrays.table import Table
from gemmgen.calls.launch import launch
from gemmgen.calls.operands import Value
from gemmgen.calls.prepared import Prepared
from gemmgen.measure.regions import Region, aligned_bytes
from gemmgen.measure.scratch import Scratch

Results = dict[str, np.ndarray]
"""The bytes of each region that is written."""


def copies_of(scratch: Scratch, device: Device, rotating_bytes: int, most: int) -> list["Placed"]:
    """Copies of the operands on a device: one, or enough to fill `rotating_bytes`, up to `most`.

    Calls that take them in turn find their operands uncached.
    """
    count, library = min(-(-rotating_bytes // max(scratch.size, 1)), most), _Workspaces()
    return [Placed(scratch, device, library) for _ in range(max(count, 1))]


class _Workspaces(DriverLibrary):
    """Keeps what it gives, as a caching allocator would, so that a graph holds only launches."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[object, int]] = {}

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        if size not in self._kept:
            self._kept[size] = super().scratch(size, device, stream)
        return self._kept[size]


class _Buffer:
    def __init__(self, memory: np.ndarray, device: Device) -> None:
        self._host = aligned_bytes(len(memory))
        self._copy = DeviceCopy(self._host, device) if device.is_card else None
        self.array = (
            DriverLibrary().view("scratch", self._copy.view(self._host.view(np.int8)))
            if self._copy
            else NumpyLibrary().view("scratch", self._host.view(np.int8))
        )
        self.write(memory)

    def write(self, memory: np.ndarray) -> None:
        if self._copy:
            self._copy.card.copy_to_device(self._copy.address, memory)
        else:
            self._host[...] = memory

    def read(self) -> np.ndarray:
        if not self._copy:
            return self._host.copy()
        memory = np.empty_like(self._host)
        self._copy.card.copy_to_host(memory, self._copy.address)
        return memory


class Placed:
    """One copy of the scratch operands, on which kernels are launched."""

    def __init__(self, scratch: Scratch, device: Device, library: Library) -> None:
        self.device, self._scratch, self._library = device, scratch, library
        self._buffers = {name: _Buffer(x, device) for name, x in scratch.memory.items()}
        if scratch.filling.is_in_place:
            self._buffers["c"] = self._buffers["d"]
        self._operands: dict[str, Value] = dict(scratch.numbers)
        for name, region in scratch.regions.items():
            array = self._buffers[name].array
            self._operands[name] = array._replace(address=array.address + region.windows[0].start)
            if name in scratch.tables:
                self._operands[name] = self._table(scratch.tables[name], region, array)

    def launch(self, prepared: Prepared, stream: int) -> None:
        if not self._scratch.problem.is_empty:
            launch(prepared, self._operands, self.device, self._library, stream)

    def results(self, prepared: Prepared) -> Results:
        """The outputs after one launch, from their initial bytes."""
        outputs = {name: self._buffers[name] for name in self._scratch.problem.spec.written}
        if prepared.unchecked:
            prepared.unchecked.check(self._operands)
        for name, buffer in outputs.items():
            buffer.write(self._scratch.memory[name])
        self.launch(prepared, 0)
        return {name: buffer.read() for name, buffer in outputs.items()}

    def _table(self, sketched: Table, region: Region, array: Array) -> Table:
        starts, shapes, strides = (np.array(x, np.int64) for x in zip(*region.windows, strict=True))
        if region.axes.startswith("p"):
            starts = starts + strides[0, 0] * np.arange(sketched.problems)
            shapes, strides = shapes[:, 1:], strides[:, 1:]
        table = replace(
            sketched,
            addresses=array.address + starts,
            shape=tuple(map(host_column, shapes.T)),
            strides=tuple(map(host_column, strides.T)),
            device=self.device,
            library=array.library,
        )
        table.upload(None)
        return table
