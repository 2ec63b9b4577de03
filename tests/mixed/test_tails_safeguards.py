"""Heavy-tailed fits where they are most easily misled: outlying levels, few levels and tied values."""

from itertools import product

import numpy as np
import pytest
from scipy import optimize, stats

import hbcore as hb
from tests.mixed.test_tails import panel
from tests.oracles import mixtures

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed")


def with_an_outlying_level(rows, size):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(20, 1)) + rng.normal(size=(20, rows))
    y[0] += size
    return y, {"y": y.ravel(), "g": np.repeat(np.arange(20), rows)}


@pytest.mark.parametrize(("rows", "size"), [(2, 15), (2, 100), (5, 40), (5, 300), (10, 300)])
def test_an_outlying_level_gets_the_higher_of_its_two_readings(rows, size):
    y, data = with_an_outlying_level(rows, size)
    fit = hb.MixedModel("y ~ 1 + (1 | g)", data, family="student_t").fit()

    def loglik(at):
        mean, (sigma, sd, excess) = at[0], np.exp(at[1:])
        u = np.median(y, axis=1)[:, None] - mean + np.linspace(-8, 8, 161)
        u[0] = u[0] if sd > size / 10 else np.linspace(-8, 8, 161) * sd
        rows = stats.t.logpdf((y - mean)[..., None] - u[:, None], 1 + excess, scale=sigma).sum(axis=1)
        return np.log(np.trapezoid(np.exp(rows + stats.norm.logpdf(u, 0, sd)), u) + 1e-300).sum()

    bounds = [(None, None), (-1.5, 1), (-1, 6), (np.log(0.01), 6)]
    starts = [0, 0, 0, 0], [size / 20, 0, np.log(size / 4.5), 3]
    highest = max(-optimize.minimize(lambda at: -loglik(at), start, bounds=bounds, tol=1e-6).fun for start in starts)
    assert fit.converged
    assert fit.loglik == pytest.approx(highest, abs=1)


@pytest.mark.parametrize("rows", [2, 5])
def test_heavy_tailed_effects_take_a_level_however_far_it_is(rows):
    y, data = with_an_outlying_level(rows, 1e4)
    fit = hb.MixedModel("y ~ 1 + (1 | g)", data, family="student_t", effects={"g": "student_t"}).fit()
    assert fit.random["g"].iloc[0, 0] == pytest.approx(y[0].mean(), abs=2)
    assert fit.row_weights[:rows].min() > 0.2


def test_laplace_errors_with_no_variance_between_levels_have_an_exact_likelihood():
    rng, count = np.random.default_rng(3), 0
    for _ in range(12):
        data = {"y": rng.laplace(size=36), "x": rng.normal(size=36), "g": np.arange(36) % 12}
        if (fit := hb.MixedModel("y ~ x + (1 | g)", data, family="laplace").fit()).singular:
            count += 1
            assert "lower bound" not in str(fit)
            assert fit.loglik == pytest.approx(hb.MixedModel("y ~ x", data, family="laplace").fit().loglik, abs=1e-3)
    assert count > 2


def test_the_wald_limits_of_a_normal_factor_are_centred_on_its_estimate():
    fit = hb.MixedModel("Reaction ~ Days + (Days | Subject)", hb.datasets.sleepstudy(), family="student_t").fit()
    for name, scale in ("sd_Subject", np.log), ("corr_Subject", np.arctanh):
        limits = scale(fit.confint(name, method="wald"))
        np.testing.assert_allclose(limits.lower + limits.upper, 2 * limits.estimate, atol=1e-9)
        assert (limits.upper - limits.lower > 0.5).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize(("effects", "levels"), [*product(["laplace", "student_t", "nig"], [12, 40])])
def test_the_errors_of_a_covariate_of_few_levels_are_calibrated_and_steady(effects, levels):
    rng, found = np.random.default_rng(11), []
    for _ in range(500):
        data = panel(rng, "gaussian", effects, levels, 10)
        test = hb.MixedModel("y ~ x + z + (1 | g)", data, effects={"g": effects}).fit().tests().loc["z"]
        normal = hb.MixedModel("y ~ x + z + (1 | g)", data).fit().se["z"]
        found.append([abs(test.estimate + 1) < stats.t.isf(0.025, test.df) * test.se, test.se / normal])
    covered, ratios = np.transpose(found)
    assert covered.mean() == pytest.approx(0.95, abs=3.5 * (0.95 * 0.05 / 500) ** 0.5)
    assert np.quantile(ratios, 0.95) < 1.45


@pytest.mark.parametrize("distribution", ["student_t", "laplace", "nig", "gh"])
@pytest.mark.parametrize(("n", "tied"), [(200, 7), (200, 8), (200, 39), (200, 40), (7, 3), (7, 4), (9, 5)])
def test_no_spike_on_either_side_of_the_number_of_ties_that_count_as_rounded(distribution, n, tied):
    y = np.r_[np.zeros(tied), stats.t.ppf((np.arange(n - tied) + 0.5) / (n - tied), 4) + 0.2]
    model = hb.MixedModel("y ~ 1", {"y": y}, family=distribution)
    usual = y.std() / n**0.5
    least = usual / 5 if n > 10 else usual / 20  # half of the rows at one value do locate it well
    assert least < model.fit().se.iloc[0] < 3 * usual
    assert least < model.sample(100, chains=1, rng=1).sd("beta")[0] < 5 * usual


@pytest.mark.parametrize("step", [0.2, 0.4])
def test_gh_errors_make_no_spike_on_a_coarse_grid(step):
    rng = np.random.default_rng(0)
    for _ in range(3):
        y = mixtures.draw("laplace", rng, 200)[:, 0]
        fit = hb.MixedModel("y ~ 1", {"y": step * np.round(y / step)}, family="gh").fit()
        assert fit.se.iloc[0] == pytest.approx(y.std() / 200**0.5, rel=0.3)
        assert fit.sigma == pytest.approx(y.std(), rel=0.15)
