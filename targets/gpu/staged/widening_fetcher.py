"""The loader of a quantized factor. Codes, scales and zero points wait in registers as memory holds
them, and are widened on their way to an ordinary panel."""

from collections.abc import Iterator
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, Variable
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.quantization import WHOLE
from gemmgen.passes.tile_program import Access, Expression
from gemmgen.targets.gpu.staged.fetcher import Fetcher
from gemmgen.targets.gpu.staged.layout import StagedLayout, side_of
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.widening import Position, Widener, computed, starts_on_blocks, unpacked

_WORD = 4


class _Bounds(NamedTuple):
    """A step's first k, and its last position inside the factor along each axis."""

    k: Int
    last: Position

    def nearest(self, position: Position) -> Position:
        """A place in the step as one in the tile's window. Clamping needs no branch."""
        inside = {axis: x.at_most(self.last[axis]) for axis, x in position.items()}
        return inside | {"k": inside["k"] + self.k}


class WideningFetcher(Fetcher):
    def __init__(self, layout: StagedLayout, tile: Scope, access: Access) -> None:
        assert access.widening
        super().__init__(layout, tile, access, access.widening.codes.unbroken_axis)
        self._tile, self._widening = tile.at({"k": Int.of(0)}), access.widening
        codes, is_aligned = access.widening.codes, layout.alignment(access) >= WIDEST_ACCESS
        self._codes = [_Codes(codes, self._inner, self._run, is_aligned) for _ in self._rows]
        self._blocked = {x: self._units_of(x) for x in access.widening.blocked if self._inner}
        self.aim(tile)

    def aim(self, product: Scope) -> None:
        super().aim(product)
        start = product.at({"k": Int.of(0)})
        self._widener, window = Widener(start, self._access), start.window(self._widening.codes)
        for codes in self._codes:
            codes.window = window
        for read, units in self._blocked.items():
            window = start.window(read)
            for unit in units.values():
                unit.window = window

    def fetch(self, k: Int, depth: Int, stage: Pointer) -> None:
        bounds, inner = self._bounds(k, depth), self._inner
        for row, codes in zip(self._rows, self._codes, strict=True):
            own = self._position(row)
            own[inner] = own[inner].at_most(bounds.last[inner] & -self._run)
            codes.fetch(bounds.nearest(own), bounds.last[inner] - own[inner])
        for units in self._blocked.values():
            for row, unit in units.items():
                unit.fetch(self._position(row), bounds)

    def _arrived(self, k: Int, depth: Int) -> Iterator[ir.Value]:
        words = types.lanes(self._run * self._dtype.size // _WORD, types.integer(32))
        for row, codes in zip(self._rows, self._codes, strict=True):
            given: dict[Expression, ir.Value] = {self._widening.codes: codes.lanes()}
            for read, units in self._blocked.items():
                unit = units[max(x for x in units if x <= row)]
                given[read] = unit.lanes(self._own[self._inner] + (k if self._inner == "k" else 0))
            yield vector.bitcast(
                words, computed(self._tile, self._widening.value, self._run, given)
            )

    def _element(self, position: Position, exists: Int) -> ir.Value:
        inside = {axis: exists.select(x, 0) for axis, x in position.items()}
        return self._widener.run(inside, "k", 1, None, False)

    def _bounds(self, k: Int, depth: Int) -> _Bounds:
        last_k = depth.at_most(self._panel.sizes["k"]) - 1
        return _Bounds(k, {self._panel.axis: self._extent - 1, "k": last_k})

    def _units_of(self, read: Access) -> dict[int, "_Blocked"]:
        """A read's units, by the first of the thread's rows that each serves. Those in one block
        share one."""
        rows, side = self._rows, side_of(read, self._outer)
        if side == WHOLE:
            rows = rows[:1]
        elif starts_on_blocks(self._tile, read, self._outer):
            rows = rows[:: max(1, side // rows.step)]
        return {row: _Blocked(self._tile, read, self._inner, self._run) for row in rows}


class _Codes:
    """A unit's codes. Unless it `is_aligned`, they are cut from the words around them."""

    window: View

    def __init__(self, codes: Access, axis: str, run: int, is_aligned: bool) -> None:
        self._axis, self._bits = axis, codes.operand.dtype.bits
        self._bytes = run * self._bits // 8
        self._run, self._count = run, -(-self._bytes // _WORD)
        self._shift = None if is_aligned and self._bytes >= _WORD else IntVariable(0, 32)
        loaded = self._count + bool(self._shift)
        self._words = Variable(vectors.zeros(loaded, types.integer(32)))

    def fetch(self, first: Position, further: Int) -> None:
        """Start the loads. The factor has so many `further` codes after the first."""
        source, word = self.window.at(first), types.integer(32)
        if not self._shift:
            self._words.set(source.load(types.lanes(self._count, word), self._bytes))
            return
        skipped = source.address(32) & _WORD - 1
        shift = skipped * 8
        if self._bits < 8:
            shift += (self.window.picks[self._axis].row(first[self._axis]).to(32) & 1) * self._bits
        # Each word holds a wanted code, so its page is mapped.
        last = (shift + further.at_most(self._run - 1) * self._bits) // 32 * _WORD
        places = (source + (last.at_most(i * _WORD) - skipped) for i in range(self._count + 1))
        self._words.set(vectors.from_lanes([x.load(word, _WORD) for x in places]))
        self._shift.set(shift)

    def lanes(self) -> ir.Value:
        words = self._words.get()
        if self._shift:
            each = [vectors.lane(words, i) for i in range(self._count + 1)]
            shift = self._shift.get().value
            words = vectors.from_lanes(
                [llvm.intr_fshr(each[i + 1], each[i], shift) for i in range(self._count)]
            )
        bytes_ = vector.bitcast(types.lanes(self._count * _WORD, types.integer(8)), words)
        bytes_ = vectors.lanes_of(bytes_, range(self._bytes))
        return bytes_ if self._bits == 8 else unpacked(bytes_)


class _Blocked:
    """A unit's scales or zero points: one for each piece that is no longer than a block. If a piece
    may start inside a block, it has its last element's too."""

    window: View

    def __init__(self, tile: Scope, read: Access, axis: str, run: int) -> None:
        self._axis, self._side = axis, side_of(read, axis)
        self._piece = min(self._side or run, run)
        self._straddles = self._side > 1 and not starts_on_blocks(tile, read, axis)
        ends = (0, self._piece - 1) if self._straddles else (0,)
        blank = vectors.zeros(1, types.held(read.operand.dtype))
        self._held = [{x + y: Variable(blank) for y in ends} for x in range(0, run, self._piece)]

    def fetch(self, first: Position, bounds: _Bounds) -> None:
        for step, held in (x for piece in self._held for x in piece.items()):
            place = bounds.nearest(first | {self._axis: first[self._axis] + step})
            held.set(self.window.load(self.window.at(place), 1))

    def lanes(self, start: Int) -> ir.Value:
        """A lane for each element of the unit with this `start` along its axis."""
        pieces = []
        for piece in self._held:
            first, *last = (vectors.lanes_of(x.get(), [0] * self._piece) for x in piece.values())
            if last:
                passed = self.window.picks[self._axis].row(start + min(piece)) % self._side
                is_first = vectors.first_lanes(self._side - passed.to(32), self._piece)
                first = arith.select(is_first, first, last[0])
            pieces.append(first)
        return vectors.concatenate(pieces)
