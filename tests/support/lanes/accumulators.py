"""Moves wgmma's accumulators out of LLVM's values and into memory.

To LLVM, a wgmma returns its results at once. On a GPU it names registers, and writes them at some
time before the wait. So each register, which is all the values that phis and wgmma's tied operands
join, becomes a word of a thread's array. Any other instruction loads it at the moment it runs, and
gets stale sums if that is too early.
"""

import re
from collections import defaultdict
from itertools import count

from tests.support.lanes.inline_ptx import REGISTERS, Wgmmas

_VALUE = r"%[\w.\-]+"
_EXTRACT = re.compile(rf" *({_VALUE}) = extractvalue \{{.*\}} ({_VALUE}), (\d+)")
_PHI = re.compile(rf" *({_VALUE}) = phi (float|i32) (.*)")
_INCOMING = re.compile(rf"\[ (.*?), ({_VALUE}) \]")
_LABEL = re.compile(r"([\w.\-]+):")
_TERMINATOR = re.compile(r" *(br|switch) ")


def with_accumulators_in_memory(text):
    """Return the module, with a call for each wgmma in place of its inline PTX."""
    functions = r"(?ms)^define [^\n]*\n.*?^}$"
    return re.sub(
        functions, lambda x: _Function(x[0]).text() if Wgmmas.are_in(x[0]) else x[0], text
    )


class _Function:
    def __init__(self, text):
        self._header, *self._lines = text.splitlines()
        self._names = (f"%accumulator{x}" for x in count())
        self._wgmmas = {x: Wgmmas(x) for x in self._lines if Wgmmas.are_in(x)}
        self._types, self._parents, self._numbers = {}, {}, {}
        self._definitions, self._inflows = set(), defaultdict(list)
        self._join_results()
        self._join_phis()
        for wgmmas in self._wgmmas.values():
            for i, value in enumerate(wgmmas.accumulators):
                if value in self._types:
                    self._join((wgmmas.name, i), value)

    def text(self):
        # The first block has no label. Its number follows that of the one parameter.
        body, tables, block = [], [], "%1"
        for line in self._lines:
            if label := _LABEL.match(line):
                block = f"%{label[1]}"
            if _TERMINATOR.match(line):
                body += [self._store(*x) for x in self._inflows[block]]
            if wgmmas := self._wgmmas.get(line):
                registers = [(wgmmas.name, i) for i in range(len(wgmmas.accumulators))]
                for register, value in zip(registers, wgmmas.accumulators, strict=True):
                    if value not in self._types:
                        body.append(self._store(register, wgmmas.type, value))
                calls, constants = wgmmas.translated(list(map(self._number, registers)))
                body, tables = body + calls, tables + constants
            elif line not in self._definitions:
                body += self._with_loads(line)
        room = f"{REGISTERS} = alloca [{len(self._numbers)} x i32]"
        return "\n".join([self._header, room, *body, *tables])

    def _join_results(self):
        by_name = {x.name: x for x in self._wgmmas.values()}
        for extract in filter(None, map(_EXTRACT.match, self._lines)):
            if wgmmas := by_name.get(extract[2]):
                self._types[extract[1]] = wgmmas.type
                self._definitions.add(extract.string)
                self._join(extract[1], (wgmmas.name, int(extract[3])))

    def _join_phis(self):
        """Any other value that flows into such a phi is stored as its block ends."""
        phis = {x: _INCOMING.findall(x[3]) for x in map(_PHI.match, self._lines) if x}
        joined = {}
        while found := [x for x in phis if any(value in self._types for value, _ in phis[x])]:
            self._types |= {phi[1]: phi[2] for phi in found}
            joined |= {phi: phis.pop(phi) for phi in found}
        for phi, incoming in joined.items():
            self._definitions.add(phi.string)
            for value, block in incoming:
                if value in self._types:
                    self._join(phi[1], value)
                else:
                    self._inflows[block].append((phi[1], phi[2], value))

    def _root(self, value):
        while value in self._parents:
            value = self._parents[value]
        return value

    def _join(self, one, other):
        if self._root(one) != self._root(other):
            self._parents[self._root(one)] = self._root(other)

    def _number(self, value):
        return self._numbers.setdefault(self._root(value), len(self._numbers))

    def _place(self, value):
        """Return a name for its address, and the instruction that defines that."""
        name = next(self._names)
        return name, f"{name} = getelementptr i32, ptr {REGISTERS}, i32 {self._number(value)}"

    def _store(self, register, type_, value):
        place, definition = self._place(register)
        return f"{definition}\nstore {type_} {value}, ptr {place}"

    def _with_loads(self, line):
        loads = []

        def loaded(value):
            if value[0] not in self._types:
                return value[0]
            (place, definition), name = self._place(value[0]), next(self._names)
            loads.extend([definition, f"{name} = load {self._types[value[0]]}, ptr {place}"])
            return name

        line = re.sub(_VALUE, loaded, line)
        return [*loads, line]
