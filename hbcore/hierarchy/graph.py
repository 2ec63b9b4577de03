"""The nodes of a hierarchy, and which of their values are known."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hbcore._checks import hint, listing
from hbcore.hierarchy.expression import Expression
from hbcore.hierarchy.nodes import Known, Node, Part
from hbcore.hierarchy.replay import as_recorded


class Graph:
    """What the algorithms read of a model. `Hierarchy` adds the methods that state it and call them."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._defined: dict[str, Expression] = {}
        self._data: dict[Part, np.ndarray] = {}
        self._given: dict[Part, np.ndarray] = {}

    @property
    def names(self) -> tuple[str, ...]:
        """Of the nodes, in the order in which they were added."""
        return tuple(self._nodes)

    @property
    def n_obs(self) -> int:
        """How many values are observed."""
        return sum(values.size for values in self._data.values())

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            raise ValueError(f"no node {name!r} among {listing(self.names)}{hint(name, self.names)}")
        return self._nodes[name]

    @property
    def _known(self) -> dict[Part, np.ndarray]:
        return self._data | self._given

    def _parts(self) -> list[Part]:
        return [part for node in self._nodes.values() for part in node.parts]

    def _free(self) -> list[Node]:
        """The nodes that are at least partly unknown."""
        known = self._known
        return [node for node in self._nodes.values() if node.parts[0] not in known]

    def _quantities(self) -> dict[str, Expression]:
        """The defined quantities, as they are recorded."""
        return dict(zip(self._defined, as_recorded(list(self._defined.values()), self._nodes.values()), strict=True))

    def _latent(self, names: Iterable[str | Node]) -> list[Node]:
        """In the model's order."""
        wanted = {self[name.name if isinstance(name, Node) else name].name for name in names}
        if fixed := wanted.difference(node.name for node in self._free() if not node.observed):
            raise ValueError(f"{listing(sorted(fixed))} is observed or given; name only latent nodes")
        return [node for node in self._nodes.values() if node.name in wanted]

    def _values(self, values: Mapping[str, Any], nodes: Sequence[Node]) -> Known | None:
        """The unknown entries of exactly these nodes, or None if some are outside their support."""
        names = [node.name for node in nodes]
        if extra := [name for name in values if name not in names]:
            raise ValueError(
                f"{extra[0]!r} is not among the nodes to give values, {listing(names)}{hint(extra[0], names)}"
            )
        if lacking := [name for name in names if name not in values]:
            raise ValueError(f"a value is needed for {listing(lacking)}")
        arrays = {node: node.checked_value(values[node.name]) for node in nodes}
        if any(node.outside_support(array).any() for node, array in arrays.items()):
            return None
        return {
            node.parts[0]: array[node.missing] if node.observed else array.ravel() for node, array in arrays.items()
        }
