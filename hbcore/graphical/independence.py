"""What a graph says about conditional independence.

A graph is a networkx graph, a model of this package, a `Hierarchy`, or undirected edges or a dict of neighbours.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from hbcore._checks import hint
from hbcore._extras import optional
from hbcore.graphical.structure import checked_edges, topological_order


def _networkx() -> Any:
    return optional("networkx", "a query on a graph")


def as_networkx(graph: Any) -> Any:
    """A new `Graph`, or a `DiGraph` with arrows from parents to children."""
    nx = _networkx()
    if isinstance(graph, nx.Graph):
        result = (nx.DiGraph if graph.is_directed() else nx.Graph)(graph)
    elif hasattr(graph, "observe"):  # a Hierarchy, which need not be imported
        result = nx.DiGraph({name: graph[name].parents for name in graph.names}).reverse()
    elif hasattr(graph, "parents"):
        result = nx.DiGraph(dict(graph.parents)).reverse()
    elif isinstance(graph, Mapping):
        result = nx.Graph(dict(graph))
    else:
        result = nx.Graph()
        result.add_nodes_from(getattr(graph, "names", ()))
        result.add_edges_from(checked_edges(getattr(graph, "edges", graph)))
    if result.is_directed():
        topological_order(result.pred)
    else:
        checked_edges(result.edges)
    return result


def _nodes(graph: Any, nodes: Any) -> set[Hashable]:
    """One node or several. A hierarchy's node stands for its name."""
    several = isinstance(nodes, Iterable) and not (
        isinstance(nodes, str) or hasattr(nodes, "parents") or nodes in graph
    )
    chosen = {node.name if hasattr(node, "parents") else node for node in (nodes if several else [nodes])}
    for node in chosen.difference(graph):
        raise ValueError(f"the graph has no node {node!r}{hint(node, map(str, graph))}")
    return chosen


def separated(graph: Any, first: Any, second: Any, given: Any = ()) -> bool:
    """Whether the graph makes `first` independent of `second` given the others: d-separation, if it is directed."""
    nx, graph = _networkx(), as_networkx(graph)
    a, b, c = (_nodes(graph, nodes) for nodes in (first, second, given))
    for node in (a & b) | (a & c) | (b & c):
        raise ValueError(f"{node!r} is in more than one of first, second and given; the three must not overlap")
    if graph.is_directed():
        return bool(nx.is_d_separator(graph, a, b, c))
    graph.remove_nodes_from(c)
    return not any(part & a and part & b for part in nx.connected_components(graph))


def moral_graph(graph: Any) -> Any:
    """The undirected graph in which parents of one child are joined. An undirected graph is its own."""
    graph = as_networkx(graph)
    return _networkx().moral_graph(graph) if graph.is_directed() else graph


def markov_blanket(graph: Any, nodes: Any) -> set[Hashable]:
    """The nodes given which `nodes` are independent of all the rest."""
    graph = moral_graph(graph)
    return set(_networkx().node_boundary(graph, _nodes(graph, nodes)))


def cliques(graph: Any) -> list[tuple[Hashable, ...]]:
    """The maximal complete sets of the moral graph, in the order of its nodes."""
    graph = moral_graph(graph)
    nodes, nx = list(graph), _networkx()
    numbered = sorted(map(sorted, nx.find_cliques(nx.convert_node_labels_to_integers(graph))))
    return [tuple(nodes[i] for i in clique) for clique in numbered]


def is_decomposable(graph: Any) -> bool:
    """Whether every cycle of four or more nodes in the moral graph has a chord."""
    return bool(_networkx().is_chordal(moral_graph(graph)))
