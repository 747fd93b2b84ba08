"""All that a plan remembers of its call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gemmgen import api
from gemmgen.arrays.array import CPU, NOWHERE
from gemmgen.calls.bind import Call, bind
from gemmgen.calls.lookup import choose
from gemmgen.calls.machines import machine_like, machine_of
from gemmgen.calls.names import array_names
from gemmgen.compiler.messages import Recipe
from gemmgen.model.config import Config
from gemmgen.model.errors import ArgumentTypeError
from gemmgen.model.forks import cached_property
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Mode
from gemmgen.sketches.of_call import sketch_of
from gemmgen.sketches.sketch import Sketch
from gemmgen.targets.chip import chip_named
from gemmgen.targets.heuristics.choose import Machine

MODES: dict[Callable[..., Any], Mode] = {
    api.gemm: "strided",
    api.gemm_array: "array",
    api.gemm_grouped: "grouped",
    api.gemm_ragged: "ragged",
}


@dataclass(frozen=True)
class Outline:
    """It holds no array. Where sizes are ranges, `config` and `problem` are for the largest."""

    sketch: Sketch
    machine: Machine
    config: Config
    edited_ir: str | None = None
    stream: Any = None
    """The caller's own object, whose handle would otherwise outlive it."""
    check: bool = False

    @staticmethod
    def of(sketch: Sketch, machine: Machine, **rest: Any) -> "Outline":
        config = choose(sketch.problem({}), machine, sketch.config, sketch.max_workspace)
        return Outline(sketch, machine, config, **rest)

    @cached_property
    def problem(self) -> Problem:
        return self.sketch.problem({})

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.problem.spec, self.config, self.machine.chip.name, self.edited_ir)


def outline(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    target: str | None,
    options: Mapping[str, Any],
) -> Outline:
    if not callable(function) or function not in MODES:
        names = ", ".join(f"gemmgen.{known.__name__}" for known in MODES)
        raise ArgumentTypeError(f"the function to plan is {function!r}; it must be one of {names}")
    call = bind_in_order(MODES[function], arrays, options, dry=True)
    if target is None:
        machine = machine_of(CPU if call.device == NOWHERE else call.device)
    else:
        machine = machine_like(chip_named(target))
    return Outline.of(
        sketch_of(call), machine, stream=options.get("stream"), check=call.settings.check
    )


def bind_in_order(mode: Mode, arrays: Sequence[Any], options: Mapping[str, Any], dry: bool) -> Call:
    names = array_names(mode)
    if len(arrays) > len(names):
        raise ArgumentTypeError(
            f"{len(arrays)} arrays were given; the call takes {', '.join(names)}"
        )
    rest = dict(options)
    named = dict(zip(names, arrays, strict=False))
    named |= {name: rest.pop(name, None) for name in names[len(arrays) :]}
    return bind(mode, named, rest.pop("out", None), rest, dry)
