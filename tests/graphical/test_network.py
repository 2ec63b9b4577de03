import pickle
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import hbcore as hb
from hbcore._native.graphical.elimination import eliminate
from hbcore.graphical import BayesianNetwork, network
from tests.oracles.graphical import joint, random_network


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_queries_match_enumeration(seed, pruned, monkeypatch):
    monkeypatch.setattr(network, "_FEW_CELLS", -(10**9) if pruned else 10**9)
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, 9))
    parents, tables = random_network(rng, n, most_parents=4, most_states=5, zeros=0.3 * (seed % 2))
    net, full = BayesianNetwork(parents, tables), joint(parents, tables)
    for _ in range(4):
        given = {int(v): int(rng.integers(full.shape[v])) for v in rng.permutation(n)[: rng.integers(4)]}
        table = full.copy()
        for v, state in given.items():
            np.moveaxis(table, v, 0)[np.arange(full.shape[v]) != state] = 0
        assert_allclose(net.probability(given), table.sum(), rtol=1e-12)
        if not table.any():
            for ask in (lambda g=given: net.marginals(g), lambda g=given: net.query(0, given=g)):
                with pytest.raises(ValueError, match="impossible"):
                    ask()
            continue
        table /= table.sum()
        for v, dist in net.marginals(given).items():
            assert_allclose(dist, np.einsum(table, range(n), [v]), atol=1e-13)
            assert_allclose(net.query(v, given=given), dist, atol=1e-13)
        nodes = rng.permutation(n)[:3].tolist()
        assert_allclose(net.query(*nodes, given=given), np.einsum(table, range(n), nodes).ravel(), atol=1e-13)


def test_evidence_of_probability_zero_is_an_error():
    net = BayesianNetwork({"b": ["a"], "c": []}, {"a": [1, 0], "b": [[1, 0], [0.5, 0.5]], "c": [0.5, 0.5]})
    assert (net.probability({"b": 1}), net.log_probability({"b": 1})) == (0, -np.inf)
    for ask in net.marginals, lambda given: net.query("a", given=given), lambda given: net.query("c", given=given):
        with pytest.raises(ValueError, match="impossible"):
            ask({"b": 1})


@pytest.mark.parametrize("seed", range(5))
def test_elimination_takes_the_least_weighted_fill(seed):
    graph, sizes = nx.gnm_random_graph(25, 60, seed=seed), np.random.default_rng(seed).integers(2, 6, 25).tolist()

    def fill(v):
        return sum(sizes[a] * sizes[b] for a, b in combinations(graph[v], 2) if not graph.has_edge(a, b))

    for v, near, _ in eliminate(sizes, list(graph.edges), most_tries=1):
        assert (sorted(near), fill(v)) == (sorted(graph[v]), min(map(fill, graph)))
        graph.add_edges_from(combinations(near, 2))
        graph.remove_node(v)
    assert not graph


def test_further_tries_find_valid_orders_with_fewer_cells():
    ratios = []
    for seed in range(10):
        graph, sizes = nx.gnm_random_graph(50, 130, seed=seed), [3] * 50
        first, best = (eliminate(sizes, list(graph.edges), most_tries=tries) for tries in (1, 64))
        ratios.append(sum(step[2] for step in best) / sum(step[2] for step in first))
        for v, near, cells in best:
            assert (sorted(near), cells) == (sorted(graph[v]), 3 ** (1 + len(near)))
            graph.add_edges_from(combinations(near, 2))
            graph.remove_node(v)
        assert not graph
    assert max(ratios) <= 1
    assert np.mean(ratios) < 0.9


def test_evidence_far_below_the_range_of_floats():
    """Either half of the evidence alone makes one state's weight underflow."""
    n, rows = 1001, [[0.9, 0.1], [0.1, 0.9]]
    net = BayesianNetwork({v: ["cause"] for v in range(n)}, {"cause": [0.5, 0.5]} | dict.fromkeys(range(n), rows))
    given = {v: int(v < 500) for v in range(n)}
    assert_allclose(net.query("cause", given=given), [0.9, 0.1], rtol=1e-9)
    assert_allclose(net.log_probability(given), 500 * np.log(0.09) + np.log(0.5), rtol=1e-12)


