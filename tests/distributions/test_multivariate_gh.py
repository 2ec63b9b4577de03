import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb
from tests.oracles.hyperbolic import GigRule

DISPERSION = np.array([[2, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 0.5]])
DISTRIBUTION = hb.MultivariateGH(-0.8, 1.5, 0.7, [1, 0, -1], [0.3, -0.2, 0.1], DISPERSION)
X = np.array([[0.5, 0.2, -2], [9, -4, 3], [1, 0, -1]])


@pytest.mark.parametrize(
    "dist",
    [DISTRIBUTION, DISTRIBUTION.replace(psi=0), DISTRIBUTION.replace(lam=2.5, chi=0), DISTRIBUTION.replace(beta=0)],
    ids=range(4),
)
def test_density_is_the_mixture_of_normals(dist):
    rule, precision = GigRule(dist.lam, dist.chi, dist.psi, depth=90), np.linalg.inv(DISPERSION)

    def normal(x, w):
        r = x - dist.mu - w[..., None] * dist.beta
        return np.exp(-np.vecdot(r @ precision, r) / (2 * w)) / np.sqrt(
            (2 * np.pi * w) ** 3 * np.linalg.det(DISPERSION)
        )

    exact = [rule.expect(lambda w, x=x: normal(x, w)) for x in X]
    assert_allclose(dist.pdf(X), exact, rtol=1e-11)
    assert_allclose(dist.pdf(np.tile(X, (100, 1)))[:3], exact, rtol=1e-11)
    assert dist.mixing_given(X[1]).pdf(4) == pytest.approx(dist.mixing.pdf(4) * normal(X[1], np.array(4)) / exact[1])
    assert_allclose(dist.pdf([[np.inf, 0, 0], [np.nan, 0, 0]]), [0, np.nan])


def test_student_edge_agrees_with_scipy():
    dist = hb.MultivariateGH(-2.5, 5, 0, [1, 0, -1], 0, DISPERSION)
    assert_allclose(dist.logpdf(X), stats.multivariate_t([1, 0, -1], DISPERSION, 5).logpdf(X))
    assert_allclose(dist.cov(), DISPERSION * 5 / 3)


def test_draws_match_moments_and_portfolios():
    x, weights = DISTRIBUTION.rvs(100_000, rng=1), np.array([0.5, -1, 2])
    assert_allclose(x.mean(axis=0), DISTRIBUTION.mean(), atol=0.025)
    assert_allclose(np.cov(x.T), DISTRIBUTION.cov(), atol=0.1)
    assert_allclose(np.diag(DISTRIBUTION.cov()), DISTRIBUTION.var())
    assert stats.kstest(x @ weights, DISTRIBUTION.portfolio(weights).cdf).pvalue > 1e-4
    assert stats.kstest(x[:, 2], DISTRIBUTION.marginal(-1).cdf).pvalue > 1e-4
    assert DISTRIBUTION.mgf(weights / 20) == pytest.approx(np.exp(x @ weights / 20).mean(), rel=3e-3)


def test_linear_map_changes_variables():
    matrix = np.array([[1, 2, 0], [0, 1, -1], [3, 0, 1]])
    assert_allclose(
        DISTRIBUTION.linear(matrix, [1, 2, 3]).pdf(X @ matrix.T + [1, 2, 3]) * abs(np.linalg.det(matrix)),
        DISTRIBUTION.pdf(X),
    )


@pytest.mark.parametrize(("known", "rest"), [([2, 0], [1]), (1, [0, 2])])
def test_marginal_times_conditional_is_the_joint(known, rest):
    conditional = DISTRIBUTION.conditional(known, X[:, known])  # one distribution for each row
    assert_allclose(
        DISTRIBUTION.marginal(known).logpdf(X[:, known]) + conditional.logpdf(X[:, rest]), DISTRIBUTION.logpdf(X)
    )
    assert conditional.rvs(rng=1).shape == conditional.mean().shape == (3, len(rest))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DISTRIBUTION.logpdf([1, 2]), r"x must have shape \(..., 3\)"),
        (lambda: DISTRIBUTION.portfolio([0, 0, 0]), "not all be zero"),
        (lambda: DISTRIBUTION.linear([[1, 1, 0], [2, 2, 0]]), "linearly independent"),
        (lambda: DISTRIBUTION.marginal([0, 3]), "from -3 to 2"),
        (lambda: DISTRIBUTION.marginal([2, -1]), "repeat"),
        (lambda: DISTRIBUTION.conditional([0, 1, 2], X[0]), "at least one"),
        (lambda: DISTRIBUTION.replace(chi=0), "lam must be positive"),
    ],
)
def test_refuses_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
