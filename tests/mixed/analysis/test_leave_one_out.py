"""Leave-one-out where a row largely determines its own effect, against exact values on a grid of the parameters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")


def normal_rows(y, V, width=1):
    """For each covariance: the log-likelihood, and that of each row of `width` values given the others."""
    P, n = np.linalg.inv(V), len(y) // width
    blocks = np.einsum("diaib->diab", P.reshape(-1, n, width, n, width))
    scores = (P @ y).reshape(-1, n, width, 1)
    squares = (scores * np.linalg.solve(blocks, scores)).sum(axis=(2, 3))
    each = (np.linalg.slogdet(blocks)[1] - squares - width * np.log(2 * np.pi)) / 2
    return -(np.linalg.slogdet(V)[1] + P @ y @ y) / 2, each


def assert_exact(post, joint, each, atol=0.15):
    """`joint` weighs the points of the parameters, and `each` is a row's density given the others at each."""
    exact, loo = special.logsumexp(joint) - special.logsumexp(joint[:, None] - each, axis=0), post.loo()
    assert_allclose(loo.loo_i, exact, atol=atol)
    assert loo.elpd_loo == pytest.approx(exact.sum(), abs=0.5)
    assert not loo.warning


def test_studies_with_small_known_errors():
    generator, sd = np.random.default_rng(0), np.arange(0.4, 3, 0.02)
    y, s = generator.normal(size=30), generator.uniform(0.05, 0.3, 30)
    priors = {"beta": hb.Normal(0, 2), "sd_g": hb.HalfNormal(2)}
    post = hb.MixedModel("y ~ (1 | g)", {"y": y, "s": s, "g": range(30)}, known_se="s", priors=priors).sample(rng=1)
    joint, each = normal_rows(y, 4 + np.diag(s**2) + sd[:, None, None] ** 2 * np.eye(30))
    assert_exact(post, joint - sd**2 / 8, each)


def test_slopes_with_few_rows_and_unequal_variances():
    """The posterior's own draws of the variances stand for the grid."""
    generator, g, x = np.random.default_rng(1), np.arange(90) // 3, np.tile([-1.0, 0, 1], 30)
    f, w = g % 2, generator.uniform(0.5, 2, 90)
    y = generator.normal(size=30)[g] + generator.normal(size=30)[g] * x + 0.5 * generator.normal(size=90)
    table = {"y": y, "x": x, "g": g, "f": f}
    post = hb.MixedModel("y ~ 0 + (x || g)", table, weights=w, variance_by="f").sample(rng=1)
    sds, sigmas = (post[name][:, ::4].reshape(-1, 2) for name in ("sd_g", "sigma"))
    V = np.tensordot(sds**2, [np.ones((90, 90)), np.outer(x, x)], 1) * (g[:, None] == g)
    each = normal_rows(y, V + np.eye(90) * (sigmas[:, f] ** 2 / w)[:, None])[1]
    assert_exact(post, np.zeros(len(V)), each, atol=0.3)


def test_two_traits_of_animals_with_one_record():
    generator, m = np.random.default_rng(2), 60
    parents, A = [(None, None)] * 20 + [(i % 10, 10 + i // 4) for i in range(m - 20)], np.eye(m)
    for i, (sire, dam) in list(enumerate(parents))[20:]:
        A[i, :i] = A[:i, i] = (A[sire, :i] + A[dam, :i]) / 2
    ids = [f"a{i}" for i in range(m)]
    pedigree = hb.Pedigree(ids, *([None if p is None else ids[p] for p in each] for each in zip(*parents, strict=True)))
    y = np.linalg.cholesky(A) @ generator.normal(size=(m, 2)) + 0.7 * generator.normal(size=(m, 2))
    table = pd.DataFrame({"id": ids, "a": y[:, 0], "b": y[:, 1]})
    post = hb.MixedModel("cbind(a, b) ~ 0 + (1 | id)", table, relations={"id": pedigree}).sample(rng=1)
    G, R = (
        (post[sd][..., None] * post[corr] * post[sd][..., None, :])[:, ::8].reshape(-1, 2, 2)
        for sd, corr in (("sd_id", "corr_id"), ("sigma", "corr_residual"))
    )
    each = normal_rows(y.ravel(), np.kron(A, G) + np.kron(np.eye(m), R), 2)[1]
    assert post.loo().elpd_loo == pytest.approx(-special.logsumexp(-each, axis=0, b=1 / len(G)).sum(), abs=1)


@pytest.mark.parametrize(("size", "effects"), [(1, "gaussian"), (2, "gaussian"), (1, "laplace")])
def test_counts_with_small_levels(size, effects):
    generator, g = np.random.default_rng(3), np.arange(40) // size
    y = generator.poisson(np.exp(2.5 + generator.normal(size=40)[g]))
    options = {"priors": {"beta": hb.Normal(2, 2), "sd_g": hb.HalfNormal(2)}, "effects": {"g": effects}}
    post = hb.MixedModel("y ~ (1 | g)", {"y": y, "g": g}, family="poisson", **options).sample(rng=1)
    beta, sd = (axis.ravel() for axis in np.meshgrid(np.arange(1, 4, 0.05), np.arange(0.4, 3, 0.05)))
    eta, prior = np.arange(-6, 9, 0.02), stats.norm if effects == "gaussian" else stats.laplace(scale=0.5**0.5)
    weights = 0.02 * prior.pdf((eta - beta[:, None]) / sd[:, None]) / sd[:, None]
    own = stats.poisson.pmf(y[:, None], np.exp(eta))
    other = own[np.arange(40) ^ 1] if size == 2 else np.ones_like(own)
    levels = np.log(weights @ (own * other).T)
    joint = levels.sum(axis=1) / size - ((beta - 2) ** 2 + sd**2) / 8
    assert_exact(post, joint, levels - np.log(weights @ other.T), atol=0.25)
