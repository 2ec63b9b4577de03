import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import hbcore as hb
from hbcore._native.mcmc.diagnostics import argsort_rows
from hbcore.mcmc import diagnostics


def autoregression(rng, shape, rho):
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise, axis=1)


def by_arviz(x):
    with warnings.catch_warnings(action="ignore"):
        import arviz as az

        tail = az.ess(x, method="tail", prob=(0.05, 0.95))
        return np.hstack([az.mcse(x, method="mean"), az.ess(x, method="bulk"), tail, az.rhat(x)])


def metropolis_ties(rng, shape):
    moved = np.maximum.accumulate(np.arange(shape[1]) * (rng.random(shape) < 0.25), axis=1)
    return np.take_along_axis(rng.normal(size=shape), moved, axis=1)


KINDS = {
    "independent": lambda rng, shape: rng.normal(size=shape),
    "correlated": lambda rng, shape: autoregression(rng, shape, 0.9),
    "antithetic": lambda rng, shape: autoregression(rng, shape, -0.9),
    "random walk": lambda rng, shape: rng.normal(size=shape).cumsum(axis=1),
    "apart": lambda rng, shape: rng.normal(size=shape) + np.arange(shape[0])[:, None],
    "unequal spread": lambda rng, shape: rng.normal(size=shape) * (1 + np.arange(shape[0])[:, None]),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "ties": metropolis_ties,
    "binary": lambda rng, shape: 1.0 * (rng.random(shape) < 0.3),
    "constant": lambda rng, shape: np.full(shape, 2.0),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(4, 1000), (3, 333), (1, 500), (2, 4), (2, 5), (4, 10), (5, 14), (2, 3), (4, 1)])
def test_agreement_with_arviz(kind, shape):
    x = KINDS[kind](np.random.default_rng(shape), shape)
    got, want = np.array(hb.diagnose(x)), by_arviz(x)
    if kind == "ties":
        # ArviZ interpolates between equal draws, and its quantile can round to just below them. Powers of two cannot.
        ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
        want[2] = by_arviz(2.0 ** (ranks - ranks.max() // 2))[2]
    assert_allclose(got, want, rtol=1e-9)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_draws_that_are_not_finite_agree_with_arviz(bad):
    x = np.random.default_rng(1).normal(size=(4, 100))
    x[1, 7] = bad
    got = hb.diagnose(x)
    assert np.isnan(got.mcse)
    assert_allclose(got[1:], by_arviz(x)[1:], rtol=1e-9)


@pytest.mark.parametrize("unit", [2.0**-700, 2.0**700])
def test_units_do_not_matter(unit):
    x = autoregression(np.random.default_rng(2), (4, 200), 0.5)
    assert_allclose(hb.diagnose(x * unit), np.multiply(hb.diagnose(x), [unit, 1, 1, 1]), rtol=1e-12)


def test_any_shape_layout_and_batching_give_each_quantity_its_own_values(monkeypatch):
    x = np.random.default_rng(3).normal(size=(3, 51, 4, 2)).astype(np.float32).T.copy().T[:, ::-1]
    monkeypatch.setattr(diagnostics, "_BATCH_VALUES", 500)
    together = np.array([hb.mcse(x), hb.ess_bulk(x), hb.ess_tail(x), hb.r_hat(x)])
    for i, j in np.ndindex(4, 2):
        assert_array_equal(together[:, i, j], hb.diagnose(x[..., i, j].tolist()))
    assert hb.ess_bulk(x[0, :, 0, 0]) == hb.ess_bulk(x[:1, :, 0, 0])
    assert hb.r_hat(np.empty((4, 10, 0))).shape == (0,)
    assert np.isnan(hb.r_hat(np.empty((0, 10))))


@pytest.mark.parametrize("n", [1, 7, 1024, 5000])
def test_sorting_by_keys_is_exact(n):
    rng = np.random.default_rng(n)
    x, odd = rng.normal(size=n), [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 5e-324, -5e-324, 1.0]
    close_together = [sign * (1 + spread * x) for sign in (1, -1) for spread in (1e-8, 1e-10, 1e-14)]
    rows = np.array([x, x.round(), rng.choice(odd, n), *close_together])
    order = argsort_rows(rows)
    assert_array_equal(np.take_along_axis(rows, order, 1), np.sort(rows))
    assert (np.sort(order) == np.arange(n)).all()


def test_long_stuck_chains():
    found = hb.diagnose(np.repeat([[0.0], [1.0]], 300_000, axis=1))  # every lag is needed
    assert found.ess_bulk == pytest.approx(2, rel=1e-3)
    assert found.r_hat > 1e3


@pytest.mark.parametrize("draws", [3.0, [["a"]], np.ones((2, 9), complex), None])
def test_other_input_is_refused(draws):
    with pytest.raises((TypeError, ValueError), match="draws must be"):
        hb.diagnose(draws)


@pytest.mark.parametrize("rho", [0, 0.5, 0.7])
def test_false_alarms_are_rare_among_hundreds_of_quantities(rho):
    rng = np.random.default_rng(4)
    runs = [hb.diagnose(autoregression(rng, (4, 1000, 300), rho)) for _ in range(8)]
    assert sum(diagnostics.poorly_mixed(found, 4, 1000).any() for found in runs) <= 1


def test_real_faults_are_found_among_hundreds_of_quantities():
    rng = np.random.default_rng(5)
    x = rng.normal(size=(4, 1000, 300))
    x[0, :, 0] += 1  # one chain elsewhere
    x[0, :, 1] *= 0.3  # one chain too narrow
    x[..., 2] += np.linspace(0, 2, 1000)  # all drifting
    x[..., 3] = autoregression(rng, (4, 1000), 0.99)
    assert np.flatnonzero(diagnostics.poorly_mixed(hb.diagnose(x), 4, 1000)).tolist() == [0, 1, 2, 3]
