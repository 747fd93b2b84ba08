"""A kernel's launch description, and the routes among kernels, as C."""

from collections.abc import Iterable, Iterator, Mapping

from gemmgen.bundles.c.names import comment, string
from gemmgen.bundles.c.slots import MEMORY, WORKSPACE_BYTES, Slots
from gemmgen.bundles.manifest import KernelEntry
from gemmgen.model import facts, fields, terms
from gemmgen.model.kernel import Interface, TensorMap
from gemmgen.model.selection import Routing
from gemmgen.model.terms import Size, fact

_SPELLINGS = {
    "*": "gg_times({}, {})",
    "least": "gg_least({}, {})",
    "most": "gg_most({}, {})",
    "select": "({} ? {} : {})",
}


def kernel(name: str, entry: KernelEntry, image: str, slots: Slots) -> Iterator[str]:
    """The C of one kernel's gg_kernel. `image` initializes the member that holds its binary."""
    interface = entry.interface
    launches = (
        f"{{{string(x.function.encode())}, {slots[x.grid]}, {x.threads}, {x.shared_bytes},"
        f" {int(x.starts_early)}}}"
        for x in interface.launches
    )
    yield comment(entry.config)
    yield from _fit(name, interface, slots)
    yield f"static gg_kernel {name} = {{"
    yield f"  .fit = {name}_fit, {image},"
    yield _array("launch", "gg_launch", launches)
    yield _array("field", "int", (slots[x.name] for x in interface.fields))
    if interface.tensor_maps:
        yield _array("map", "gg_map", (_tensor_map(x, slots) for x in interface.tensor_maps))
    yield "};"


def routes(name: str, routing: Routing, kernels: Mapping[int, str]) -> Iterator[str]:
    yield f"static const gg_route {name}[] = {{"
    for route in routing.routes:
        order = "".join(f"&{kernels[number]}, " for number in route.kernels)
        yield f"  {{{{{', '.join(map(str, route.up_to))}}}, (gg_kernel *const[]){{{order}0}}}},"
    yield "};"


def _fit(name: str, interface: Interface, slots: Slots) -> Iterator[str]:
    def spelled(term: Size) -> str:
        return terms.spelled(term, _SPELLINGS, slots.value)

    values = [*interface.derived, (WORKSPACE_BYTES, interface.workspace_bytes)]
    values.append((fields.WORKSPACE, fact(MEMORY) + fact(fields.REPACKED_BYTES)))
    values += [
        (fields.address(x), fact(MEMORY) + fact(fields.offset(x))) for x in interface.repacked
    ]
    yield f"static int {name}_fit(int64_t *v) {{"
    yield from (f"  if (!{spelled(x)}) return 0;" for x in interface.preconditions)
    yield from (f"  {slots.value(field)} = {spelled(term)};" for field, term in values)
    yield f"  return {slots.value(WORKSPACE_BYTES)} <= {slots.value(facts.LIMIT)};"
    yield "}"


def _array(member: str, element: str, values: Iterable[str]) -> str:
    listed = list(values)
    plural = "launches" if member == "launch" else f"{member}s"
    lines = "".join(f"    {value},\n" for value in listed)
    return f"  .{member}_count = {len(listed)}, .{plural} = (const {element}[]){{\n{lines}  }},"


def _tensor_map(layout: TensorMap, slots: Slots) -> str:
    extents = [slots[x] if isinstance(x, str) else -x for x in layout.extents]
    lists = extents, [slots[x] for x in layout.strides], layout.box
    elements = layout.element_bytes, int(layout.rounds_to_tf32)
    numbers = *elements, layout.swizzle_bytes, len(layout.box), slots[layout.address]
    parts = [*map(str, numbers), *("{" + ", ".join(map(str, x)) + "}" for x in lists)]
    return "{" + ", ".join(parts) + "}"
