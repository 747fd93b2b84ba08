"""How each kind of register tile has its factors packed."""

from iree.compiler import ir

from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cpu.amx import AmxTile
from gemmgen.targets.cpu.factor import Factor
from gemmgen.targets.cpu.geometry import Blocking
from gemmgen.targets.cpu.packing import pack
from gemmgen.targets.cpu.register_tile import RegisterTile, Rows
from gemmgen.targets.cpu.word_tile import DotTile, SquareTile, note_offsets
from gemmgen.targets.cpu.words import Turned, Words


def register_tile(blocking: Blocking, width: int, scalar: ir.Type) -> RegisterTile | AmxTile:
    if blocking.has_tiles:
        return AmxTile(blocking, width, scalar)
    kind = {"dot": DotTile, "square": SquareTile}[blocking.atom.form] if blocking.atom else None
    return (kind or RegisterTile)(blocking, width, scalar)


def pack_across(factor: Factor, blocking: Blocking, buffer: Pointer) -> None:
    panels, atom = blocking.across_panels, blocking.atom
    if not atom:
        pack(factor, panels, blocking.lanes, buffer)
        return
    # A vector of words takes only a part of a vector from each of its lines.
    lanes = panels.pitch if factor.unit_axis == factor.axis else blocking.lanes
    pack(Words(factor, atom, atom.is_offset), panels, lanes, buffer)


def pack_down(factor: Factor, blocking: Blocking, height: int, buffer: Pointer, top: Int) -> None:
    """Pack the down factor. The buffer has room for `height` rows. Only AMX's may start below the
    tile's top."""
    atom = blocking.atom
    if atom and blocking.has_tiles:
        rows = (factor.size(factor.axis) - top).at_most(height)
        turned = Turned(Words(factor, atom), top, rows)
        pack(turned, blocking.turned_panels(height), blocking.lanes, buffer)
        return
    source = Words(factor, atom) if atom else factor
    pack(source, blocking.down_panels, blocking.lanes, buffer)
    if atom and atom.is_offset:
        note_offsets(blocking, buffer, source.size(source.axis), source.size("k"))


def packed_rows(blocking: Blocking, height: int, buffer: Pointer, top: Int) -> Rows:
    """The rows of one register tile, in what `pack_down` has left."""
    if blocking.has_tiles:
        panels = blocking.turned_panels(height)
        return Rows([buffer + top * panels.step_bytes], panels.panel_bytes)
    panels = blocking.down_panels
    panel = buffer + top // blocking.rows * panels.panel_bytes
    return Rows([panel + i * panels.dtype.size for i in range(blocking.rows)], panels.step_bytes)