def test_evidence_of_subnormal_probability():
    net = BayesianNetwork({"b": "a"}, {"a": [1, 0], "b": [[1, 5e-324], [0, 1]]})
    assert net.query("a", given={"b": 1}).tolist() == [1, 0]


def test_a_huge_clique_is_refused_unless_the_query_avoids_it():
    parents = {pair: list(pair) for pair in combinations(range(45), 2)}
    net = BayesianNetwork(
        parents, dict.fromkeys(range(45), (0.5, 0.5)) | dict.fromkeys(parents, np.full((2, 2, 2), 0.5))
    )
    with pytest.raises(ValueError, match=r"a clique of 45 variables .* would take .* of memory"):
        net.marginals()
    assert_allclose(net.query(0, given={(0, 1): 1}), 0.5)
    assert_allclose(net.marginals(dict.fromkeys(range(40), 0))[44], 0.5)


def test_simulation_follows_the_joint_distribution():
    parents, tables = random_network(np.random.default_rng(3), 4, most_states=6, zeros=0.2)
    net, p = BayesianNetwork(parents, tables), joint(parents, tables)
    cases = net.simulate(100_000, rng=1)
    counts = hb.graphical.LogLinear(cases, [[0, 1, 2, 3]], counts=None).table
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], p[p > 0] * len(cases)).pvalue > 1e-4
    assert pickle.loads(pickle.dumps(net)).simulate(9, rng=2).equals(net.simulate(9, rng=2))


def test_complete_data_give_dirichlet_posteriors():
    data = pd.DataFrame({"a": list("xxyyy"), "b": [0, 1, 1, 1, 0]})
    fit = BayesianNetwork.learn(nx.DiGraph([("a", "b")]), data, prior_count=4)
    assert_allclose(fit.posterior["b"].alpha, [[2, 2], [2, 3]])
    assert_allclose(fit.network.query("a")["y"], 5 / 9)
    urn, evidence = np.ones((2, 2)), 0.0  # two joined nodes are one Pólya urn
    for cell in [(0, 0), (0, 1), (1, 1), (1, 1), (1, 0)]:
        evidence += np.log(urn[cell] / urn.sum())
        urn[cell] += 1
    assert_allclose(fit.log_evidence, evidence)
    plain = BayesianNetwork.learn([("a", "b")], data.assign(n=2), counts="n", prior_count=0)
    assert_allclose(plain.loglik, 2 * np.log([0.2, 0.2, 0.4, 0.4, 0.2]).sum())
    stated = BayesianNetwork.learn({"b": "a"}, data, states={"a": ["y", "x", "z"]}, prior_count={"a": 1, "b": [1, 3]})
    assert_allclose(stated.posterior["b"].alpha, [[2, 5], [2, 4], [1, 3]])


