"""Repeats a recorded function of integers, as one compiled function that branches as it did."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from gemmgen.model.recorded import Decision, Name, Recorded, Step, recording, settled

Result = TypeVar("Result")
Inputs = Sequence[Sequence[int]]

# Few, since each new recording compiles all of them again.
_MOST_RECORDINGS = 128


class _Path(NamedTuple):
    """One recording, in which only the inputs at the `changing` places were no constants."""

    changing: frozenset[tuple[int, int]]
    steps: dict[Name, Step]
    decisions: list[Decision]
    result: Any


class Decisions(Generic[Result]):
    """A function of integers, known from recordings of its calls.

    `run(inputs)` gives the result, or None if no recording decided as these inputs do. They are
    tuples of integers, of the same lengths each time.

    An integer that has always been as in the `first` inputs is taken for a constant, since most
    programs change only one size. That leaves little to compute.
    """

    def __init__(self, first: Inputs) -> None:
        self._first, self._paths = first, list[_Path]()
        self.run: Callable[[Inputs], Result | None] = lambda inputs: None

    def record(self, function: Callable[..., Result], inputs: Inputs) -> None:
        """Runs `function` on recorded inputs, and adds its path to `run`.

        `function` decides by its inputs alone, and returns integers in tuples and flat dicts.
        """
        if self.run(inputs) is not None:
            return
        paths = self._paths
        places = {(i, j): x for i, each in enumerate(inputs) for j, x in enumerate(each)}
        changed = frozenset((i, j) for (i, j), x in places.items() if x != self._first[i][j])
        changing = changed.union(*(x.changing for x in paths[:1]))
        named = [[Recorded(f"x{i}_{j}", x) for j, x in enumerate(y)] for i, y in enumerate(inputs)]
        with recording() as record:
            settled(tuple([named[i][j] for i, j in places if (i, j) not in changing]))
            given = (
                tuple([x if (i, j) in changing else x.value for j, x in enumerate(each)])
                for i, each in enumerate(named)
            )
            result = function(*given)
        steps = {x.name: step for step, x in record.steps.items()}
        paths = [x for x in paths[: _MOST_RECORDINGS - 1] if x.changing == changing]
        self._paths = paths = [_Path(changing, steps, [*record.decisions], result), *paths]
        self.run = _Writer(paths).function(named)


class _Writer:
    """Writes paths as one function. A step is written only where it is first needed."""

    def __init__(self, paths: Sequence[_Path]) -> None:
        self._paths, self._steps = paths, {x: y for path in paths for x, y in path.steps.items()}
        self._objects: dict[str, Any] = {"new": tuple.__new__}

    def function(self, inputs: Sequence[Sequence[Recorded]]) -> Callable[[Inputs], Any]:
        names = [f"[{', '.join(x.name for x in each)}]" for each in inputs]
        head = "def run(inputs):", f"[{', '.join(names)}] = inputs"
        exec("\n ".join([*head, *self._lines(self._paths, 0, set())]), self._objects)
        return self._objects["run"]  # type: ignore[no-any-return]

    def _lines(self, paths: Sequence[_Path], place: int, known: set[Name]) -> Iterator[str]:
        """The code of paths that agree on their decisions before `place`. The newest is first."""
        while place < len(paths[0].decisions):
            names = paths[0].decisions[place].names
            branches = defaultdict[Hashable, list[_Path]](list)
            for path in paths:
                if place < len(path.decisions) and path.decisions[place].names == names:
                    branches[path.decisions[place].outcome].append(path)
            # The fullest branch is not indented, which keeps the depth far below Python's limit.
            *others, usual = sorted(branches, key=lambda x: len(branches[x]))
            paths, place = branches[usual], place + 1
            # A condition is seldom needed twice, and in place it is one instruction with its jump.
            is_condition = all(isinstance(x, bool) for x in branches) and names[0] not in known
            step = self._steps.get(names[0]) if is_condition else None
            tested = [self._expression(step)] if step else names
            yield from self._computed(step.operands if step else names, known)
            yield f"if not {self._test(tested, usual)}:"
            for outcome in others:
                yield f" if {self._test(tested, outcome)}:"
                yield from (f"  {x}" for x in self._lines(branches[outcome], place, set(known)))
            yield " return None"
        needed: list[Name] = []
        returned = self._spelled(paths[0].result, needed)
        yield from self._computed(needed, known)
        yield f"return {returned}"

    def _test(self, names: Sequence[Name], outcome: Any) -> str:
        if isinstance(outcome, bool):
            return f"({'not ' * (not outcome)}({names[0]}))"
        if len(names) == 1:
            return f"{names[0]} == {self._object(outcome[0])}"
        return f"({', '.join(names)}) == {self._object(outcome)}"

    def _computed(self, names: Sequence[Name | int], known: set[Name]) -> Iterator[str]:
        for name in names:
            if isinstance(name, Name) and name in self._steps and name not in known:
                known.add(name)
                yield from self._computed(self._steps[name].operands, known)
                yield f"{name} = {self._expression(self._steps[name])}"

    def _expression(self, step: Step) -> str:
        function, operands = step
        if isinstance(function, str):
            return function.format(*operands)
        return f"{self._object(function)}({', '.join(map(str, operands))})"

    def _spelled(self, value: Any, needed: list[Name]) -> str:
        before = len(needed)
        if isinstance(value, Recorded):
            needed.append(value.name)
            return value.name
        if isinstance(value, dict):
            # Copying a dict is far quicker than building it.
            changing = {x: y for x, y in value.items() if isinstance(y, Recorded)}
            entries = "".join(f", {x!r}: {self._spelled(y, needed)}" for x, y in changing.items())
            text = f"{{**{self._object(value | dict.fromkeys(changing, 0))}{entries}}}"
        elif isinstance(value, tuple):
            text = f"({''.join(f'{self._spelled(x, needed)}, ' for x in value)})"
            text = text if type(value) is tuple else f"new({self._object(type(value))}, {text})"
        return text if len(needed) > before else self._object(value)

    def _object(self, value: object) -> str:
        self._objects[f"o{id(value)}"] = value
        return f"o{id(value)}"
