"""The Plan: a compiled call, and the IR that it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from gemmgen import cache, log
from gemmgen.arrays.array import Device
from gemmgen.arrays.torch_private import hidden_from_dynamo
from gemmgen.calls.bind import Call
from gemmgen.calls.folding import forms_of
from gemmgen.calls.launch import launch
from gemmgen.calls.list_replays import ListReplays
from gemmgen.calls.lookup import add_planned, choose, held_for, usable_among
from gemmgen.calls.machines import machine_of, targets_of
from gemmgen.calls.prepared import Prepared, prepare
from gemmgen.calls.simplest import held_form
from gemmgen.compiler import client
from gemmgen.model.config import Config
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import Problem
from gemmgen.model.recorded import cached_unless_recorded
from gemmgen.model.roles import positional_names
from gemmgen.model.selection import Selection
from gemmgen.plans.explain import explanation, types_of
from gemmgen.plans.planned import PlannedCall, planned_call
from gemmgen.plans.selecting import wanted_for
from gemmgen.plans.tuning import tuned
from gemmgen.targets.chip import chip_named
from gemmgen.targets.heuristics.choose import Machine, candidates


@hidden_from_dynamo
def plan(
    function: Callable[..., Any], /, *arrays: Any, target: str | None = None, **options: Any
) -> Plan:
    """Choose and compile the kernel for `function(*arrays, **options)`, and run nothing.

    A plan over ranges of sizes also warms up ordinary calls: none within its ranges compiles.

    Args:
        function: `gemm`, `gemm_array`, `gemm_grouped` or `gemm_ragged`.
        arrays: Its arrays, or a `Placeholder` for any of them. None is kept.
        target: A chip, such as "sm_90a". The default is the arrays' device, or for Placeholders
            this host's CPU.
        options: The function's options, and `out`.

    Returns:
        A `Plan`.

    Example:
        >>> import numpy as np, gemmgen
        >>> a = np.ones((4, 4), np.float32)
        >>> doubled = gemmgen.plan(gemmgen.gemm, a, a, alpha=2)
        >>> float(doubled(a, a)[0, 0])
        8.0
    """
    return Plan(planned_call(function, arrays, target, options))


class Plan:
    """A compiled call. Make one with `gemmgen.plan` or `gemmgen.load`, and call it.

    Example:
        >>> import numpy as np, gemmgen
        >>> a = np.ones((4, 4), np.float32)
        >>> plan = gemmgen.plan(gemmgen.gemm, a, a, alpha=2)
        >>> plan.config in plan.candidates(), float(plan(a, a, alpha=3)[0, 0])
        (True, 12.0)
        >>> edited = plan.with_ir(plan.ir("linalg").replace("arith.mulf", "arith.addf"))
        >>> float(edited(a, a)[0, 0])
        6.0
    """

    def __init__(self, planned: PlannedCall, bundled: Sequence[Selection] = ()) -> None:
        self._planned, self._bundled, self._held = planned, bundled, bundled
        if planned.sketch.ranges and not bundled:
            wanted = wanted_for(planned, spares_kernels=False)
            compiled = cache.kernels_for(recipe for x in wanted for recipe in x.recipes)
            self._held = [x.held(compiled) for x in wanted]
            if planned.follows_the_default:
                for each, selection in zip(wanted, self._held, strict=True):
                    add_planned(selection, each.alignments, planned.max_workspace)
        own = [x for x in self._held if x.routing.target == planned.machine.chip.name]
        self._first = self._fitted(*held_form([planned.problem], own), planned.machine)
        self._prepared = cached_unless_recorded(64)(self._prepare)
        self._replays = ListReplays(
            positional_names(planned.sketch.mode), self._made, self._resolved
        )

    @hidden_from_dynamo
    def __call__(self, *arrays: Any, **options: Any) -> Any:
        """Run the call.

        Args:
            arrays: Every array again, with the planned shapes and strides.
            options: Those that hold arrays, and any scalar or `stream` that is to change.
        """
        return self._replays.run(arrays, options)

    @property
    def config(self) -> Config:
        """The configuration: the kernel's family, tile and parts."""
        return self._planned.config

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that each call takes."""
        return self._first.workspace_bytes

    def candidates(self) -> list[Config]:
        """The values that `config=` may take for this problem, the likely fastest first."""
        planned = self._planned
        return candidates(planned.problem, planned.machine, planned.max_workspace)

    def explain(self) -> str:
        """The problem, the launches, and each candidate's estimate. The wording may change."""
        return explanation(self._planned, self._first, self._held)

    def ir(self, stage: str = "linalg") -> str:
        """Return the kernel's text.

        Args:
            stage: "linalg", "tiled", "vector", "target", "llvm" or "asm".
        """
        return client.stage_text(self._planned.recipe_for(stage), stage)

    def with_ir(self, text: str) -> Plan:
        """Return a plan whose kernel is compiled from other IR.

        Args:
            text: An edited copy of `ir("linalg")`.
        """
        if not isinstance(text, str):
            raise ArgumentTypeError(
                f"text is a {type(text).__name__}; it must be a str of linalg IR"
            )
        return Plan(self._planned.edited(text.removeprefix("\N{BYTE ORDER MARK}")))

    def tune(self) -> Plan:
        """Time the candidates on scratch data, and return a plan with the fastest correct one.

        Later calls, plans and builds of this problem take that one too, unless the IR was edited.
        """
        return Plan(tuned(self._planned))

    def __deepcopy__(self, memo: object) -> Plan:
        """A plan never changes, and holds no array."""
        return self

    def __repr__(self) -> str:
        spec = self._planned.problem.spec
        return f"<Plan: {spec.mode} {types_of(spec)} for {', '.join(self._targets)}, {self.config}>"

    @property
    def _targets(self) -> list[str]:
        held = dict.fromkeys(x.routing.target for x in self._held)
        return list(held) or [self._planned.machine.chip.name]

    def _made(
        self, arrays: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[Call, Prepared | None]:
        call = self._planned.bind(arrays, options)
        if self._planned.edited_ir is None:
            log.note(call)
        if call.problem.is_empty:
            return call, None
        prepared = self._prepared(call.problem, call.device, machine_of(call.device))
        if prepared.unchecked:
            prepared.unchecked.check(call.operands, call.may_wait)
        launch(prepared, call.operands, call.device, call.library, call.stream)
        # The host's offsets may differ at the next call, and must then be checked again.
        return call, prepared if call.device.is_card or not prepared.unchecked else None

    def _resolved(
        self, arrays: Sequence[Any], options: Mapping[str, Any], device: Device
    ) -> tuple[Call, Prepared]:
        call = self._planned.bind(arrays, options, dry=True)
        return call, self._prepare(call.problem, device, machine_of(device))

    def _prepare(self, problem: Problem, device: Device, machine: Machine) -> Prepared:
        usable = [x for x in targets_of(device) if x in self._targets]
        if not usable:
            raise ArgumentError(
                f"a is on {device} ({machine.chip.name}),"
                f" but the plan is for {', '.join(self._targets)}"
            )
        machine = machine._replace(chip=chip_named(usable[0]))
        # A bundle's routes need no estimates.
        is_routed = self._bundled and self._planned.edited_ir is None
        forms = forms_of(problem) if is_routed else self._planned.forms(problem, machine)
        return self._fitted(*held_form(forms, usable_among(self._held, device)), machine)

    def _fitted(self, problem: Problem, held: Sequence[Selection], machine: Machine) -> Prepared:
        """The first held kernel that fits, or else the candidate nearest to the planned one.

        Another alignment may rule that out, and a fraction in place of an integer may call for
        another Spec.
        """
        planned, limit = self.config, self._planned.max_workspace
        is_usual = held and not self._bundled and self._planned.follows_the_default
        default = [str(choose(problem, machine, None, limit))] if is_usual else []
        if found := held_for(problem, machine, limit, held, default):
            return found
        config = max(
            candidates(problem, machine, limit),
            key=lambda x: (x == planned, (type(x), x.tile) == (type(planned), planned.tile)),
        )
        recipe = msgspec.structs.replace(
            self._planned.recipe, spec=problem.spec, config=config, target=machine.chip.name
        )
        return prepare(cache.kernel_for(recipe), problem, machine.capacity, limit)
