"""PyYAML's safe loader, with limits on how far a small file can grow."""

from typing import Any, NamedTuple

import yaml

_MOST_LEVELS = 32
_MOST_ALIASED_VALUES = 250_000


class _Extent(NamedTuple):
    """A node's size once every alias in it is written out."""

    values: int
    levels: int


class LimitedLoader(yaml.SafeLoader):
    """Measures each node as it is composed, so that nothing too large is ever walked."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._level = self._aliased = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._check_levels(1, event.start_mark)
        self._level += 1
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._extent(node)
        elif node not in self._extents:
            raise _refusal(f"the anchor {event.anchor} holds itself", event.start_mark)
        else:
            self._check_levels(self._extents[node].levels, event.start_mark)
            self._aliased += self._extents[node].values
            if self._aliased > _MOST_ALIASED_VALUES:
                reason = f"aliases stand for more than {_MOST_ALIASED_VALUES} values"
                raise _refusal(reason, event.start_mark)
        return node

    def value_of(self, node: yaml.Node) -> Any:
        try:
            return self.construct_object(node, deep=True)
        except (ValueError, LookupError, AttributeError):
            # The library lets these through, for 2025-13-01 and for `!!bool maybe`.
            reason = "a value is not of the type that YAML takes it for"
            raise _refusal(reason, node.start_mark) from None

    def _check_levels(self, more: int, mark: Any) -> None:
        if self._level + more > _MOST_LEVELS:
            raise _refusal(f"lists and mappings nest more than {_MOST_LEVELS} deep", mark)

    def _extent(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":int") and ":" in node.value:
                reason = f"YAML takes {node.value} for a number in base 60; put a range in quotes"
                raise _refusal(reason, node.start_mark)
            return _Extent(1, 1)
        is_mapping = isinstance(node, yaml.MappingNode)
        held = [x for pair in node.value for x in pair] if is_mapping else node.value
        extents = [self._extents[x] for x in held]
        return _Extent(
            1 + sum(x.values for x in extents), 1 + max((x.levels for x in extents), default=0)
        )


def _refusal(reason: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=reason, problem_mark=mark)
