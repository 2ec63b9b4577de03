"""Neighbour graphs as labelled sparse matrices of weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .ids import complete_ids, examples, join, require


def is_matrix(graph: Any) -> bool:
    """Whether a graph is an adjacency matrix. As edges, a square table with a zero diagonal would be a rarity."""
    if not isinstance(graph, np.ndarray | pd.DataFrame) or graph.ndim != 2 or graph.shape[0] != graph.shape[1]:
        return bool(sparse.issparse(graph))
    return len(graph) > 3 or bool((np.asarray(graph).diagonal() == 0).all())


def edges_of(graph: Any) -> tuple[Any, Any, Any, Any]:
    """The nodes (None if only the edges name them), the two ends of each edge, and the weights."""
    if hasattr(graph, "is_directed"):  # networkx, which need not be imported
        if graph.is_directed() or graph.is_multigraph():
            raise ValueError("graph must be undirected, without parallel edges; convert it with networkx.Graph(graph)")
        nodes, edges = list(graph), list(graph.edges(data="weight", default=1.0))
    elif isinstance(graph, Mapping):
        nodes, edges = list(graph), [(node, other) for node, others in graph.items() for other in others]
    else:
        nodes, edges = None, graph
    if isinstance(edges, str) or not hasattr(edges, "__len__") or getattr(edges, "ndim", 1) not in (1, 2):
        raise TypeError(f"graph must be a networkx graph, a dict of neighbours or edges, not {type(graph).__name__}")
    table = pd.DataFrame(edges) if len(edges) else pd.DataFrame(np.empty((0, 2), int))
    if table.shape[1] not in (2, 3):
        raise ValueError("each edge must be (id, id) or (id, id, weight); a matrix of weights must be a square array")
    weights = table.iloc[:, 2].to_numpy(float) if table.shape[1] == 3 else np.ones(len(table))
    nodes = None if nodes is None else pd.Series(nodes)  # a node may be a tuple
    return nodes, table.iloc[:, 0], table.iloc[:, 1], weights


def adjacency_of(graph: Any, ids: Any) -> tuple[np.ndarray, Any]:
    """An edge may be listed in either direction, or in both with one weight."""
    nodes, first, second, weights = edges_of(graph)
    ends = join(complete_ids(first, "graph"), complete_ids(second, "graph"))
    if ids is None:
        labels = pd.unique(ends if nodes is None else join(complete_ids(nodes, "graph", distinct=True), ends))
    else:
        labels = complete_ids(ids, "ids", distinct=True)
    low, high = np.sort(require(labels, ends, "graph", "argument ids", "list every node").reshape(2, -1), axis=0)
    return labels, weight_matrix(labels, low, high, weights)


def weight_matrix(labels: np.ndarray, low: np.ndarray, high: np.ndarray, weights: np.ndarray) -> Any:
    """From the positions of each edge's ends, the lower first."""
    edges = pd.DataFrame({"low": low, "high": high, "weight": weights}).drop_duplicates()
    if len(clash := edges[edges.duplicated(["low", "high"])]):
        pair = labels[clash[["low", "high"]].to_numpy()[0]]
        raise ValueError(f"the edge between {examples(pair)} has two weights; keep one")
    upper = sparse.csr_array((edges["weight"], (edges["low"], edges["high"])), shape=(len(labels),) * 2)
    return upper + upper.T


def field_root(adjacency: Any, labels: np.ndarray, dependence: float) -> Any:
    """B with B'B = dependence (D - W) + (1 - dependence) I: a row for each edge, then one for each node."""
    if (loops := adjacency.diagonal() != 0).any():
        raise ValueError(f"a node cannot neighbour itself, as {examples(labels[loops])} does; remove those edges")
    edges = sparse.triu(adjacency, format="coo")
    if (negative := edges.data < 0).any():
        pair = labels[[edges.row[negative][0], edges.col[negative][0]]]
        raise ValueError(f"the edge between {examples(pair)} has a negative weight; weights must be at least 0")
    identity = sparse.eye_array(len(labels), format="csr")
    differences = (identity[edges.row] - identity[edges.col]) * np.sqrt(dependence * edges.data)[:, None]
    return sparse.vstack([differences, np.sqrt(1 - dependence) * identity], format="csr")
