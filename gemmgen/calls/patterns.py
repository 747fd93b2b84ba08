"""Sorts a call's arguments by how a warm call must treat them.

Each step of a warm call costs a part of a microsecond, and a launch about five, so loops and calls
are few, here and in the modules that replay.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from operator import attrgetter, itemgetter
from string import digits
from typing import Any, NamedTuple, get_args

import numpy as np

from gemmgen.arrays.libraries import is_array
from gemmgen.arrays.pointers import Pointers, table_of
from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.taken import Taken
from gemmgen.calls.options import Settings, stream_handle
from gemmgen.model.config import Config
from gemmgen.model.configuration import current
from gemmgen.model.formula import Index
from gemmgen.model.quantization import scales_of, zeros_of
from gemmgen.model.roles import ARGUMENTS, ROLES, argument_name, index_of, numbered
from gemmgen.tracing.tracer import Trace, trace

Values = tuple[Any, ...]
Selector = Callable[[Values], Values]

# The types of values that cannot change. `out_dtype`'s values cannot either.
_CONSTANTS = (type(None), int, np.integer, str, Index, Trace, *get_args(Config))
_NUMBERS = (int, float, complex, np.integer, np.floating)
_OPERANDS = {argument: role.name for argument, role in ARGUMENTS.items()}
_FORMATS = {Taken: attrgetter("axis"), Quantized: attrgetter("block", "element", "packed_axis")}


class Places(NamedTuple):
    """Some of a call's values, and the operands that they are."""

    names: list[str]
    of: Selector


class Pattern(NamedTuple):
    """Calls whose arguments have the same names and types.

    A replay serves those whose `constants` are equal: the values that cannot change, and for each
    epilogue, stream and Pointers what it now stands for. Only the `arrays` and the `numbers` may
    differ. The `composites` are taken or Quantized, and have their parts among all those.
    """

    constants: Selector
    arrays: Places
    numbers: Places
    pointers: Places
    composites: Places


def flattened(given: Values, options: Mapping[str, Any]) -> tuple[Values, Values]:
    """The values, with those of tuples spread out, and the kinds that tell their Pattern and the
    process's settings. Then come the source and the index of each that is taken, and last the
    parts of each Quantized."""
    values = (*given, *options.values())
    kinds = (current(), *options, *map(type, values))
    if tuple in kinds:
        groups = [x if type(x) is tuple else (x,) for x in values]
        values = tuple([x for group in groups for x in group])
        kinds = (*kinds, *map(len, groups), *map(type, values))
    return with_their_parts(values, kinds)


def with_their_parts(values: Values, kinds: Values) -> tuple[Values, Values]:
    """The values and the kinds, with the parts of each Taken and then each Quantized added."""
    if Taken in kinds:
        parts = [part for x in values if type(x) is Taken for part in (x.source, x.index)]
        values, kinds = (*values, *parts), (*kinds, *map(type, parts))
    if Quantized in kinds:
        for x in values:
            if type(x) is Quantized:
                values += (codes := x.values), (scales := x.scales), (zeros := x.zeros)
                kinds += type(codes), type(scales), type(zeros)
    return values, kinds


def pattern_of(
    positional: Sequence[str], given: Values, options: Mapping[str, Any], settings: Settings
) -> Pattern | None:
    """A call's Pattern, or None if some argument could change unseen."""
    values, arguments = flattened(given, options)[0], [*positional[: len(given)], *options]
    names = list(_operand_names(arguments, (*given, *options.values())))
    whole = [name for name, x in zip(names, values, strict=False) if type(x) is Taken]
    names += [part for name in whole for part in (name, index_of(name))]
    whole = [name for name, x in zip(names, values, strict=False) if type(x) is Quantized]
    names += [part for name in whole for part in (name, scales_of(name), zeros_of(name))]
    plain, arrays, numbers, pointers, composites = (list[int]() for _ in range(5))
    readers: list[tuple[int, Callable[[Any], object]]] = []
    for place, (name, value) in enumerate(zip(names, values, strict=True)):
        if isinstance(value, _NUMBERS) and name.rstrip(digits) in ROLES:
            numbers.append(place)
        elif isinstance(value, _CONSTANTS) or name.startswith("out_dtype"):
            plain.append(place)
        elif is_array(value):
            arrays.append(place)
        elif isinstance(value, Pointers):
            pointers.append(place)
            readers.append((place, partial(_serial, argument_name(name))))
        elif type(value) in _FORMATS:
            # A later one of the same name is a source, and the outermost must come last.
            composites.insert(0, place)
            readers.append((place, _FORMATS[type(value)]))
        elif name == "stream":
            readers.append((place, stream_handle))
        elif name == "epilogue":
            count = settings.products + len(settings.extras)
            readers.append((place, partial(_traced, count)))
        else:
            return None
    select = selector(plain)

    def constants(values: Values) -> Values:
        return *select(values), *[read(values[place]) for place, read in readers]

    def with_one_reader(values: Values) -> Values:
        return *select(values), read_one(values[place_of_one])

    if len(readers) == 1:
        (place_of_one, read_one), constants = readers[0], with_one_reader
    kinds = (
        Places([names[i] for i in x], selector(x)) for x in (arrays, numbers, pointers, composites)
    )
    return Pattern(constants if readers else select, *kinds)


def selector(places: Sequence[int]) -> Selector:
    """What takes a tuple of these places. An itemgetter of one place would give no tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def with_arrays(values: Values, arrays: Sequence[Any]) -> Values:
    """The values, with other arrays in place of those that `flattened` would give."""
    others = iter(arrays)
    flat = [next(others) if is_array(x) else x for x in flattened(values, {})[0]]
    for kind, count in ((Quantized, 3), (Taken, 2)):
        for place in reversed([i for i, x in enumerate(flat) if type(x) is kind]):
            old, parts, flat = flat[place], flat[-count:], flat[:-count]
            flat[place] = (
                Taken(parts[0], parts[1], old.axis) if kind is Taken else old.with_parts(*parts)
            )
    each = iter(flat)
    return tuple(tuple(islice(each, len(x))) if type(x) is tuple else next(each) for x in values)


def _traced(arguments: int, epilogue: Any) -> Trace:
    """An epilogue's Trace. Only calling the function shows what it now does."""
    return epilogue if type(epilogue) is Trace else trace(epilogue, arguments)


def _serial(name: str, pointers: Pointers) -> int:
    return table_of(name, pointers).serial


def _operand_names(arguments: Sequence[str], values: Values) -> Iterator[str]:
    for argument, value in zip(arguments, values, strict=True):
        count = len(value) if type(value) is tuple else 1
        yield from (numbered(_OPERANDS.get(argument, argument), i) for i in range(count))
