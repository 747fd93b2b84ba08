"""Plans: a kernel chosen and compiled ahead of its calls, and the IR it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import msgspec

from gemmgen import api
from gemmgen.arrays.array import CPU, NOWHERE, Device, Layout
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls.bind import Call, bind
from gemmgen.calls.kept_options import kept_options, with_given
from gemmgen.calls.launch import Prepared, choose, launch, machine_of, prepare
from gemmgen.calls.names import argument_name
from gemmgen.calls.operands import Scalar
from gemmgen.calls.options import Settings
from gemmgen.compiler import client
from gemmgen.compiler.messages import Recipe
from gemmgen.explain import explanation
from gemmgen.model.config import Config
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Mode
from gemmgen.runtime.cards import card
from gemmgen.targets.chip import Chip, CpuChip, chip_named, runs_on_host
from gemmgen.targets.choose import Machine, candidates

_MODES: dict[Callable[..., Any], Mode] = {
    api.gemm: "strided",
    api.gemm_array: "array",
    api.gemm_grouped: "grouped",
    api.gemm_ragged: "ragged",
}
_PLANNED_SETTINGS = (
    "activation",
    "gate",
    "epilogue",
    "conj_a",
    "conj_b",
    "batch_axis",
    "compute",
    "config",
    "max_workspace",
)


def plan(
    function: Callable[..., Any], /, *arrays: Any, target: str | None = None, **options: Any
) -> Plan:
    """Choose and compile the kernel for `function(*arrays, **options)`, and run nothing.

    The target defaults to the arrays' device, or for Placeholders to this host's CPU.
    """
    return Plan(outline(function, arrays, target, options))


@dataclass(frozen=True)
class Outline:
    """All that a plan remembers of its call. It holds no array."""

    recipe: Recipe
    problem: Problem
    machine: Machine
    settings: Settings
    layouts: Mapping[str, Layout | TableLayout | DType]
    numbers: Mapping[str, complex]


def outline(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    target: str | None,
    options: Mapping[str, Any],
) -> Outline:
    if not callable(function) or function not in _MODES:
        names = ", ".join(f"gemmgen.{known.__name__}" for known in _MODES)
        raise ArgumentTypeError(f"the function to plan is {function!r}; it must be one of {names}")
    call = _bind(_MODES[function], arrays, options, dry=True)
    machine = _machine_for(call, target)
    config = choose(call.problem, machine, call.settings.config, call.settings.max_workspace)
    layouts = {name: x.layout for name, x in call.operands.items()}
    numbers = {name: x.value for name, x in call.operands.items() if isinstance(x, Scalar)}
    recipe = Recipe(call.problem.spec, config, machine.chip.name)
    return Outline(recipe, call.problem, machine, call.settings, layouts, numbers)


class Plan:
    """A compiled call. Make one with `gemmgen.plan`."""

    def __init__(self, planned: Outline) -> None:
        self._planned = planned
        limit = planned.settings.max_workspace
        self._first = prepare(planned.recipe, planned.problem, planned.machine, limit)
        self._prepared = lru_cache(maxsize=64)(partial(_prepare, planned))
        self._options = kept_options(planned.problem.spec, planned.settings, planned.numbers)

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        """Every array again, with the same shapes and strides. Scalars and stream may change."""
        given = with_given(self._options, options)
        call = _bind(self._planned.problem.spec.mode, arrays, given, dry=False)
        self._check_same(call)
        if not call.problem.is_empty:
            launch(call, self._prepared(call.problem, self._machine(call)))
        return call.result

    @property
    def config(self) -> Config:
        return self._planned.recipe.config

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that each call takes."""
        return self._first.workspace_bytes

    def candidates(self) -> list[Config]:
        """The values that `config=` may take for this problem, the likely fastest first."""
        planned = self._planned
        return candidates(planned.problem, planned.machine, planned.settings.max_workspace)

    def explain(self) -> str:
        """The problem, the launches, and each candidate's estimate. The wording may change."""
        planned, limit = self._planned, self._planned.settings.max_workspace
        return explanation(planned.problem, planned.machine, self.config, self._first, limit)

    def ir(self, stage: str = "linalg") -> str:
        """The kernel at a stage: linalg, tiled, vector, target, llvm or asm."""
        return client.stage_text(self._planned.recipe, stage)

    def with_ir(self, text: str) -> Plan:
        """A plan whose kernel is compiled from an edited copy of `ir("linalg")`."""
        if not isinstance(text, str):
            raise ArgumentTypeError(
                f"text is a {type(text).__name__}; it must be a str of linalg IR"
            )
        edited = text.removeprefix("\N{BYTE ORDER MARK}")
        recipe = msgspec.structs.replace(self._planned.recipe, edited_ir=edited)
        return Plan(replace(self._planned, recipe=recipe))

    def __repr__(self) -> str:
        spec, target = self._planned.recipe.spec, self._planned.recipe.target
        return f"<Plan: {spec.mode} {spec['a'].dtype} for {target}, {self.config}>"

    def _check_same(self, call: Call) -> None:
        planned = self._planned
        for name in _PLANNED_SETTINGS:
            before, now = getattr(planned.settings, name), getattr(call.settings, name)
            if before != now:
                raise ArgumentError(f"{name} is {now!r}, but was planned as {before!r}")
        for name in {**planned.layouts, **call.operands}:
            before, given = planned.layouts.get(name), call.operands.get(name)
            now = None if given is None else given.layout
            if not _is_alike(before, now):
                raise ArgumentError(
                    f"{argument_name(name)} is {_shown(now)}, but was planned as {_shown(before)}"
                )
        if (now_extras := call.problem.spec.extras) != planned.problem.spec.extras:
            raise ArgumentError(
                f"extras is {now_extras}, but was planned as {planned.problem.spec.extras}"
            )

    def _machine(self, call: Call) -> Machine:
        chip, machine = self._planned.machine.chip, machine_of(call.device)
        if not _runs(chip, call.device):
            raise ArgumentError(
                f"a is on {call.device} ({machine.chip.name}), but the plan is for {chip.name}"
            )
        return machine._replace(chip=chip)


