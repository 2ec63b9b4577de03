import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb
from hbcore.distributions import Symbolic

PAIRS = [
    (hb.Normal(1, 2), stats.norm(1, 2)),
    (hb.StudentT(4.5, 1, 2), stats.t(4.5, 1, 2)),
    (hb.StudentT(61), stats.t(61)),
    (hb.Cauchy(1, 2), stats.cauchy(1, 2)),
    (hb.Laplace(1, 2), stats.laplace(1, 2)),
    (hb.Uniform(-1, 3), stats.uniform(-1, 4)),
    (hb.HalfNormal(2), stats.halfnorm(0, 2)),
    (hb.HalfCauchy(2), stats.halfcauchy(0, 2)),
    (hb.HalfStudentT(1, 2), stats.halfcauchy(0, 2)),
    (hb.HalfStudentT(1e14, 2), stats.halfnorm(0, 2)),
    (hb.LogNormal(1, 0.5), stats.lognorm(0.5, scale=np.e)),
    (hb.Exponential(2), stats.expon(scale=0.5)),
    (hb.Gamma(1, 2), stats.gamma(1, scale=0.5)),
    (hb.Gamma(0.3, 2), stats.gamma(0.3, scale=0.5)),
    (hb.InverseGamma(3, 2), stats.invgamma(3, scale=2)),
]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=[repr(pair[0]) for pair in PAIRS])
def test_agrees_with_scipy(ours, theirs):
    x = np.array([-30, -1.5, 0, 1e-6, 0.4, 2.5, 12, np.nan])
    q = np.array([0, 1e-5, 0.2, 0.5, 0.9, 1, np.nan])
    for method, points in {"logpdf": x, "pdf": x, "cdf": x, "sf": x, "ppf": q, "isf": q}.items():
        slack = 1e-15 if points is q else 0  # older SciPy puts the median of Student's t at 7e-17
        assert_allclose(getattr(ours, method)(points), getattr(theirs, method)(points), 1e-9, slack, err_msg=method)
    for method in ("mean", "var", "std", "median", "support"):
        assert_allclose(getattr(ours, method)(), getattr(theirs, method)(), rtol=1e-9, err_msg=method)
    assert list(ours.pdf([-np.inf, np.inf])) == [0, 0]
    assert list(ours.cdf([-np.inf, np.inf])) == [0, 1]
    assert stats.kstest(ours.rvs(5000, rng=1), theirs.cdf).pvalue > 1e-4
    assert pickle.loads(pickle.dumps(ours)) == ours


def test_half_student_is_the_folded_t():
    dist, t = hb.HalfStudentT(5, 2), stats.t(5, scale=2)
    assert dist.pdf(3) == pytest.approx(2 * t.pdf(3))
    assert dist.cdf(3) == pytest.approx(2 * t.cdf(3) - 1)
    assert dist.mean() == pytest.approx(t.expect(abs))
    assert dist.var() == pytest.approx(t.var() - t.expect(abs) ** 2)


def test_parameters_broadcast():
    mu, sd, x = np.array([[0.0], [1]]), np.array([1.0, 2, 3]), np.arange(4.0).reshape(4, 1, 1)
    dist = hb.Normal(mu, sd)
    assert_allclose(dist.logpdf(x), stats.norm.logpdf(x, mu, sd))
    assert dist.mean().shape == dist.rvs().shape == dist._native()[1].shape[:-1] == (2, 3)
    assert dist.rvs((5, 2, 3)).shape == (5, 2, 3)
    with pytest.raises(ValueError, match="size"):
        dist.rvs(3)


def test_is_immutable_and_readable():
    scale = np.array([1.0, 2.5])
    dist = hb.HalfNormal(scale)
    scale[0] = 9
    assert repr(dist) == "HalfNormal(scale=[1, 2.5])"
    assert repr(dist.replace(scale=50)) == "HalfNormal(scale=50)"
    with pytest.raises(AttributeError, match="immutable"):
        dist.scale = 3
    with pytest.raises(ValueError, match="read-only"):
        dist.scale[0] = 3


def test_keeps_expressions_as_parameters():
    node = Symbolic()
    dist = hb.Gamma(node, 2)
    assert dist.shape is node
    assert dist.replace(shape=3).mean() == 1.5
    with pytest.raises(TypeError, match="not numbers yet"):
        dist.logpdf(1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hb.Normal(0, [1, -2]), ValueError, "sd must be positive; got -2 at index 1"),
        (lambda: hb.Normal(np.nan), ValueError, "mu must be finite"),
        (lambda: hb.Normal("1"), TypeError, "mu must be a real number"),
        (lambda: hb.Normal([1, 2], [1, 2, 3]), ValueError, "do not broadcast"),
        (lambda: hb.Uniform(1, 1), ValueError, "greater than lower"),
        (lambda: hb.Normal().ppf(95), ValueError, "probability"),
        (lambda: hb.Normal().rvs(2.5), TypeError, "size"),
        (lambda: hb.Normal().rvs(10**14), ValueError, "memory"),
        (lambda: hb.MultivariateNormal(0, [[1, 2], [2, 1]]), ValueError, "positive definite"),
        (lambda: hb.MultivariateNormal([0, 0, 0], np.eye(2)), ValueError, "mean must have shape"),
        (lambda: hb.InverseWishart(2, np.eye(3)), ValueError, "df must be greater than 2"),
        (lambda: hb.LKJ(2).rvs(), ValueError, "dimension"),
    ],
)
def test_refuses_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
