import subprocess
import sys
from itertools import combinations

import networkx as nx
import numpy as np
import pytest

import hbcore as hb
from hbcore import graphical as gm
from hbcore.graphical.structure import perfect_parents
from tests.oracles.graphical import all_graphs, joint, random_network


def independent(table, a, b, given):
    p = table.sum(axis=tuple(set(range(table.ndim)) - {a, b, *given}), keepdims=True)
    apart = p.sum(axis=a, keepdims=True) * p.sum(axis=b, keepdims=True)
    return np.allclose(p * p.sum(axis=(a, b), keepdims=True), apart, rtol=1e-11, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_separation_is_independence_in_a_generic_distribution(seed):
    rng = np.random.default_rng(seed)
    parents, tables = random_network(rng, 5, most_parents=2)
    graph = nx.gnm_random_graph(5, 5, seed=seed)
    factors = [x for edge in [*graph.edges, *zip(range(5))] for x in (rng.random([2] * len(edge)), list(edge))]
    for model, table in [
        (gm.BayesianNetwork(parents, tables), joint(parents, tables)),
        (graph, np.einsum(*factors, list(range(5)))),
    ]:
        for a, b in combinations(range(5), 2):
            rest = set(range(5)) - {a, b}
            for given in (c for k in range(4) for c in combinations(rest, k)):
                assert gm.separated(model, a, b, given) == independent(table, a, b, given)
            assert (b in gm.markov_blanket(model, a)) != independent(table, a, b, rest)


def test_moral_graph_and_cliques():
    graph = nx.DiGraph([("a", "c"), ("b", "c"), ("c", "d")])
    assert gm.moral_graph(graph).has_edge("a", "b")
    assert gm.cliques(graph) == [("a", "c", "b"), ("c", "d")]
    assert gm.is_decomposable(graph)
    assert not gm.is_decomposable([(0, 1), (1, 2), (2, 3), (3, 0)])
    assert gm.markov_blanket(nx.grid_2d_graph(2, 2), (0, 0)) == {(0, 1), (1, 0)}
    assert gm.separated({"a": ["b"], "b": ["c"], "z": []}, "a", ["c", "z"], given="b")


def test_822_graphs_on_five_nodes_are_decomposable():
    count = 0
    for edges in all_graphs(range(5)):
        graph = nx.empty_graph(5)
        graph.add_edges_from(edges)
        found = perfect_parents(nx.to_numpy_array(graph, dtype=bool)) is not None
        assert found == nx.is_chordal(graph)
        count += found
    assert count == 822


def test_models_give_their_graphs():
    assert gm.separated(gm.LogLinear(np.ones((2, 2, 2)), [[0, 1], [1, 2]]), 0, 2, given=1)
    assert gm.cliques(gm.GaussianGraph.from_covariance(np.eye(3), 9, [(0, 2)])) == [(0, 2), (1,)]
    assert gm.markov_blanket(gm.Ising(nx.path_graph("abc")), "b") == {"a", "c"}


def test_the_graph_of_a_hierarchy():
    h = hb.Hierarchy()
    alpha, beta = h.add("alpha", hb.Exponential(1)), h.add("beta", hb.Gamma(0.1, 1))
    theta = h.add("theta", hb.Gamma(alpha, beta), size=3)
    h.observe("failures", hb.Poisson(2 * theta), [1, np.nan, 4])
    h.add("apart", hb.Normal(0, 1))
    assert set(gm.as_networkx(h).edges) == {("alpha", "theta"), ("beta", "theta"), ("theta", "failures")}
    assert gm.separated(h, "alpha", "beta")
    assert not gm.separated(h, alpha, beta, given="failures")
    assert gm.separated(h, [alpha, beta], "failures", given=theta)
    assert gm.markov_blanket(h, "alpha") == {"beta", "theta"}
    assert gm.cliques(h) == [("alpha", "beta", "theta"), ("theta", "failures"), ("apart",)]


def test_bad_queries():
    with pytest.raises(ValueError, match=r"cycle, . -> . -> . -> "):
        gm.separated(nx.cycle_graph(3, nx.DiGraph), 0, 1)
    with pytest.raises(ValueError, match="no node 'rian'; did you mean 'rain'"):
        gm.markov_blanket([("rain", "wet")], "rian")
    with pytest.raises(ValueError, match="overlap"):
        gm.separated([(0, 1)], 0, 1, given=1)
    with pytest.raises(TypeError, match="graph must be"):
        gm.cliques(3)


def test_only_the_queries_need_networkx():
    script = """
import sys
sys.modules["networkx"] = None
from hbcore import graphical as gm
assert gm.LogLinear([[1, 2], [3, 4]], [[0], [1]]).fit().df == 1
assert gm.BayesianNetwork({}, {"a": [0.25, 0.75]}).probability({"a": 1}) == 0.75
gm.cliques([(0, 1)])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=hb.__path__[0] + "/..")
    assert done.stderr.strip().endswith('needs networkx: pip install "networkx>=3.3"')
