"""What a plan remembers of its call, and how later calls are held to that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gemmgen import api
from gemmgen.arrays.array import CPU, NOWHERE, Layout
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls.bind import Call, bind
from gemmgen.calls.describe import Layouts
from gemmgen.calls.lookup import choose
from gemmgen.calls.machines import machine_like, machine_of
from gemmgen.calls.options import Settings
from gemmgen.calls.simplest import forms_in_order
from gemmgen.compiler.messages import Recipe
from gemmgen.model.config import Config
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.forks import cached_property
from gemmgen.model.formula import Formula, Index
from gemmgen.model.problem import Problem
from gemmgen.model.recorded import cached_unless_recorded
from gemmgen.model.roles import ARGUMENTS, Mode, argument_name, numbered, positional_names, role_of
from gemmgen.sketches.extents import Values
from gemmgen.sketches.of_call import sketch_of
from gemmgen.sketches.sketch import Matrices, Sketch, count_letter
from gemmgen.targets.chip import chip_named
from gemmgen.targets.heuristics.choose import Machine, candidates

MODES: dict[Callable[..., Any], Mode] = {
    api.gemm: "strided",
    api.gemm_array: "array",
    api.gemm_grouped: "grouped",
    api.gemm_ragged: "ragged",
}

Described = Layout | TableLayout | DType


@dataclass(frozen=True)
class PlannedCall:
    """A call with no arrays, and the configuration chosen for it on a machine.

    Where sizes are ranges, `config` and `problem` are for the largest. That is in the form that it
    runs in. Edited IR may depend on positions, so it always gets the call as it is `given`.
    """

    sketch: Sketch
    machine: Machine
    problem: Problem
    config: Config
    edited_ir: str | None = None
    stream: Any = None
    """The caller's own object, whose handle would otherwise outlive it."""
    check: bool = False

    @staticmethod
    def of(sketch: Sketch, machine: Machine, **rest: Any) -> "PlannedCall":
        pinned, limit = sketch.settings.config, sketch.settings.max_workspace
        problem = sketch.problem({})
        if rest.get("edited_ir") is None:
            problem = forms_in_order(problem, machine, pinned, limit)[0]
        return PlannedCall(
            sketch, machine, problem, choose(problem, machine, pinned, limit), **rest
        )

    @cached_property
    def given(self) -> Problem:
        return self.sketch.problem({})

    def forms(self, given: Problem, machine: Machine) -> list[Problem]:
        """The forms in which a call may run, the best first."""
        if self.edited_ir is not None:
            return [given]
        return forms_in_order(given, machine, self.sketch.settings.config, self.max_workspace)

    def edited(self, text: str) -> "PlannedCall":
        config = self.config
        if self.problem.fold:
            legal = candidates(self.given, self.machine, self.max_workspace)
            config = next((x for x in legal if str(x) == self.sketch.settings.config), legal[0])
        return replace(self, problem=self.given, config=config, edited_ir=text)

    @property
    def max_workspace(self) -> int | None:
        return self.sketch.settings.max_workspace

    @property
    def follows_the_default(self) -> bool:
        """Whether its kernels are those that an ordinary call would get."""
        return self.edited_ir is None and self.sketch.settings.config is None

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.problem.spec, self.config, self.machine.chip.name, self.edited_ir)

    def recipe_for(self, stage: str) -> Recipe:
        """The recipe that shows a stage. Edits are made in linalg, so that is never folded."""
        spec = (self.given if stage == "linalg" else self.problem).spec
        return Recipe(spec, self.config, self.machine.chip.name, self.edited_ir)

    def bind(self, arrays: Sequence[Any], options: Mapping[str, Any], dry: bool = False) -> Call:
        """A later call, with what it leaves out as planned. One that differs more is refused."""
        kept, planned = self._changeable, self.sketch.settings
        given = {**kept, **{name: _like(kept.get(name), x) for name, x in options.items()}}
        call = bind_in_order(self.sketch.mode, arrays, given, dry, planned)
        for name in planned.__struct_fields__ if call.settings != planned else ():
            if (now := getattr(call.settings, name)) != (before := getattr(planned, name)):
                now, before = (x if isinstance(x, Formula) else repr(x) for x in (now, before))
                raise ArgumentError(f"{name} is {now}, but was planned as {before}")
        self._check_layouts(call.layouts)
        return call

    @cached_property
    def _changeable(self) -> dict[str, Any]:
        """The planned values of the options that hold no array, and that a call may change."""
        settings, numbers = (
            self.sketch.settings,
            {x: y.value for x, y in self.sketch.numbers.items()},
        )

        def by_output(values: Sequence[Any]) -> Any:
            return tuple(values) if settings.returns_tuple else values[0]

        options = {"stream": self.stream, "check": self.check}
        options["out_dtype"] = by_output([x.dtype for x in self.problem.spec.outputs])
        extras = [Index.__members__.get(name, numbers.get(name)) for name in settings.extras]
        options["extras"] = None if None in extras else tuple(extras)
        for role in ARGUMENTS.values():
            name = role.name
            if role.one_for_each == "output":
                each = [numbers.get(numbered(name, i)) for i in range(settings.outputs)]
                options[role.argument] = by_output(each)
            elif role.one_for_each == "call" and name in numbers:
                options[role.argument] = numbers[name]
        return options

    @cached_property
    def _check_layouts(self) -> Callable[[Layouts], None]:
        return cached_unless_recorded(64)(partial(_check_layouts, self.sketch))


