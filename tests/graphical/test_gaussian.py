import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb
from hbcore.graphical import GaussianGraph
from tests.oracles import graphical as oracle
from tests.oracles.calibration import assert_calibrated, assert_means

CYCLE = [(0, 1), (1, 2), (2, 3), (0, 3)]
KITE = [(0, 2), (0, 3), (2, 3), (1, 2)]


def rows(seed, n, p):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, p)) @ (np.eye(p) + rng.normal(size=(p, p)) / np.sqrt(4 * p)) + rng.normal(size=p)


def assert_likelihood_equations(x, graph):
    fit = GaussianGraph(x, graph).fit()
    free = nx.to_numpy_array(graph, range(x.shape[1])) + np.eye(x.shape[1]) > 0
    assert fit.converged
    assert_allclose(fit.cov.to_numpy()[free], np.cov(x.T, bias=True)[free], atol=1e-9)
    assert not fit.precision.to_numpy()[~free].any()
    assert_allclose(fit.cov @ fit.precision, np.eye(len(free)), atol=1e-8)
    return fit


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_match_an_optimiser(seed):
    x, graph = rows(seed, 40, 6), nx.gnm_random_graph(6, 1 + 2 * seed, seed=seed)
    fit = assert_likelihood_equations(x, graph)
    loglik, _, precision = oracle.gaussian_fit(x, list(graph.edges))
    assert_allclose(fit.loglik, loglik, atol=1e-6)
    assert_allclose(fit.precision, precision, atol=2e-3)
    assert_allclose(fit.deviance, 2 * (oracle.normal_loglik(x, x.mean(0), np.cov(x.T, bias=True)) - loglik), atol=1e-5)


def test_hard_problems():
    grid = nx.convert_node_labels_to_integers(nx.grid_2d_graph(7, 7))
    assert assert_likelihood_equations(rows(1, 8, 49), grid).deviance == np.inf
    assert_likelihood_equations(rows(2, 200, 49) / 30 + rows(3, 200, 1), grid)
    assert_likelihood_equations(rows(4, 200, 40), nx.gnp_random_graph(40, 0.7, seed=1))


def test_units_and_forms_of_input():
    x, scale = rows(1, 50, 4), np.array([1e-9, 1, 1e9, 1])
    fit = GaussianGraph(x, CYCLE).fit()
    moved = GaussianGraph(x * scale + [0, 1e8, 0, 0], CYCLE).fit()
    assert_allclose(moved.partial_correlations, fit.partial_correlations, atol=1e-6)
    frame = pd.DataFrame(x, columns=list("abcd"))
    named = GaussianGraph(frame.assign(id="text"), nx.cycle_graph("abcd")).fit()
    summary = GaussianGraph.from_covariance(frame.cov()[::-1], 50, nx.cycle_graph("abcd")).fit()
    assert_allclose([named.loglik, summary.loglik], fit.loglik)
    residuals = x[:, :2] - np.c_[x[:, 2:], np.ones(50)] @ np.linalg.lstsq(np.c_[x[:, 2:], np.ones(50)], x[:, :2])[0]
    assert_allclose(GaussianGraph(frame).fit().partial_correlations.loc["a", "b"], np.corrcoef(residuals.T)[0, 1])


@pytest.mark.parametrize("edges", [CYCLE, KITE, [*CYCLE, (0, 2)], [*CYCLE, (0, 2), (1, 3)], CYCLE[:3]])
@pytest.mark.parametrize("absent", [False, True])
def test_edge_tests_are_comparisons_of_fits(edges, absent):
    x = rows(2, 30, 4)
    fit = GaussianGraph(x, edges).fit()
    tests = fit.edge_tests(absent=absent)
    assert len(tests) == (6 - len(edges) if absent else len(edges))
    for edge, row in tests.iterrows():
        other = GaussianGraph(x, set(edges) ^ {edge}).fit()
        deviance = 2 * abs(other.loglik - fit.loglik)
        assert_allclose(row[["deviance", "p_value"]], [deviance, stats.chi2.sf(deviance, 1)], atol=1e-8)
        assert_allclose(fit.compare(other), [deviance, 1, row["p_value"]], atol=1e-8)


@pytest.mark.parametrize("edges", [CYCLE, KITE])
def test_em_rises_to_the_optimum(edges):
    x = rows(3, 120, 4)
    x[np.random.default_rng(1).random(x.shape) < 0.25] = np.nan
    fit = GaussianGraph(x, edges).fit()
    loglik, mean, precision = oracle.gaussian_fit(x, edges)
    assert fit.converged
    assert np.diff(fit.history).min() > -1e-10
    assert_allclose(fit.loglik, loglik, atol=1e-6)
    assert_allclose(fit.mean, mean, atol=1e-4)
    assert_allclose(fit.precision, precision, atol=1e-3)


