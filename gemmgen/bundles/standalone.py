"""Describes a strided CPU kernel as a module that iree-run-module can call."""

from itertools import pairwise
from math import prod

import msgspec

from gemmgen import cache
from gemmgen.arrays.array import blocks_in
from gemmgen.calls.prepared import prepare
from gemmgen.compiler.messages import Recipe
from gemmgen.model import fields
from gemmgen.model.config import CpuConfig
from gemmgen.model.dtypes import INTEGERS, NIBBLES, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.packaging import Buffer, Standalone
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Operand
from gemmgen.plans.planned import PlannedCall
from gemmgen.targets.cpu.atoms import ATOMS


def standalone_recipe(name: str, planned: PlannedCall) -> Recipe:
    problem, spec, config = planned.given, planned.given.spec, planned.config
    if spec.mode != "strided" or planned.sketch.ranges or problem.is_empty or not problem.k:
        raise ArgumentError(
            f"--vmfb takes a strided batch of fixed sizes above 0; {name} is not one"
        )
    if spec.has_indices or spec.has_reductions:
        raise ArgumentError(f"--vmfb takes no counts, take or reduction, but {name} has one")
    if isinstance(config, CpuConfig):
        # The module has one dispatch, and IREE's runtime does not ask Linux for AMX's registers.
        atom = "" if config.atom and ATOMS[config.atom].form == "tiles" else config.atom
        config = msgspec.structs.replace(config, sliced=False, atom=atom)
    recipe = msgspec.structs.replace(planned.recipe, config=config)
    prepared = prepare(cache.kernel_for(recipe), planned.problem, planned.machine.capacity, None)
    integers, reals = {x: int(y) for x, y in prepared.fields.items()}, dict[str, float]()
    for number, (value, _) in planned.sketch.numbers.items():
        if spec[number].dtype in INTEGERS:
            integers[number] = int(value.real)
        else:
            reals |= {number: float(value.real), fields.imaginary(number): float(value.imag)}
    arrays = [x for x in spec.operands if x.storage == "array"]
    written = [*spec.outputs, *spec.output_scales]
    packaging = Standalone(
        tuple(_buffer(problem, x) for x in arrays if x not in written),
        tuple(_buffer(problem, x) for x in written),
        tuple(integers.items()),
        tuple(reals.items()),
        prepared.workspace_bytes,
    )
    return msgspec.structs.replace(recipe, packaging=packaging)


def _buffer(problem: Problem, operand: Operand) -> Buffer:
    """An operand as a padded buffer, with its axes in the order of memory if they nest."""
    element, sizes = operand.dtype.size, problem.shape(operand.name)
    sizes = {x: blocks_in(size, operand.block_along(x)) for x, size in sizes.items()}
    moving = sorted((y, sizes[x]) for x, y in problem.strides(operand.name).items() if y)
    if any(stride < 0 or stride % element for stride, _ in moving):
        raise ArgumentError(
            f"--vmfb takes only strides of whole elements from 0 up, unlike {operand.name}'s"
        )
    moving = [(stride // element, size) for stride, size in moving] or [(1, 1)]
    steps = [1] * (moving[0][0] > 1) + [stride for stride, _ in moving] + [prod(moving[-1])]
    reach = sum(stride * (size - 1) for stride, size in moving) + 1
    nests = all(y % x == 0 and y >= x * size for (x, size), (y, _) in pairwise(moving))
    shape = [outer // inner for inner, outer in pairwise(steps)][::-1] if nests else [reach]
    dtype = DType.UINT8 if operand.dtype in (*NIBBLES, DType.E8M0) else operand.dtype
    return Buffer(operand.name, dtype, tuple(shape))
