"""A vector holds one element of several problems."""

from collections.abc import Sequence

from iree.compiler import ir

from gemmgen.dialects import vectors
from gemmgen.dialects.values import Int
from gemmgen.model.config import TinyCpuConfig
from gemmgen.passes.tile_program import Access, Position, Sums, Uniform
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.tiny.emitter import Emitter
from gemmgen.targets.parts.epilogue import Leaf, evaluate
from gemmgen.targets.parts.scope import Scope


class AlongTheBatch(Emitter):
    def __init__(self, problems: Sequence[Scope], chip: CpuChip, config: TinyCpuConfig) -> None:
        super().__init__(problems[0], chip, 1)
        program, self._problems = self._program, problems
        written = [write.access for write in program.writes]
        self._views = {
            access: [
                x.at({"k": Int.of(0)}).window(access)
                for x in problems[: 1 if self._is_adjacent(access, config) else None]
            ]
            for access in (*program.factors("m"), *program.factors("n"), *program.reads, *written)
        }

    @staticmethod
    def _is_adjacent(access: Access, config: TinyCpuConfig) -> bool:
        return access.operand.name in config.adjacent and access.is_plain

    def _lanes(self, columns: int) -> int:
        return len(self._problems)

    def _down(self, access: Access, row: Int, k: Int, lanes: int) -> ir.Value:
        return self._widened(self._load(access, {self._program.down: row, "k": k}), access)

    def _across(self, access: Access, column: Int, columns: int, k: Int) -> ir.Value:
        return self._widened(self._load(access, {self._program.across: column, "k": k}), access)

    def _load(self, access: Access, position: dict[str, Int]) -> ir.Value:
        views = self._views[access]
        each = len(self._problems) // len(views)
        return vectors.concatenate([x.load(x.at(position), each) for x in views])

    def _finish(self, row: Int, column: Int, columns: int, sums: Sequence[ir.Value]) -> None:
        position = {self._program.down: row, self._program.across: column}
        lanes = len(self._problems)

        def value_of(leaf: Leaf) -> ir.Value:
            match leaf:
                case Sums(number):
                    return sums[number]
                case Uniform(value):
                    return vectors.from_lanes([x.scalar(value) for x in self._problems])
                case Position(axis):
                    return vectors.splat(position.get(axis, Int.of(0)).as_index(), lanes)
                case Access():
                    return self._load(leaf, position)

        for write, values in zip(
            self._program.writes, evaluate(self._program, lanes, value_of), strict=True
        ):
            views = self._views[write.access]
            each = lanes // len(views)
            for i, view in enumerate(views):
                view.store(
                    view.at(position), vectors.lanes_of(values, range(i * each, (i + 1) * each))
                )