def test_posterior_agrees_with_the_conjugate_models_of_its_cliques():
    x, scale, mean = rows(4, 12, 4), np.cov(rows(5, 9, 4).T), np.arange(4.0)
    post = GaussianGraph(x, KITE).posterior(df=4, scale=scale, mean=mean, count=2)

    def state(c):
        return hb.conjugate.NormalInverseWishart(mean[c], 2, 3 + len(c), scale[np.ix_(c, c)]).update(x[:, c])

    assert_allclose(
        post.log_evidence, state([0, 2, 3]).log_evidence + state([1, 2]).log_evidence - state([2]).log_evidence
    )
    draws, precision = post.sample(20_000, rng=1), np.zeros((4, 4))
    for c, sign in (([0, 2, 3], 1), ([1, 2], 1), ([2], -1)):
        dist = state(c).posterior
        precision[np.ix_(c, c)] += sign * dist.df * np.linalg.inv(dist.scale)
        block, location = draws["cov"][..., c, :][..., c], draws["mean"][..., c]
        found = {"cov": block, "mean": location, "squares": (location - dist.mu) ** 2}
        assert_means(found, {"cov": dist.variance.mean(), "mean": dist.mu, "squares": dist.location.var()})
    assert_allclose(post.cliques[1, 2].mean(), state([1, 2]).posterior.variance.mean())
    assert_allclose(draws["precision"].mean(axis=(0, 1)), precision, atol=0.02 * precision.max())
    assert_allclose(draws["precision"][0, 0] @ draws["cov"][0, 0], np.eye(4), atol=1e-10)
    assert len(draws.summary()) == 4 + 10 + 8


def test_posterior_is_calibrated():
    def replicate(rng):
        cov = hb.InverseWishart(5, np.eye(2)).rvs(rng=rng)
        mean = rng.multivariate_normal(np.zeros(2), cov)
        model = GaussianGraph(rng.multivariate_normal(mean, cov, 4))
        return {"mean": mean, "cov": cov}, model.posterior(df=4, scale=np.eye(2), mean=0).sample(31, rng=rng)

    assert_calibrated(replicate)


def test_search():
    x = np.random.default_rng(1).normal(size=(400, 5)).cumsum(axis=1)
    found = GaussianGraph.search(x)
    assert (len(found), found.attrs["exhaustive"]) == (822, True)
    assert found["edges"][0] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    for edges, evidence in found[["edges", "log_evidence"]].to_numpy()[::40]:
        assert_allclose(GaussianGraph(x, edges).posterior().log_evidence, evidence)


def test_bad_input():
    x = rows(1, 20, 4)
    for data, graph in [(x[:3], None), (x[:2], CYCLE), (x[:, [0, 0, 1, 2]], CYCLE), (x[:, [0, 1, 1, 2]], KITE)]:
        with pytest.raises(ValueError, match="no maximum"):
            GaussianGraph(data, graph).fit()
    for build, message in [
        (lambda: GaussianGraph(x, CYCLE).posterior(), "decomposable"),
        (lambda: GaussianGraph(x, [(0, 7)]), "no variable 7"),
        (lambda: GaussianGraph(x, [(1, 1)]), "itself"),
        (lambda: GaussianGraph(x * [1, 0, 1, 1]), "column 1 is constant"),
        (lambda: GaussianGraph(x + [0, 0, np.inf, 0]), "column 2 is infinite"),  # noqa: RUF005
        (lambda: GaussianGraph.from_covariance([[1, 2], [2, 1]], 5), "semi-definite"),
        (lambda: GaussianGraph(x, CYCLE).fit().compare(GaussianGraph(x, KITE).fit()), "not nested"),
        (lambda: GaussianGraph(x).fit().compare(GaussianGraph(2 * x).fit()), "same data"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()


def test_a_pair_that_is_never_seen_together_has_no_degree_of_freedom():
    x = np.random.default_rng(0).normal(size=(30, 3))
    x[:15, 0] = x[15:, 1] = np.nan
    fit = GaussianGraph(x, [(0, 2), (1, 2)]).fit()
    assert (fit.df, GaussianGraph(x, []).fit().compare(fit).df) == (0, 2)
    with pytest.warns(UserWarning, match="both ends of 0:1"):
        assert GaussianGraph(x).fit().loglik == pytest.approx(fit.loglik)
