"""Student-t errors with so few degrees of freedom that the effects have several modes."""

import numpy as np
import pytest
from scipy import special, stats

import hbcore as hb
from hbcore.mcmc.diagnostics import diagnose
from hbcore.mixed.form import blocks
from tests.oracles import mixtures
from tests.oracles.calibration import assert_calibrated, assert_means

FEW_DF = hb.Uniform(1.05, 2.2)


def test_effects_with_several_modes_match_quadrature():
    y = np.array([[0.1, -0.1, 0.2, 0], [0.5, 0.3, 0.6, 0.4], [-0.3, -0.4, -0.2, -0.5], [0, 0.1, 2.5, 2.6]])
    y = np.vstack([y, [-0.2, 3.0, 3.1, 2.9]])
    w, z, grid = np.array([1, 2, 0.5, 1]), np.array([1, 0.8, 1.1, 1]), np.linspace(-3, 5, 201)
    priors = {"sigma": hb.LogNormal(-2, 0.2), "sd_g": hb.LogNormal(-0.5, 0.5), "df": FEW_DF}

    def loglik(sigma, sd_g, df):
        squares = w[:, None] * (y[..., None] - z[:, None] * grid) ** 2
        logs = np.array([np.log1p(squares / spread).sum(axis=1) for spread in (df * sigma**2)[:, 0]])
        levels = -(df[..., None] + 1) / 2 * logs + stats.norm.logpdf(grid, 0, sd_g)[:, None]
        return special.logsumexp(levels, axis=2).sum(axis=1) + y.size * stats.t.logpdf(0, df, 0, sigma)[:, 0]

    exact, error = mixtures.posterior_means(priors, loglik, 9)
    data = {"y": y.ravel(), "z": np.tile(z, 5), "g": np.repeat(np.arange(5), 4)}
    model = hb.MixedModel("y ~ 0 + (0 + z | g)", data, family="student_t", weights=np.tile(w, 5), priors=priors)
    post = model.sample(2000, rng=1)
    assert_means(post, exact, exact_error=error)
    assert 0.1 < np.mean(post["u_g"][..., 4, 0] > 1.5) < 0.9
    assert diagnose(post["u_g"]).ess_bulk.min() > 1000


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize(("distribution", "split"), [("gaussian", False), ("gaussian", True), ("student_t", False)])
def test_calibration(distribution, split, monkeypatch):
    if split:
        monkeypatch.setattr(blocks, "_AFFORDABLE", 0)
        monkeypatch.setattr(blocks, "_PATIENCE", 0)
    g, h, x = np.arange(30) % 6, np.arange(30) // 3, np.random.default_rng(0).normal(0.5, 1, 30)
    priors = {"beta": hb.Normal(0, 1), "sd_g": hb.LogNormal(0, 0.4), "sd_h": hb.Uniform(0.3, 2)}
    priors |= {"sigma": hb.LogNormal(-1, 0.4), "df": FEW_DF} | (
        {"df_g": hb.Uniform(2, 9)} if distribution != "gaussian" else {}
    )

    def replicate(rng):
        truth = {
            name: prior.rvs({"beta": 2, "sd_g": 2, "sd_h": 1}.get(name), rng=rng) for name, prior in priors.items()
        }
        u = (
            rng.normal(size=(6, 2))
            if distribution == "gaussian"
            else mixtures.draw(distribution, rng, 6, 2, df=truth["df_g"])
        )
        r, v = rng.uniform(-1, 1), truth["sd_h"] * rng.normal(size=(10, 1))
        u = u @ np.linalg.cholesky([[1, r], [r, 1]]).T * truth["sd_g"]
        y = truth["beta"] @ [x**0, x] + u[g, 0] + u[g, 1] * x + v[h, 0]
        data = {"y": y + truth["sigma"] * rng.standard_t(truth["df"], 30), "x": x, "g": g, "h": h}
        effects = None if distribution == "gaussian" else {"g": distribution}
        model = hb.MixedModel("y ~ x + (x | g) + (1 | h)", data, family="student_t", effects=effects, priors=priors)
        return truth | {"u_g": u, "u_h": v}, model.sample(200, chains=1, warmup=60, rng=rng)

    assert_calibrated(replicate, replicates=400, draws=15)