def planned_call(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    target: str | None,
    options: Mapping[str, Any],
) -> PlannedCall:
    if not callable(function) or function not in MODES:
        names = ", ".join(f"gemmgen.{known.__name__}" for known in MODES)
        raise ArgumentTypeError(f"the function to plan is {function!r}; it must be one of {names}")
    call = bind_in_order(MODES[function], arrays, options, dry=True)
    if target is None:
        machine = machine_of(CPU if call.device == NOWHERE else call.device)
    else:
        machine = machine_like(chip_named(target))
    stream = options.get("stream")
    return PlannedCall.of(sketch_of(call), machine, stream=stream, check=call.may_wait)


def bind_in_order(
    mode: Mode,
    arrays: Sequence[Any],
    options: Mapping[str, Any],
    dry: bool,
    kept: Settings | None = None,
) -> Call:
    """Binds arguments as Python would, so the later arrays may be among the options."""
    names = positional_names(mode)
    if len(arrays) > len(names):
        raise ArgumentTypeError(
            f"{len(arrays)} arrays were given; the call takes {', '.join(names)}"
        )
    rest = dict(options)
    named = dict(zip(names, arrays, strict=False))
    named |= {name: rest.pop(name, None) for name in (*names[len(arrays) :], "out")}
    return bind(mode, named, rest, dry, kept)


def _like(kept: Any, given: Any) -> Any:
    """A scalar in the type of the one that was planned, where that spares another kernel.

    An integer may stand for a float, and a bool for either.
    """
    if type(kept) is type(given) is tuple and len(kept) == len(given):
        return tuple(map(_like, kept, given))
    if type(kept) is int and type(given) is bool:
        return int(given)
    is_small_integer = isinstance(given, int) and abs(given) < 2**63
    return float(given) if isinstance(kept, float) and is_small_integer else given


def _check_layouts(sketch: Sketch, layouts: Layouts) -> None:
    given = dict(layouts)
    planned = dict(sketch.layouts(_ranged_sizes(sketch, given)))
    for name in {**planned, **given}:
        before, now = planned.get(name), given.get(name)
        if before is None or isinstance(before, DType):
            is_alike = type(now) is type(before)
        else:
            is_alike = before == now or before.matches(now)
        if not is_alike:
            raise ArgumentError(
                f"{argument_name(name)} is {_shown(now)}, but was planned as {_shown(before)}"
            )


def _ranged_sizes(sketch: Sketch, given: Mapping[str, Described]) -> Values:
    """The size in each range. Those that differ within a table are checked, and left open."""
    ranges, chosen = sketch.ranges, dict[str, int | None]()
    for operand in sketch.operands:
        if not isinstance(operand, Matrices) or role_of(operand.name).part_of:
            continue
        layout, count = given.get(operand.name), count_letter(operand.name, sketch.sizes)
        if isinstance(layout, TableLayout):
            sizes = [layout.problems, *map(layout.elements, range(len(layout.shape)))]
        else:
            sizes = [None, *layout.shape] if isinstance(layout, Layout) else []
        for letter, size in zip((count, *operand.shape), sizes, strict=False):
            if letter not in ranges or (size is None and isinstance(layout, Layout)):
                continue
            values = np.unique(size).tolist() if isinstance(size, np.ndarray) else [size]
            for value in (x for x in values if x is not None and not _is_in(x, ranges[letter])):
                raise ArgumentError(
                    f"{argument_name(operand.name)} is {_shown(layout)}, but {value} is not"
                    f" in the planned {ranges[letter]}"
                )
            chosen.setdefault(letter, values[0] if len(values) == 1 else None)
    return chosen


def _is_in(size: int, sizes: range) -> bool:
    """Whether the size is in the range. `in` would search all of it for a Recorded size."""
    return sizes.start <= size < sizes.stop and not (size - sizes.start) % sizes.step


def _shown(layout: Described | None) -> str:
    if layout is None:
        return "None"
    return "a number" if isinstance(layout, DType) else layout.outline()
