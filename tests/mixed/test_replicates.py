"""Merging equal rows must change nothing but the time."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import hbcore as hb
from hbcore.mixed.form import replicates


def simulated(n=1500):
    generator = np.random.default_rng(0)
    table = pd.DataFrame({name: generator.integers(size, size=n) for name, size in {"g": 8, "h": 3, "x": 4}.items()})
    table = table.assign(z=table.x % 2, t=generator.integers(1, 3, n), w=generator.uniform(0.5, 2, n))
    eta = 0.3 * table.x - 0.5 + generator.normal(0, 0.7, 8)[table.g] + generator.normal(0, 0.5, 3)[table.h]
    chance = special.expit(eta + generator.normal(size=n))
    return table.assign(
        binary=generator.binomial(1, chance),
        score=generator.binomial(3, chance),
        count=generator.poisson(table.t * np.exp(eta - 1) * generator.gamma(2, 0.5, n)) * (generator.random(n) > 0.3),
        time=np.ceil(generator.weibull(2, n) * np.exp(eta / 3) * 2),
        seen=generator.random(n) < 0.7,
    )


TABLE = simulated()
CASES = {
    "binary": ("binary ~ x + (1 | g) + (1 | h)", {"family": "binomial", "weights": "w"}),
    "no fixed effects": ("binary ~ 0 + (x | g)", {"family": "binomial", "link": "probit"}),
    "offset": ("count ~ x + offset(log(t)) + (1 | g)", {"family": "poisson"}),
    "inflated": ("count ~ x + (1 | g)", {"family": "poisson", "zero_inflation": "~ z + offset(t / 5)"}),
    "dispersion": ("count ~ s(x, k=4) + (1 | g)", {"family": "negative_binomial", "dispersion": "~ z"}),
    "trials": ("cbind(score, 2 + t - score) ~ x + (1 | g)", {"family": "beta_binomial"}),
    "censored": ("Surv(time, seen) ~ x + (1 | g)", {"family": "weibull"}),
    "ordinal": ("score ~ x + (1 | g)", {"family": "ordinal", "dispersion": "~ z"}),
    "categorical": ("pmin(score, 2) ~ x + (1 | g)", {"family": "categorical"}),
    "membership": ("binary ~ x + (1 | mm(g, h))", {"family": "binomial"}),
}


def both(case, monkeypatch):
    """The model with its replicates merged, and without."""
    formula, options = CASES[case]
    merged, whole = (hb.MixedModel(formula, TABLE, **options) for _ in range(2))
    assert len(merged._engine.response.replicates.first) < len(TABLE) / 2
    monkeypatch.setattr(replicates, "_MOST_DISTINCT", 0)
    assert whole._engine.response.replicates is None
    return merged, whole


@pytest.mark.parametrize("case", CASES)
def test_the_fit_is_that_of_all_the_rows(case, monkeypatch):
    merged, whole = (model.fit(quadrature=1) for model in both(case, monkeypatch))
    assert merged.loglik == pytest.approx(whole.loglik, abs=1e-5)
    assert_allclose(merged.se, whole.se, rtol=2e-3)
    assert_allclose(merged.predict(), whole.predict(), atol=1e-3)


def test_cluster_errors_keep_replicates_apart(monkeypatch):
    merged, whole = (model.fit().tests(cluster="g") for model in both("offset", monkeypatch))
    assert_allclose(merged["se"], whole["se"], rtol=1e-4)


@pytest.mark.parametrize(
    "case", [case if case in ("offset", "inflated") else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_the_posterior_is_that_of_all_the_rows(case, monkeypatch):
    merged, whole = (
        model.sample(400, chains=2, rng=seed).summary() for seed, model in enumerate(both(case, monkeypatch))
    )
    errors = np.hypot(*(each["sd"] / np.sqrt(each["ess_bulk"]) for each in (merged, whole)))
    assert (abs(merged["mean"] - whole["mean"]) <= 4.5 * errors).all()
