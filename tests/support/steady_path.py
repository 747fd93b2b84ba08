"""The instructions that each step of an AMD kernel's k loop runs, read from its assembly."""

import heapq
import re

_MULTIPLIES = ("v_mfma", "v_wmma", "v_fma", "v_dual_fma")


def steady_path(assembly):
    """The shortest cycle through a buffer load that has the barrier and a multiplication. It starts
    with the barrier, so the loads come before the multiplications."""
    lines = [x.partition(";")[0].strip() for x in assembly.partition("\nmultiply:")[2].splitlines()]
    lines = [x for x in lines[: lines.index('.section\t.rodata,"a",@progbits')] if x]
    lines = [x for x in lines if x.endswith(":") or not x.startswith(".")]
    labels = {x[:-1]: i for i, x in enumerate(lines) if x.endswith(":")}

    def successors(i):
        name, *operands = lines[i].split()
        jumps = [labels[operands[0]]] if re.fullmatch(r"s_(branch|cbranch_\w+)", name) else []
        # A cycle that loads arguments or shuffles lanes has left the k loop, or its quick branch.
        if name.startswith(("s_load", "ds_bpermute")):
            return []
        return jumps + [i + 1] * (name not in ("s_branch", "s_endpgm") and i + 1 < len(lines))

    # Branches that exclude each other can both be skipped in the graph, but not in a run.
    wanted = ["s_barrier", _MULTIPLIES] + [("ds_write", "ds_store")] * (" lds" not in assembly)
    start = next(i for i, x in enumerate(lines) if x.startswith("buffer_load"))
    waiting, seen = [(0, (start,), frozenset())], set()
    while True:
        cost, path, found = heapq.heappop(waiting)
        if path[-1] == start and len(found) == len(wanted):
            cycle = [lines[i] for i in path[1:] if not lines[i].endswith(":")]
            barrier = next(i for i, x in enumerate(cycle) if x.startswith("s_barrier"))
            return cycle[barrier:] + cycle[:barrier]
        if (path[-1], found) not in seen:
            seen.add((path[-1], found))
            for i in successors(path[-1]):
                more = found | {x for x in wanted if lines[i].startswith(x)}
                heapq.heappush(waiting, (cost + (not lines[i].endswith(":")), (*path, i), more))


def others_for_each_multiplication(path):
    multiplications = sum(x.startswith(_MULTIPLIES) for x in path)
    return (len(path) - multiplications) / multiplications