@pytest.mark.parametrize("prior_count", [0, 6])
def test_em_rises_to_the_optimum(prior_count):
    rng = np.random.default_rng(5)
    parents, shapes = {0: [], 1: [], 2: [1, 0]}, [(2,), (3,), (3, 2, 2)]
    truth = {v: rng.dirichlet(np.full(shape[-1], 8), shape[:-1]) for v, shape in enumerate(shapes)}
    data = BayesianNetwork(parents, truth).simulate(600, rng=1).astype(float).mask(rng.random((600, 3)) < 0.3)
    masks = [
        np.isnan(x)[:, None] | (x[:, None] == np.arange(k)) for x, k in zip(data.to_numpy().T, (2, 3, 2), strict=True)
    ]

    def objective(tables, prior_count):
        prior = sum(np.log(table).sum() * prior_count / table.size for table in tables.values())
        return np.log(np.einsum("abc,na,nb,nc->n", joint(parents, tables), *masks)).sum() + prior

    def unpack(theta):
        return {v: special.softmax(x.reshape(shapes[v]), axis=-1) for v, x in enumerate(np.split(theta, [2, 5]))}

    best = optimize.minimize(lambda theta: -objective(unpack(theta), prior_count), np.zeros(17))
    fit = BayesianNetwork.learn(parents, data, prior_count=prior_count)
    assert fit.converged
    assert np.diff(fit.history).min() > -1e-10
    assert_allclose(fit.history[-1], -best.fun, atol=1e-6)
    assert_allclose(fit.loglik, objective(fit.network.tables, 0))
    assert_allclose(fit.network.tables[2], unpack(best.x)[2], atol=1e-4)
    with pytest.raises(ValueError, match="not Dirichlet"):
        _ = fit.posterior
    with pytest.warns(hb.ConvergenceWarning, match="max_iterations"):
        assert not BayesianNetwork.learn(parents, data, max_iterations=2).converged


def test_hidden_classes_reach_the_highest_maximum_from_any_seed():
    """Single runs of EM often merge two of the classes, and end far below the likelihood of the true tables."""
    generator, parents = np.random.default_rng(0), {v: ["class"] for v in "abcdefgh"}
    tables = {v: np.where(generator.random((6, 1)) < 0.5, [0.95, 0.05], [0.05, 0.95]) for v in parents}
    truth = BayesianNetwork(parents, {"class": [0.4, 0.3, 0.1, 0.1, 0.05, 0.05]} | tables)
    data = truth.simulate(3000, rng=1).drop(columns="class")
    least = sum(n * truth.log_probability(dict(zip(data, row, strict=True))) for row, n in data.value_counts().items())
    for seed in range(6):
        assert BayesianNetwork.learn(parents, data, states={"class": 6}, tolerance=1e-3, rng=seed).loglik > least


def test_a_hidden_class_is_recovered():
    parents = {v: ["class"] for v in "abcde"}
    truth = BayesianNetwork(parents, {"class": [0.3, 0.7]} | dict.fromkeys("abcde", ((0.9, 0.1), (0.2, 0.8))))
    fit = BayesianNetwork.learn(
        parents, truth.simulate(20_000, rng=1).drop(columns="class"), states={"class": 2}, rng=1
    )
    assert_allclose(np.sort(fit.network.tables["class"]), [0.3, 0.7], atol=0.02)
    assert np.diff(fit.history).min() > -1e-9


@pytest.mark.parametrize(
    ("graph", "tables", "message"),
    [
        ({"a": ["b"], "b": ["a"]}, {"a": np.eye(2), "b": np.eye(2)}, "cycle, . -> . -> ."),
        ({"a": ["b"]}, {"a": np.eye(2)}, "no table for 'b'"),
        ({"a": ["b", "b"]}, {"a": np.eye(2), "b": [1, 0]}, "parent twice"),
        ({"a": ["b"]}, {"a": np.eye(3), "b": [1, 0]}, r"shape \(3, 3\)"),
        ({"a": ["b"]}, {"a": [1, 0], "b": [1, 0]}, "an axis for each"),
        ({}, {"a": [0.5, 0.6]}, "sum to 1"),
        ({}, {"a": [1.5, -0.5]}, "zero or positive"),
        ({}, {"a": [np.nan, 1]}, "finite"),
    ],
)
def test_bad_networks(graph, tables, message):
    with pytest.raises(ValueError, match=message):
        BayesianNetwork(graph, tables)


def test_bad_evidence():
    net = BayesianNetwork({}, {"rain": [0.5, 0.5]}, states={"rain": ["no", "yes"]})
    with pytest.raises(ValueError, match="no state 'Yes'; did you mean 'yes'"):
        net.marginals({"rain": "Yes"})
    with pytest.raises(ValueError, match="no node 'snow'"):
        net.query("snow")
    assert "no, yes" in repr(net)
