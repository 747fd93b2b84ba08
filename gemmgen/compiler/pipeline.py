"""The stages in order, each computed from the one before."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec
from iree.compiler import ir

from gemmgen.compiler import frontend
from gemmgen.compiler.messages import Recipe, Stage
from gemmgen.model import fields
from gemmgen.model.errors import ArgumentError, UnsupportedError
from gemmgen.model.kernel import Interface, Kernel
from gemmgen.model.sorting import Sorting
from gemmgen.passes import schedules
from gemmgen.passes.bounds import Reach, reach_of
from gemmgen.passes.check_linalg import check_edit, check_structure
from gemmgen.passes.narrow_sums import narrow_sums
from gemmgen.passes.plain_ops import make_plain
from gemmgen.passes.read_program import read_program
from gemmgen.passes.reductions import absorb_reductions
from gemmgen.passes.simplify_sums import simplify_sums
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.backend import backend_for
from gemmgen.targets.chip import chip_named
from gemmgen.targets.families import sizing
from gemmgen.targets.parts import wide_sums


def compile_kernel(recipe: Recipe) -> Kernel:
    backend = backend_for(recipe.target, recipe.packaging)
    with _context():
        module, reach = _linalg(recipe)
        *_, (_, vector) = _shared_stages(module, recipe)
        lowered = backend.lower(_program(vector, reach), recipe.config)
        binary = backend.binary(lowered.module)
    return Kernel(recipe.target, binary, _sized(lowered.interface, recipe, reach))


def compile_sorting(kind: Sorting) -> Kernel:
    """The kernel that sorts. It has no arithmetic to state, so it starts at the `target` stage."""
    backend = backend_for(kind.target)
    with _context():
        lowered = backend.lower_sorting(kind)
        return Kernel(kind.target, backend.binary(lowered.module), lowered.interface)


def stage_text(recipe: Recipe, wanted: Stage) -> str:
    if wanted == "linalg" and recipe.edited_ir is not None:
        return recipe.edited_ir
    backend = backend_for(recipe.target)
    with _context():
        linalg, reach = _linalg(recipe)
        for stage, module in _shared_stages(linalg, recipe):
            if stage == wanted:
                return _printed(module)
        lowered = backend.lower(_program(module, reach), recipe.config).module
        return _printed(lowered) if wanted == "target" else backend.listing(lowered, wanted)


def _linalg(recipe: Recipe) -> tuple[ir.Module, Reach]:
    module = frontend.build(recipe.spec)
    if recipe.edited_ir is None:
        return module, Reach((), ())
    module = _edited(recipe.edited_ir, module)
    reach = reach_of(module)
    make_plain(module)
    return module, reach


def _program(vector: ir.Module, reach: Reach) -> TileProgram:
    guards = tuple(x.holds for x in reach.bounds if x.differs_by_problem)
    program = replace(read_program(vector), guards=guards)
    factors = (x for product in program.products for x in product.factors)
    if program.is_joined and (guards or any("k" in x.trimmed for x in factors)):
        raise UnsupportedError(
            "with segments, edited IR cannot slice along k, or by a problem's own sizes"
        )
    return program


def _sized(interface: Interface, recipe: Recipe, reach: Reach) -> Interface:
    conditions, derived = sizing(
        recipe.spec, recipe.config, chip_named(recipe.target), reach.depths
    )
    conditions += [x.precondition for x in reach.bounds]
    return msgspec.structs.replace(
        interface,
        preconditions=(*interface.preconditions, *dict.fromkeys(conditions)),
        derived=tuple({fields.REPACKED_BYTES: 0, **derived, **dict(interface.derived)}.items()),
    )


def _shared_stages(module: ir.Module, recipe: Recipe) -> Iterator[tuple[Stage, ir.Module]]:
    yield "linalg", module
    absorb_reductions(module)
    schedules.tile(module, recipe.config.tile)
    yield "tiled", module
    schedules.vectorize(module, recipe.config.tile)
    simplify_sums(module)
    if wide_sums.are_narrowed(recipe.spec, recipe.config):
        narrow_sums(module)
    yield "vector", module


def _edited(text: str, original: ir.Module) -> ir.Module:
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError as error:
        fault = error.error_diagnostics[0]
        raise ArgumentError(
            f"the edited IR is invalid: {fault.location}: {fault.message}"
        ) from None
    check_structure(module)
    check_edit(module, original)
    return module


def _printed(module: ir.Module) -> str:
    return str(module.operation.get_asm(use_name_loc_as_prefix=True))


@contextmanager
def _context() -> Iterator[None]:
    with ir.Context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        # With threads, a verifier error can hang the parser.
        context.enable_multithreading(False)
        yield
