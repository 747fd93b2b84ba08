"""The stages in order, each computed from the one before."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from iree.compiler import ir

from gemmgen.compiler import frontend
from gemmgen.compiler.messages import Recipe, Stage
from gemmgen.model import fields
from gemmgen.model.errors import ArgumentError
from gemmgen.model.kernel import Interface, Kernel
from gemmgen.passes import schedules
from gemmgen.passes.check_linalg import check_edit, check_structure
from gemmgen.passes.narrow_sums import narrow_sums
from gemmgen.passes.read_program import read_program
from gemmgen.passes.simplify_sums import simplify_sums
from gemmgen.targets import wide_sums
from gemmgen.targets.backend import backend_for
from gemmgen.targets.chip import chip_named
from gemmgen.targets.sizing import sizing


def compile_kernel(recipe: Recipe) -> Kernel:
    backend = backend_for(recipe.target, recipe.config, recipe.form)
    with _context():
        *_, (_, vector) = _shared_stages(recipe)
        lowered = backend.lower(read_program(vector))
        binary = backend.binary(lowered.module)
    return Kernel(recipe.target, binary, _sized(lowered.interface, recipe))


def stage_text(recipe: Recipe, wanted: Stage) -> str:
    if wanted == "linalg" and recipe.edited_ir is not None:
        return recipe.edited_ir
    backend = backend_for(recipe.target, recipe.config)
    with _context():
        for stage, module in _shared_stages(recipe):
            if stage == wanted:
                return _printed(module)
        lowered = backend.lower(read_program(module)).module
        return _printed(lowered) if wanted == "target" else backend.listing(lowered, wanted)


def _sized(interface: Interface, recipe: Recipe) -> Interface:
    conditions, derived = sizing(recipe.spec, recipe.config, chip_named(recipe.target))
    return msgspec.structs.replace(
        interface,
        preconditions=(*interface.preconditions, *dict.fromkeys(conditions)),
        derived=tuple({fields.REPACKED_BYTES: 0, **derived}.items()),
    )


def _shared_stages(recipe: Recipe) -> Iterator[tuple[Stage, ir.Module]]:
    module = frontend.build(recipe.spec)
    if recipe.edited_ir is not None:
        module = _edited(recipe.edited_ir, module)
    yield "linalg", module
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
