"""Mass far from the mode: a second plateau, a funnel's neck, and the check that says when either was missed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import hbcore as hb
from hbcore._native.base.rng import Stream
from hbcore.hierarchy.source import posterior_setup
from tests.oracles.calibration import assert_means

TRIALS = np.array([11, 9, 12, 10, 10, 8, 9, 11, 10, 7, 9, 10, 6, 10, 8, 9])
ALIVE = np.array([11, 9, 12, 9, 10, 7, 8, 10, 8, 6, 7, 6, 3, 5, 2, 1])


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_a_second_mode_where_the_groups_are_alike():
    """A chain that misses it disagrees with the others."""
    h = hb.Hierarchy()
    a, b = h.add("a", hb.Exponential(1e-3)), h.add("b", hb.Exponential(1e-3))
    h.observe("alive", hb.Binomial(TRIALS, h.add("p", hb.Beta(a, b), size=16)), ALIVE)
    h.define("alike", a + b > 100)
    a, b = np.meshgrid(*[np.geomspace(0.01, 3e4, 200)] * 2)
    logs = stats.betabinom.logpmf(ALIVE, TRIALS, a[..., None], b[..., None]).sum(-1) + np.log(a * b) - (a + b) / 1e3
    exact = special.softmax(logs)[a + b > 100].sum()
    assert 0.02 < exact < 0.98
    shares = h.sample(chains=16, rng=1)["alike"].mean(axis=1)
    assert (np.abs(shares - exact) < 0.08).sum() >= 12
    assert np.median(shares) == pytest.approx(exact, abs=0.025)


def funnel():
    """Neal's, hidden in a likelihood so that it is not reparametrised."""
    h = hb.Hierarchy()
    v, x = h.add("v", hb.Normal(0, 3)), h.add("x", hb.Flat(), size=2)
    h.observe("funnel", hb.Likelihood(-0.5 * (x**2).sum() * hb.exp(-v) - v), 0.0)
    h.define("neck", v < -5)
    return h


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("draws", [1000, pytest.param(15_000, marks=pytest.mark.slow)])
def test_roaming_in_a_funnel_is_exact_and_survives_a_checkpoint(draws):
    post = funnel().sample(draws, collapse=False, rng=1)
    assert_means(post, {"v": 0, "neck": stats.norm.cdf(-5 / 3)})
    assert_array_equal(funnel().sample(20, collapse=False, rng=1).extend(20)["v"], post["v"][:, :40])


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("draws", [6000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_local_steps_enter_a_funnel_exactly(draws, monkeypatch):
    monkeypatch.setattr("hbcore.hierarchy.sampling._MOST_ELLIPTICAL", 0)
    h = funnel()
    post = h.sample(draws, collapse=False, rng=1)
    assert_means(post, {"v": 0, "neck": stats.norm.cdf(-5 / 3)})
    assert post.divergences < draws / 200


@pytest.mark.parametrize("chains", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_a_tail_that_bends_away_is_visited_as_often_as_by_independent_draws(chains):
    """Michaelis-Menten data fix only V / (1 + K / 11), so the ridge turns where K is large, and K has no variance."""
    h = hb.Hierarchy()
    k, v = h.add("K", hb.HalfCauchy(1)), h.add("V", hb.HalfCauchy(1))
    h.observe("y", hb.Normal(hb.log(v / (1 + k / 11)), 0.15), 0)
    logs, z = np.linspace(-12, 14, 5201), np.linspace(-5, 5, 101)[:, None]
    weights = (np.exp(-(z**2) / 2) / np.cosh(np.log1p(np.exp(logs) / 11) + 0.15 * z)).sum(0) / np.cosh(logs)
    far = 1.0 * (h.sample(chains=chains, rng=1)["K"] > 20)
    assert_means({"far": far}, {"far": weights[logs > np.log(20)].sum() / weights.sum()})
    assert hb.ess_bulk(far) > 0.4 * far.size


@pytest.mark.parametrize("draws", [5000, pytest.param(300_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("log_density", "cdf"),
    [
        (lambda x: -np.log1p(x**2), stats.cauchy.cdf),
        (lambda x: hb.log(x) - x, stats.gamma(2).cdf),  # which is NaN below zero
        (lambda x: -abs(x - 1e4) * 1e3, stats.laplace(1e4, 1e-3).cdf),
        (
            lambda x: np.logaddexp(-0.5 * x**2, np.log(5) - 12.5 * (x - 6) ** 2),
            lambda x: (special.ndtr(x) + special.ndtr(5 * (x - 6))) / 2,
        ),
    ],
    ids=["heavy", "bounded", "narrow", "two modes"],
)
def test_one_dimension_is_drawn_from_a_table(log_density, cdf, draws):
    h = hb.Hierarchy()
    h.observe("y", hb.Likelihood(log_density(h.add("x", hb.Flat()))), 0)
    setup = posterior_setup(h, True)[0]
    setup.record([setup.chart.values[h["x"].parts[0]]], [])
    sampler = setup.sampler(Stream(np.random.default_rng(1)), {}, setup.maximum({}))
    x = setup.advance(sampler, 500, draws)[:, 0]
    assert sampler.has_table
    assert stats.kstest(x, cdf).pvalue > 1e-3
    assert hb.ess_bulk(x) > 0.8 * draws
    assert_array_equal(h.sample(200, rng=1).extend(50)["x"], h.sample(250, rng=1)["x"])


def test_one_long_visit_to_a_tail_is_reported():
    h = hb.Hierarchy()
    h.add("x", hb.Normal())
    post = h.sample(rng=1)
    assert not post._unmixed_tails()
    draws = post["x"].copy()
    draws[0, 500:535] += 8
    post.__class__ = type("Visited", (type(post),), {"__getitem__": lambda self, name: draws})
    post._diagnosed.clear()
    assert post._unmixed_tails() == ["x"]


def test_a_chain_of_scalar_nodes_is_planned_without_exponential_sums():
    h = hb.Hierarchy()
    z = [h.add("z0", hb.Bernoulli(0.5))]
    for t in range(1, 30):
        z.append(h.add(f"z{t}", hb.Bernoulli(0.2 + 0.6 * z[-1])))
    h.observe("y", hb.Normal(hb.stack(z), 1), np.zeros(30))
    assert repr(h.plan()).count("enumeration") == 30


def test_init_chooses_the_mode(tmp_path):
    h = hb.Hierarchy()
    h.observe("y", hb.Normal(h.add("x", hb.Normal(0, 10)) ** 2, 0.1), 25)
    for sign in (-1, 1):
        post = h.sample(200, init={"x": 4 * sign}, target_accept=0.95, rng=1)
        assert_allclose(post["x"], 5 * sign, atol=0.1)
    post.save(tmp_path / "post.hb")
    assert_array_equal(hb.load(tmp_path / "post.hb").extend(10)["x"], post.extend(10)["x"])
    with pytest.raises(ValueError, match="target_accept must be between"):
        h.sample(target_accept=85)
    with pytest.raises(ValueError, match="observed or given"):
        h.sample(init={"y": 1})


def test_init_is_reached_in_every_kind_of_support():
    h = hb.Hierarchy()
    scale = h.add("scale", hb.Gamma(1e-3, 1e-3))
    u, top = h.add("u", hb.Normal(0, scale), size=2), h.add("top", hb.Uniform(0, 1000))
    p, cov = h.add("p", hb.Dirichlet([1, 1, 1])), h.add("cov", hb.InverseWishart(4, np.eye(2)))
    h.observe("y", hb.MultivariateNormal(u + top + p[0] + h.add("k", hb.Poisson(3)), cov), [0, 1])
    values = {"scale": 30, "u": [-50, 2], "top": 0.5, "p": [0.1, 0.2, 0.7], "cov": [[4, -1], [-1, 2]], "k": 7}
    stated = {h[name].parts[0]: np.ravel(value).astype(float) for name, value in values.items()}
    setup = posterior_setup(h, False)[0]
    setup.record([setup.chart.values[part] for part in stated], [])
    start = setup.stated_start(stated, None)
    found = setup.machine({}).map(
        setup.record_program, setup.position, start[None], setup.recorded, setup.n_parameters, None
    )
    assert_allclose(found[0], np.concatenate(list(stated.values())), rtol=1e-4)
