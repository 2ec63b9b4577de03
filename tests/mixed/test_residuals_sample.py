"""Posteriors of several traits, variances by group and AR(1) errors."""

import numpy as np
import pytest
from scipy import stats

import hbcore as hb
from hbcore._native.mme.layout import lay_out
from tests.mixed.residual_cases import CASES, DAYS, TRAITS, Case
from tests.oracles.calibration import assert_calibrated, assert_means


@pytest.fixture(params=["together", "blocks", "apart"])
def scheme(request, monkeypatch):
    """Sample a small model in each of the ways that large ones are."""
    if request.param != "together":

        def plan(form, *_):
            return [(lay_out(form.gram, [f][: len(form.groups)]), 1, 20) for f in range(len(form.groups) or 1)]

        monkeypatch.setattr("hbcore.mixed.sampling.plan_blocks", plan)
        monkeypatch.setattr("hbcore.mixed.engines.structured._joint_block", lambda *_: -(request.param == "apart"))


def test_traits_without_groups_are_conjugate(scheme):
    """Under a flat prior of beta, the covariance is inverse Wishart about the least-squares residuals."""
    table, scale = Case(3, {}).simulate()[:25], np.diag([1.0, 2, 3]) + 0.5
    priors = {"beta": hb.Normal(0, 1e5), "sigma2": hb.InverseWishart(5, scale)}
    post = Case(3, {}).model(table, priors=priors).sample(2000, rng=0)
    X, Y = np.c_[np.ones(25), table.x], table[TRAITS].to_numpy()
    beta = np.linalg.lstsq(X, Y)[0]
    want = stats.invwishart(5 + 25 - 2, scale + (Y - X @ beta).T @ (Y - X @ beta)).mean()
    draws = {
        "beta": post["beta"],
        "cov": post["sigma"][..., None] * post["corr_residual"] * post["sigma"][..., None, :],
    }
    assert_means(draws, {"beta": beta.T.ravel(), "cov": want})


@pytest.fixture(scope="module")
def weighted_prior_draws():
    case = Case(1, {"subject": False, "rater": False}, {"ar1": ("when", "subject"), "variance_by": "sex"})
    table, distribution, generator = (
        case.simulate().query("subject < 6"),
        hb.LogNormal(0, 0.3),
        np.random.default_rng(0),
    )
    priors = {
        "beta": hb.Normal(0, 1e4),
        "phi": hb.Beta(5, 5),
        "sigma": distribution,
        "sd_subject": distribution,
        "sd_rater": distribution,
    }
    x = np.c_[distribution.rvs((1000, 4), rng=generator), generator.beta(5, 5, 1000)]
    variances = x[:, :4, None, None] ** 2
    weights = np.exp(
        [case.dense(table, v[:2], v[2:], phi).loglik(True) for v, phi in zip(variances, x[:, 4], strict=True)]
    )
    return case.model(table, priors=priors), x, weights / weights.sum()


def test_ar1_matches_importance_sampling(scheme, weighted_prior_draws):
    model, x, weights = weighted_prior_draws
    post, mean = model.sample(1000, chains=2, rng=0), weights @ x
    draws = np.concatenate([post["sd_subject"], post["sd_rater"], post["sigma"], post["phi"][..., None]], axis=2)
    assert_means({"x": draws}, {"x": mean}, exact_error={"x": np.sqrt(weights**2 @ (x - mean) ** 2)})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("name", [name for name in CASES if name != "two traits, slopes"])
def test_calibration(name, scheme):
    case, sd_distribution, half = CASES[name], hb.LogNormal(-0.3, 0.4), hb.LKJ(2)
    phi_distribution = hb.Uniform(-0.8, 0.8) if case.options.get("ar1") == DAYS["ar1"] else hb.Beta(2, 2)
    widths = {g: case.t * (1 + slope) for g, slope in case.terms.items()}
    priors = {"beta": hb.Normal(0, 2), "sigma": sd_distribution} | {f"sd_{g}": sd_distribution for g in widths}
    priors |= {f"corr_{g}": half for g, k in (widths | {"residual": case.t}).items() if k > 1}
    priors |= {"phi": phi_distribution} if "ar1" in case.options else {}

    def replicate(generator):
        def covariance(k):
            sd = sd_distribution.rvs(k, rng=generator)
            return np.outer(sd, sd) * (hb.LKJ(2, k).rvs(rng=generator) if k > 1 else 1)

        def scales(matrices):
            return np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))

        table = case.table(generator, 48)
        covariances = [covariance(k) for k in widths.values()]
        residuals = np.array([covariance(case.t) for _ in range(case.n_groups(table))])
        beta, phi = generator.normal(0, 2, 2 * case.t), phi_distribution.rvs(rng=generator)
        table, effects = case.respond(table, generator, beta, covariances, residuals, phi)
        post = case.model(table, priors=priors).sample(93, chains=1, warmup=60, rng=generator)
        draws = {name: post[name] for name in post.names}
        truth = {"beta": beta, "sigma": scales(residuals).reshape(post["sigma"].shape[2:])}
        truth |= {"phi": phi} if "ar1" in case.options else {}
        for g, G, u in zip(widths, covariances, effects, strict=True):
            truth |= {f"sd_{g}": scales(G), f"u_{g}": u[-widths[g] :]}
            draws[f"u_{g}"] = post[f"u_{g}"][:, :, -1]
        for g, G in [*zip(widths, covariances, strict=True), ("residual", residuals[-1])]:
            if len(G) > 1:
                truth[f"corr_{g}"] = G[0, 1] / scales(G)[:2].prod()
                draws[f"corr_{g}"] = post[f"corr_{g}"][..., 0, 1].reshape(1, 93, -1)[..., -1]
        return truth, draws

    assert_calibrated(replicate, replicates=200)