def _runs(planned: Chip, device: Device) -> bool:
    if isinstance(planned, CpuChip):
        return device == CPU and runs_on_host(planned)
    return device.is_card and planned.runs_on(card(device).architecture)


def _prepare(planned: Outline, problem: Problem, machine: Machine) -> Prepared:
    """Another alignment may rule out the planned configuration. Its nearest is then taken.

    A fraction in place of an integer may call for another Spec.
    """
    limit, recipe = planned.settings.max_workspace, planned.recipe
    legal = candidates(problem, machine, limit)
    config = max(
        legal,
        key=lambda x: (
            x == recipe.config,
            (type(x), x.tile) == (type(recipe.config), recipe.config.tile),
        ),
    )
    return prepare(
        msgspec.structs.replace(recipe, spec=problem.spec, config=config), problem, machine, limit
    )


def _bind(mode: Mode, arrays: Sequence[Any], options: Mapping[str, Any], dry: bool) -> Call:
    names = ("a", "b", "offsets", "c") if mode == "ragged" else ("a", "b", "c")
    if len(arrays) > len(names):
        raise ArgumentTypeError(
            f"{len(arrays)} arrays were given; the call takes {', '.join(names)}"
        )
    rest = dict(options)
    named = dict(zip(names, arrays, strict=False))
    named |= {name: rest.pop(name, None) for name in names[len(arrays) :]}
    return bind(mode, named, rest.pop("out", None), rest, dry)


def _machine_for(call: Call, target: str | None) -> Machine:
    if target is None:
        return machine_of(CPU if call.device == NOWHERE else call.device)
    chip = chip_named(target)
    if isinstance(chip, CpuChip):
        return machine_of(CPU)._replace(chip=chip)
    return Machine(chip, chip.multiprocessors)


def _is_alike(before: Layout | TableLayout | DType | None, now: object) -> bool:
    if before is None or isinstance(before, DType):
        return type(now) is type(before)
    return before == now or before.matches(now)


def _shown(layout: Layout | TableLayout | DType | None) -> str:
    if layout is None:
        return "None"
    return "a number" if isinstance(layout, DType) else layout.outline()
