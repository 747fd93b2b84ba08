"""The scheduler warp: walks the tiles, and queues them for the other roles."""

from collections.abc import Callable
from functools import reduce
from operator import or_

from gemmgen.dialects.control import IntVariable, repeat_while, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.hardware import CudaHardware
from gemmgen.targets.cuda.hopper.claims import Claims
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.tile_queue import Sender, Ticket
from gemmgen.targets.cuda.threads import Warp
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slice_walkers import make_slice_walker
from gemmgen.targets.parts.slices import Slice, own_steps
from gemmgen.targets.parts.walkers import Walker, WaveFiller, make_walker

_SMALL_PRIMES = (2, 3, 5, 7)


class _Rotation:
    """A worker's place in each wave. Were that fixed, and a problem's tiles a divisor of a wave,
    some workers would get all the short tiles at the edges."""

    def __init__(self, first: Int, wave: Int) -> None:
        self._first, self._wave = first, wave
        self._place, self._stride = IntVariable(first, 32), IntVariable(wave, 32)

    def after(self, number: Int) -> Int:
        """The worker's next tile. Its place moves by a stride with no small factor, but the second
        wave keeps the first's places, since a short call would wait for the search."""
        place, stride = self._place.get(), self._stride

        def has_a_small_factor() -> Int:
            return reduce(or_, ((stride.get() % x).equals(0) for x in _SMALL_PRIMES))

        with when(number > self._first):
            with repeat_while(has_a_small_factor):
                stride.set(stride.get() + 1)
            self._place.set((place + stride.get()) % self._wave)
        return number + (self._wave - place + self._place.get())


class Scheduler:
    def __init__(self, scope: Scope, layout: HopperLayout, shared: Pointer, warp: Warp) -> None:
        self._scope, self._layout, self._warp = scope, layout, warp
        self._ring, self._queue = layout.ring(shared), Sender(layout.queue(shared), warp)
        self._claims = Claims(layout.claims(shared), layout.cluster)
        self._position, self._parity = IntVariable(0, 32), IntVariable(0, 32)
        self._acquired = IntVariable(-1)

    def run(self, hardware: CudaHardware, meet: Callable[[], None]) -> None:
        """Queue all of the block's tiles. The first is found before this warp `meet`s those that
        set up the block, and before it waits for any launch that makes what that tile needs."""
        config, sharers = self._layout.config, Int.of(self._layout.cluster, 32)
        wave, first = threads.blocks() // sharers, threads.block() // sharers
        order = self._layout.order
        slices = make_slice_walker(self._scope, self._warp, order) if config.sliced else None
        walker, number = slices or self._walker(wave), IntVariable(first)
        rotation = _Rotation(first, wave)

        def start() -> None:
            with when(number.get().equals(first)):
                meet()
                if config.repacked or self._layout.table_maps:
                    hardware.wait_for_last_launch()

        with repeat_while(lambda: walker.seek(number.get())):
            tile = walker.tile(number.get())
            own = slices.slice(number.get()) if slices else None
            start()
            self._send(tile, own)
            if config.claims:
                hardware.wait_for_last_launch()
                number.set(self._claims.next(self._scope, self._warp, self._parity.get()) + wave)
                self._parity.set(self._parity.get() ^ 1)
            else:
                number.set(rotation.after(number.get()))
        start()
        for _ in range(self._layout.teams):
            self._queue.close(walker.covered())
        if config.claims:
            # With no tile at all, this launch could otherwise end before the one that it follows.
            hardware.wait_for_last_launch()

    def _walker(self, wave: Int) -> Walker:
        gather = self._scope.program.gather
        if self._layout.config.elastic and (gather is None or gather.uniform):
            return WaveFiller(self._scope, self._layout.order, wave)
        return make_walker(self._scope, self._warp, self._layout.order)

    def _send(self, tile: Scope, own: Slice | None) -> None:
        # This warp runs ahead of the others, so they never wait for a map's fence.
        # A prefetch here would stall the copies in flight.
        with when(tile.indices["p"] > self._acquired.get()):
            for box_map in self._layout.table_maps:
                box_map.acquire(tile)
        self._acquired.set(tile.indices["p"])
        _, steps = own_steps(tile, own)
        self._queue.send(Ticket(tile, self._position.get(), steps, own))
        steps += self._layout.input_steps
        self._position.set(self._ring.advance(self._position.get(), steps))
