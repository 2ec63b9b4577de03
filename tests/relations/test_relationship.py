import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

import hbcore as hb
from hbcore.relations import resolve


def assert_describes(relation, ids, covariance):
    structure = resolve(relation, pd.Index(ids), name="g")
    order = np.argsort(structure.places)
    covariance = covariance[np.ix_(order, order)]
    assert_allclose(structure.diagonal, covariance.diagonal())
    assert_allclose(structure.relation.to_frame(), covariance, atol=1e-10)
    if structure.precision is None:
        assert_allclose(structure.loadings @ structure.loadings.T, covariance, atol=1e-11)
        assert structure.loadings.shape[1] == np.linalg.matrix_rank(covariance)
    else:
        assert structure.precision.has_canonical_format
        assert_allclose(structure.precision @ covariance, np.eye(len(ids)), atol=1e-9)
        assert_allclose(structure.log_determinant, -np.linalg.slogdet(covariance)[1], atol=1e-10)
        if structure.root is not None:
            assert_allclose((structure.root.T @ structure.root).toarray(), structure.precision.toarray(), atol=1e-12)
    return structure


@pytest.mark.parametrize("rank", [1, 7, 29, 60])
def test_covariances_of_any_rank_are_exact_and_joined_by_id(rank):
    rng, ids = np.random.default_rng(rank), np.arange(30) + 5
    z = rng.normal(size=(30, rank))
    z[3] = z[4] * (rank == 7) if rank < 30 else z[3]
    k = z @ z.T
    frame = pd.DataFrame(k, ids, ids.astype(str)).iloc[rng.permutation(30), rng.permutation(30)]
    for relation in (frame, hb.Relationship(ids, covariance=k), hb.Relationship(ids, sparse.coo_matrix(k))):
        assert_describes(relation, ids, k)
    rounded = resolve(hb.Relationship(ids, k.astype(np.float32)), ids, name="g").loadings
    assert_allclose(rounded @ rounded.T, k, atol=1e-4)


def test_precisions_and_sparse_families():
    rng = np.random.default_rng(0)
    order = rng.permutation(15)
    k = linalg.block_diag(*(np.cov(rng.normal(size=(size, 20))) for size in (1, 3, 2, 3, 1, 5)))[np.ix_(order, order)]
    q, ids = np.linalg.inv(k), list("abcdefghijklmno")
    for precision in (q, sparse.csc_matrix(q), pd.DataFrame(q, ids, ids).iloc[::-1]):
        assert_describes(hb.Relationship(ids, precision=precision), ids, k)
    assert assert_describes(hb.Relationship(ids, sparse.csr_array(k)), ids, k).precision.nnz == np.count_nonzero(k)


def test_every_form_of_a_graph_gives_one_field():
    ids, edges = list("abcde"), [("a", "b"), ("c", "b"), ("c", "d"), ("a", "c")]
    graph = nx.Graph(edges)
    graph.add_node("e")
    k = np.linalg.inv(0.8 * nx.laplacian_matrix(graph, ids).toarray() + 0.2 * np.eye(5))
    for form in (graph, nx.to_dict_of_lists(graph), nx.to_pandas_adjacency(graph)):
        assert_describes(hb.Relationship.from_graph(form, dependence=0.8), ids, k)
    for form in (edges, pd.DataFrame([*edges, ("b", "a")]), nx.adjacency_matrix(graph, ids)):
        assert_describes(hb.Relationship.from_graph(form, ids=ids, dependence=0.8), ids, k)
    weighted = hb.Relationship.from_graph([(0, 1, 4.0)], dependence=0.5)
    assert_describes(weighted, [0, 1], np.linalg.inv([[2.5, -2], [-2, 2.5]]))
    assert hb.Relationship.from_graph(nx.grid_2d_graph(2, 2), dependence=0).ids[1] == "(0, 1)"


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize(
    ("kind", "matrix", "message"),
    [
        ("covariance", [[1, 0.5], [0, 1]], "not symmetric.*'a', 'b'"),
        ("covariance", [[1, 2], [2, 1]], "eigenvalue -1"),
        ("covariance", [[0, 1], [1, 0]], "semi-definite"),
        ("covariance", [[1e12, 0], [0, -1]], "semi-definite"),
        ("covariance", [[0, 0], [0, 0]], "zero everywhere"),
        ("covariance", [[1, 0], [0, np.nan]], "missing or infinite entries for 'b'"),
        ("covariance", [[1, 0, 0]], "square"),
        ("precision", [[1, 2], [2, 1]], "not positive definite"),
        ("precision", [[0.7, -0.7], [-0.7, 0.7 + 1e-16]], "not positive definite"),
    ],
)
def test_bad_matrices_are_explained(form, kind, matrix, message):
    with pytest.raises(ValueError, match=message):
        hb.Relationship(["a", "b"], **{kind: form(np.array(matrix))})


def test_bad_labels_and_graphs_are_explained():
    with pytest.raises(ValueError, match="repeats 1"):
        hb.Relationship([1, 1], np.eye(2))
    with pytest.raises(ValueError, match=r"relations\['g'\].*same ids"):
        resolve(pd.DataFrame(np.eye(2), [1, 2], [2, 3]), [1], name="g")
    with pytest.raises(TypeError, match="label a matrix"):
        resolve(np.eye(2), [1], name="g")
    for edges, message in [
        ([(1, 1)], "itself"),
        ([(1, 2, -1)], "negative"),
        ([(1, 2, 1), (2, 1, 3)], "two weights"),
        (nx.DiGraph([(1, 2)]), "undirected"),
    ]:
        with pytest.raises(ValueError, match=message):
            hb.Relationship.from_graph(edges, dependence=0.5)
    with pytest.raises(ValueError, match="below 1"):
        hb.Relationship.from_graph([(1, 2)], dependence=1)


def test_ids_are_joined_to_a_table_by_label():
    k = np.diag([1.0, 2, 3])
    assert_describes(hb.Relationship(pd.Series(["c", "b", "a"], [2, 1, 0]), pd.DataFrame(k)), list("abc"), k)
    assert_describes(hb.Relationship(pd.Series(list("abc")), pd.DataFrame(k).iloc[::-1]), list("abc"), k)
    assert_describes(hb.Relationship([3, 1, 2], pd.DataFrame(k, range(1, 4), range(1, 4))), [1, 2, 3], k)
    with pytest.raises(ValueError, match="index of ids lacks 0"):
        hb.Relationship(pd.Series(list("abc"), [1, 2, 3]), pd.DataFrame(k))
