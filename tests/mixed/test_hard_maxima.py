"""Random designs on which the search once stopped short. lme4, started from each estimate, confirms its value."""

import numpy as np
import pytest

import hbcore as hb
from bench.agreement import random_design


@pytest.mark.parametrize(
    ("family", "seed", "highest"),
    [
        ("gaussian", [1, 183], 970.82048),
        ("gaussian", [1, 275], 1482.77998),
        ("gaussian", [1, 444], -62.83723),
        ("poisson", [1, 2], -44863.61874),
        ("poisson", [1, 15], -109655.18916),
    ],
)
def test_the_highest_maximum_is_reached(family, seed, highest):
    job = random_design(np.random.default_rng(seed), family)
    fit = hb.MixedModel(job.formula, job.table, family=family, weights=job.table.get(".weight")).fit(job.method)
    assert fit.converged
    assert fit.loglik == pytest.approx(highest, abs=1e-4)


def test_variances_that_run_away_give_a_fit_that_has_not_converged():
    job = random_design(np.random.default_rng([3, 31]), "binomial")
    with pytest.warns(hb.ConvergenceWarning, match="did not converge"):
        fit = hb.MixedModel(job.formula, job.table, family="binomial").fit()
    assert not fit.converged
    assert -105 * np.log(2) < fit.loglik < 0


def test_a_climb_that_only_rounding_stops_has_not_converged():
    job = random_design(np.random.default_rng([4, 415]), "gaussian")
    with pytest.warns(hb.ConvergenceWarning, match="almost no residual variance"):
        assert not hb.MixedModel(job.formula, job.table, weights=".weight").fit(job.method).converged
