from itertools import product

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

from hbcore.graphical import Ising, Potts
from tests.oracles.calibration import assert_means


@pytest.mark.parametrize("states", [None, 2, 3, 4])
@pytest.mark.parametrize("seed", range(3))
def test_fields_match_enumeration(states, seed):
    rng = np.random.default_rng(seed)
    graph = nx.gnm_random_graph(6, 5 + 3 * seed, seed=seed)
    nx.set_edge_attributes(graph, {edge: rng.normal() for edge in graph.edges}, "weight")
    values = np.arange(states) if states else np.array([-1, 1])
    x, field = np.array(list(product(values, repeat=6))), rng.normal(0, 0.5, (6, states) if states else 6)
    if states:
        model = Potts(graph, states, 0.5, field)
        pairs, singles = [w * (x[:, a] == x[:, b]) for a, b, w in graph.edges(data="weight")], field[range(6), x].sum(1)
    else:
        model = Ising(graph, 0.5, field)
        pairs, singles = [w * x[:, a] * x[:, b] for a, b, w in graph.edges(data="weight")], x @ field
    energy = -0.5 * np.sum(pairs, axis=0) - singles
    p = special.softmax(-energy)
    marginals = np.einsum("k,kis->is", p, x[..., None] == values)
    assert_allclose(model.log_partition(), special.logsumexp(-energy))
    assert_allclose(model.marginals(), marginals)
    post = model.sample(8000, rng=seed)
    assert_means(
        post, {"energy": p @ energy} | ({"shares": marginals.mean(0)} if states else {"magnetisation": p @ x.mean(1)})
    )
    s = post["state"]
    found = {"marginals": 1.0 * (s[..., None] == values), "agree": 1.0 * (s[..., :1] == s[..., 1:])}
    assert_means(found, {"marginals": marginals, "agree": p @ (x[:, :1] == x[:, 1:])})


def test_a_long_cold_chain():
    assert_allclose(Ising(nx.path_graph(2000), 900).log_partition(), np.log(2) + 1999 * 900, rtol=1e-14)


def test_cold_chains_give_each_ordered_phase_its_weight():
    lattice = nx.grid_2d_graph(4, 4)
    ising, potts = Ising(lattice, 1.5, field=0.03), Potts(lattice, 3, 3.0, field=np.tile([0, 0.02, 0.05], (16, 1)))
    assert_means(ising.sample(2000, rng=1), {"magnetisation": ising.marginals().to_numpy().mean(axis=0) @ [-1, 1]})
    assert_means(potts.sample(2000, rng=1), {"shares": potts.marginals().to_numpy().mean(axis=0)})


def test_energy_of_a_lattice_is_onsagers():
    k = 0.3
    modulus = 2 * np.sinh(2 * k) / np.cosh(2 * k) ** 2
    per_site = -k / np.tanh(2 * k) * (1 + 2 / np.pi * (2 * np.tanh(2 * k) ** 2 - 1) * special.ellipk(modulus**2))
    post = Ising(nx.grid_2d_graph(24, 24, periodic=True), k).sample(3000, warmup=100, rng=1)
    assert_means(post, {"energy": 24**2 * per_site})


def test_forms_of_graph_and_field():
    grid = nx.grid_2d_graph(2, 3)
    want = Ising(grid, 0.4, [0, 0, 0, 0, 1, 0]).marginals()
    for graph in (grid, list(grid.edges), nx.to_dict_of_lists(grid)):
        found = Ising(graph, 0.4, {(1, 1): 1}).marginals()
        assert_allclose(found[1][want.index], want[1])
    assert_allclose(Ising(nx.to_scipy_sparse_array(grid), 0.4, {4: 1}).marginals(), want)
    assert_allclose(Potts(nx.empty_graph(2), 3).log_partition(), np.log(9))


def test_bad_fields():
    for build, message in [
        (lambda: Ising([(0, 0)]), "itself"),
        (lambda: Ising([]), "no nodes"),
        (lambda: Ising([(0, 1, np.nan)]), "finite"),
        (lambda: Ising([(0, 1, 1), (1, 0, 2)]), "two weights"),
        (lambda: Ising([(0, 1)], field=[1, 2, 3]), "broadcast"),
        (lambda: Ising([(0, 1)], field={5: 1}), "graph lacks"),
        (lambda: Potts([(0, 1)], 1), "at least 2"),
        (lambda: Ising(nx.grid_2d_graph(40, 40)).log_partition(), "a clique of .* sample instead"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()


@pytest.mark.parametrize("n", [2, 3, 5])
def test_a_dense_matrix_is_read_as_weights_and_not_as_edges(n):
    graph = nx.Graph([(str(i), str(i + 1), {"weight": 2}) for i in range(n - 1)])
    for matrix in [nx.to_numpy_array(graph, dtype=int), nx.to_pandas_adjacency(graph)]:
        assert Ising(matrix).log_partition() == pytest.approx(np.log(2) + (n - 1) * np.log(2 * np.cosh(2)))
    with pytest.raises(ValueError, match="each node once"):
        Ising(pd.DataFrame(np.zeros((n, n)), columns=list(graph)))
