"""Delayed acceptance in a hierarchy. Geweke's test cannot reach it, since new data discard the surrogate."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import special, stats

import hbcore as hb
from hbcore._kernels import Chain
from hbcore._native.base.rng import Stream
from hbcore.hierarchy.model import HierarchySource
from tests.oracles.calibration import assert_means

GROUPS, EACH = 40, 3


def one_way(sd):
    rng, h = np.random.default_rng(1), hb.Hierarchy()
    y = rng.normal(rng.normal(0, sd, (GROUPS, 1)), 1, (GROUPS, EACH))
    tau = h.add("tau", hb.Gamma(0.01, 0.01), size=2)
    theta = h.add("theta", hb.Normal(0, tau[0] ** -0.5), size=GROUPS)
    h.observe("y", hb.Normal(theta[:, None], tau[1] ** -0.5), y)
    return h, y


@pytest.mark.parametrize("draws", [4000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sd", [0, 0.4, 2])
def test_against_quadrature(sd, draws):
    h, y = one_way(sd)
    logs = np.stack(np.meshgrid(np.linspace(-4, 8, 300), np.linspace(-2, 2, 200)), axis=-1).reshape(-1, 2)
    (between, within), means = np.exp(-logs.T), y.mean(axis=1)
    total = between + within / EACH
    deviance = GROUPS * np.log(total * within ** (EACH - 1)) + means @ means / total + y.size * y.var(1).mean() / within
    mass = special.softmax((stats.gamma(0.01, scale=100).logpdf(np.exp(logs)) + logs).sum(axis=1) - deviance / 2)

    post = h.sample(draws, rng=1)
    found, centre = np.log(post["tau"]), mass @ logs
    assert_means(
        {"log": found, "spread": (found - centre) ** 2, "theta": post["theta"][..., 0]},
        {"log": centre, "spread": mass @ (logs - centre) ** 2, "theta": means[0] * mass @ (between / total)},
    )
    assert hb.mcmc.ess_tail(found).min() > draws


def test_a_surrogate_is_kept_and_survives_a_checkpoint():
    h, _ = one_way(2)
    sampler = HierarchySource(h, True).prepare()(Stream(np.random.default_rng(1)))
    chain = Chain(sampler, np.empty((1, 2 + GROUPS)), np.empty((1, 0)), 500, 1, 1)
    chain.advance(np.inf)
    assert sampler.has_surrogate
    assert_array_equal(h.sample(300, rng=1).extend(100)["theta"], h.sample(400, rng=1)["theta"])
