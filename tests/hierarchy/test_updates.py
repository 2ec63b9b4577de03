"""Geweke's (2004) test of each kind of update: alternating it with new data must leave the prior unchanged."""

import numpy as np
import pytest
from scipy import stats

import hbcore as hb
from hbcore._kernels import Chain
from hbcore._native.base.rng import Stream
from hbcore.hierarchy.reduction import Reduction
from hbcore.hierarchy.sampling import Setup
from tests.oracles.calibration import assert_means

G = np.array([0, 0, 1, 2, 2])
X = np.array([[1, 0.5], [1, -1], [1, 0.3]])


def gamma(h):
    return hb.Poisson(h.add("x", hb.Gamma(2, h.add("top", hb.Gamma(4, 4))), 3)[G] * [1, 2, 1, 0.5, 1])


def inverse_gamma(h):
    return hb.Normal(1, np.sqrt(h.add("x", hb.InverseGamma(3, 2), 3))[G])


def gig(h):
    return hb.Normal([0, 1], h.add("x", hb.HalfNormal(2)))


def beta(h):
    return hb.NegativeBinomial(2, h.add("x", hb.Beta(4, 2), 3)[G])


def dirichlet(h):
    return hb.Categorical(h.add("x", hb.Dirichlet([0.5, 1, 2]), 3)[G])


def normal(h):
    x = h.add("x", hb.Normal(h.add("mu", hb.Normal(1, 1)), h.add("tau", hb.HalfNormal(1))), 3)
    return hb.Normal(x + h.add("c", hb.LogNormal(0, 0.3)) * (X @ h.add("b", hb.Normal(0, 1), 2)), 1.5)


def mixture(h):
    z = h.add("x", hb.Categorical(h.add("w", hb.Dirichlet([2, 2, 1]))), 4)
    return hb.Normal(h.add("mu", hb.Normal([-1, 0, 1], 1))[z], 1.5)


def random_effects(h):
    x = h.add("x", hb.StudentT(5, h.add("mu", hb.Normal(0, 1)), h.add("tau", hb.HalfStudentT(5, 1))), 3)
    return hb.Binomial(3, hb.logistic(x[G]))


def covariance(h):
    x = h.add("x", hb.MultivariateNormal([0, 1], h.add("cov", hb.InverseWishart(6, [[3, 1], [1, 4]]))), 2)
    return hb.Normal(x, 2)


def process(h):
    distances = np.abs(np.subtract.outer(range(9), range(9)))
    x = h.add("x", hb.MultivariateNormal(0, hb.exp(-distances / h.add("length", hb.Gamma(5, 2)))))
    return hb.Bernoulli(hb.logistic(x))


def hyperbolic(h):
    return hb.GH(
        h.add("lam", hb.Normal(1, 0.5)), h.add("x", hb.GIG(1, 1, 2)), 2, [0, 1], h.add("skew", hb.Laplace(0, 0.5))
    )


def selection(h):
    return hb.Normal(X @ (h.add("x", hb.Bernoulli(0.4), 2) * h.add("b", hb.Normal(0, 1), 2)), 1)


def abundance(h):
    return hb.Binomial(h.add("x", hb.Poisson(h.add("rate", hb.Gamma(8, 2))), 3)[G], 0.3)


def threshold(h):
    return hb.Normal(hb.where(np.arange(4) < h.add("x", hb.Uniform(0, h.add("top", hb.Uniform(2, 4)))), 1, 0), 1)


CASES = [
    (gamma, "exact gamma", {}),
    (inverse_gamma, "exact inverse gamma", {}),
    (gig, "exact GIG", {}),
    (beta, "exact beta", {}),
    (dirichlet, "exact Dirichlet", {}),
    (normal, "exact normal", {"elliptical": True}),
    (normal, "exact normal", {}),
    (mixture, "exact categorical", {}),
    (mixture, "enumeration, all entries at once", {"collapse": False}),
    (random_effects, "centred as far", {}),
    (covariance, "exact normal", {}),
    (covariance, "centred as far", {"collapse": False}),
    (process, "NUTS", {}),
    (hyperbolic, "NUTS", {}),
    (selection, "enumeration, entry by entry", {}),
    (abundance, "slice, all entries at once", {}),
    (threshold, "slice", {}),
]


def successive_conditionals(h, steps, collapse=True, elliptical=False):
    """The data are an input of the sampler. Each draw records the latent nodes, and new data given those."""
    *latent, y = h._parts()
    setup, generator = Setup(Reduction([*latent, y], {y: None}, collapse)), np.random.default_rng(1)
    setup.try_elliptical = elliptical
    setup.record([part.variable for part in latent], [y.recipe.draw()], setup.completion())
    sampler = setup.sampler(Stream(generator), {y.variable: h.prior_predictive(1, rng=2)["y"].ravel()})
    draws, data = np.empty((steps, setup.n_parameters)), np.empty((1, setup.n_latent))
    for step in range(steps):
        Chain(sampler, draws[step : step + 1], data, 0 if step else 400, 1, 1).advance(np.inf)
        sampler.machine.write(setup.tape.address(y.variable), data)
        sampler.invalidate()
    assert sampler.is_elliptical == elliptical
    return draws


@pytest.mark.parametrize("steps", [12_000, pytest.param(200_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("state", "update", "options"), CASES, ids=lambda x: getattr(x, "__name__", None))
def test_the_joint_distribution_is_preserved(state, update, options, steps):
    h = hb.Hierarchy()
    dist = state(h)
    h.add("y", dist)
    prior, observed = h.prior_predictive(10 * steps, rng=0), hb.Hierarchy()
    observed.observe("y", state(observed), prior.pop("y")[0])
    assert update in repr(observed.plan(collapse=options.get("collapse", True)))

    direct = np.hstack([values.reshape(10 * steps, -1) for values in prior.values()])
    centre, spread = np.median(direct, axis=0), stats.iqr(direct, axis=0) + 0.1

    def features(draws):  # bounded, so that heavy tails do no harm
        x = np.tanh((draws - centre) / spread)
        return np.hstack([x, x**2, x**2 * np.roll(x, 1, axis=1), x * np.roll(x, 1, axis=1)])

    want, found = features(direct), features(successive_conditionals(h, steps, **options))
    error = want.std(axis=0) / np.sqrt(len(want))
    assert_means({"f": found[None]}, {"f": want.mean(axis=0)}, exact_error={"f": error}, fewest_effective=100)
