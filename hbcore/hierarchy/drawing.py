"""Pictures of a hierarchy's graph. Shaded nodes are observed or given."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any

from hbcore._extras import optional
from hbcore.hierarchy.nodes import Node


def _label(node: Node) -> str:
    return f"{node.name}{list(node.shape) or ''}\n{node.kind}"


def _edges(nodes: Sequence[Node]) -> list[tuple[str, str]]:
    return [(parent, node.name) for node in nodes for parent in node.parents]


def to_dot(nodes: Sequence[Node], shaded: Set[str]) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    lines = [
        f"{quoted(node.name)} [label={quoted(_label(node))}{', style=filled' * (node.name in shaded)}]"
        for node in nodes
    ]
    lines += [f"{quoted(parent)} -> {quoted(child)}" for parent, child in _edges(nodes)]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _places(nodes: Sequence[Node]) -> Mapping[str, tuple[float, float]]:
    """Each node lies one row above its highest child."""
    height = dict.fromkeys((node.name for node in nodes), 0)
    for parent, child in reversed(_edges(nodes)):
        height[parent] = max(height[parent], height[child] + 1)
    rows = defaultdict(list)
    for name, row in height.items():
        rows[row].append(name)
    return {
        name: ((i + 0.5) / len(names), (row + 0.5) / len(rows))
        for row, names in rows.items()
        for i, name in enumerate(names)
    }


def draw(nodes: Sequence[Node], shaded: Set[str], ax: Any) -> Any:
    if ax is None:
        ax = optional("matplotlib.pyplot", "drawing a hierarchy").subplots()[1]
    places, boxes = _places(nodes), {}
    for node in nodes:
        box = {"boxstyle": "round,pad=0.5", "facecolor": "0.85" if node.name in shaded else "white"}
        boxes[node.name] = ax.text(
            *places[node.name], _label(node), ha="center", va="center", bbox=box, parse_math=False
        ).get_bbox_patch()
    for parent, child in _edges(nodes):
        arrow = {"arrowstyle": "-|>", "color": "black", "patchA": boxes[parent], "patchB": boxes[child]}
        ax.annotate("", places[child], places[parent], arrowprops=arrow, zorder=4)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    ax.set_axis_off()
    return ax
