"""Large covariance matrices, which are updated by interweaving in place of the collapsed transition."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hbcore as hb
from hbcore.mixed.engines import engine
from tests.catalogue import assert_same_draws
from tests.oracles.calibration import assert_calibrated, assert_means

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
K, LEVELS = 4, 6
BELOW = np.tril_indices(K, -1)
FORMULA = "y ~ 1 + (x0 + x1 + x2 | g) + (0 + z | g)"
PRIORS = {
    "half-normal": {"sd_g": hb.HalfNormal(0.7), "corr_g": hb.LKJ(1)},
    "bounded": {"sd_g": hb.Uniform(0.1, 1), "corr_g": hb.LKJ(2.5)},
    "on variances": {"var_g": hb.InverseGamma(3, 1), "corr_g": hb.LKJ(0.8)},
    "inverse Wishart": {"var_g": hb.InverseWishart(8, 0.8 * np.eye(K) + 0.5)},
}
PEDIGREE = hb.Pedigree([1, 2, 3, 4, 5, 6], [0, 0, 1, 1, 3, 3], [0, 0, 2, 2, 4, 4])
KINSHIP = np.asarray(PEDIGREE.relationship(range(1, 7)))


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The moves of this kind that each chain got. Every model here must have one."""
    moves, make = [], engine.interweavings
    monkeypatch.setattr(engine, "interweavings", lambda state: moves.append(make(state)) or moves[-1])
    yield moves
    assert any(moves)


def design(n, k=K, levels=LEVELS):
    """The columns are correlated and off centre, so that the equations' differ from those of the prior."""
    rng = np.random.default_rng(0)
    x = 0.8 * rng.normal(size=(n, k - 1)) + 0.4 * rng.normal(0.5, 1, size=(n, 1))
    table = pd.DataFrame(x).add_prefix("x").assign(g=1 + np.arange(n) % levels, z=rng.normal(size=n))
    return table, np.c_[np.ones(n), x]


class Simulation:
    """Draws of everything from the prior, for one term of K columns and perhaps an independent one beside it."""

    def __init__(self, prior, family, related, n):
        self.family, self.related, self.beside = family, related, prior != "inverse Wishart"
        self.priors = PRIORS[prior] | {"beta": hb.Normal(0, 0.5)}
        self.priors |= {"sigma": hb.Uniform(1, 2)} if family == "gaussian" else {}
        self.table, self.Z = design(n)

    def draw(self, count, rng):
        priors, width = self.priors, K + self.beside
        cov = np.zeros((count, width, width))
        if not self.beside:
            cov[:] = stats.invwishart(priors["var_g"].df, priors["var_g"].scale).rvs(count, random_state=rng)
        else:
            sd = priors.get("sd_g", priors.get("var_g")).rvs((count, width), rng=rng) ** (
                1 if "sd_g" in priors else 0.5
            )
            cov[:, :K, :K], cov[:, K, K] = hb.LKJ(priors["corr_g"].eta, K).rvs(count, rng=rng), 1
            cov *= sd[:, :, None] * sd[:, None, :]
        u = rng.normal(size=(count, LEVELS, width)) @ np.linalg.cholesky(cov).transpose(0, 2, 1)
        u = np.linalg.cholesky(KINSHIP) @ u if self.related else u
        beta, sd = rng.normal(0, 0.5, (count, 1)), np.sqrt(np.einsum("saa->sa", cov))
        eta = beta + np.einsum("sia,ia->si", u[:, self.table.g - 1], np.c_[self.Z, self.table.z][:, :width])
        if self.family == "gaussian":
            response = stats.norm(eta, rng.uniform(1, 2, (count, 1)))
        else:
            response = stats.poisson(np.exp(eta)) if self.family == "poisson" else stats.bernoulli(special.expit(eta))
        return summaries({"beta": beta, "sd_g": sd, "corr_g": cov / sd[:, :, None] / sd[:, None], "u_g": u}), response

    def model(self, y):
        relations = {"g": PEDIGREE} if self.related else None
        formula = FORMULA if self.beside else FORMULA.rpartition(" + (")[0]
        return hb.MixedModel(
            formula, self.table.assign(y=y), family=self.family, priors=self.priors, relations=relations
        )


def summaries(draws):
    corr = draws["corr_g"][..., :K, :K]
    found = {"beta": draws["beta"], "log sd": np.log(draws["sd_g"]), "corr": corr[..., *BELOW]}
    found |= {"determinant": np.linalg.det(corr), "u": draws["u_g"][..., 0, :]}
    return found | {"size of v": (draws["u_g"] ** 2).mean(axis=-2) / draws["sd_g"] ** 2}


CASES = [
    ("half-normal", "gaussian", False),
    ("bounded", "gaussian", False),
    ("on variances", "binomial", False),
    ("inverse Wishart", "gaussian", False),
    ("half-normal", "poisson", False),
    ("half-normal", "gaussian", True),
]


@pytest.mark.parametrize("size", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_importance_sampling_from_the_prior(case, size):
    rng, simulation = np.random.default_rng(1), Simulation(*case, n=12)
    y = np.array([1, 0, 1, 1, 0, 0, 1, 1, 0, 1, 0, 0]) * (1 if case[1] == "binomial" else 2)
    values, response = simulation.draw(50_000 * size, rng)
    weights = special.softmax((response.logpdf if case[1] == "gaussian" else response.logpmf)(y).sum(axis=1))
    assert 1 / (weights @ weights) > 300
    exact = {name: weights @ value for name, value in values.items()}
    errors = {name: np.sqrt(weights**2 @ (value - exact[name]) ** 2) for name, value in values.items()}
    assert_means(summaries(simulation.model(y).sample(1000 * size, rng=1)), exact, exact_error=errors)


@pytest.mark.parametrize("replicates", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES[::2], ids=str)
def test_calibration(case, replicates):
    simulation = Simulation(*case, n=90)

    def replicate(rng):
        truth, response = simulation.draw(2, rng)
        post = simulation.model(response.rvs(random_state=rng)[0]).sample(200, chains=1, warmup=100, rng=rng)
        return {name: value[0] for name, value in truth.items()}, summaries(post)

    assert_calibrated(replicate, replicates=replicates, draws=15)


def slopes(k, n, levels, **options):
    """Half of the slopes do not vary."""
    (table, Z), rng = design(n, k, levels), np.random.default_rng(1)
    u = rng.normal(size=(levels, k)) @ rng.normal(size=(k, k)) / np.sqrt(k) * (np.arange(k) % 2 == 0)
    columns = " + ".join(table.columns[: k - 1])
    table["y"] = (Z * u[table.g - 1]).sum(axis=1) + rng.normal(size=n)
    return hb.MixedModel(f"y ~ {columns} + ({columns} | g)", table, **options)


def test_ten_slopes_mix():
    summary = slopes(10, 1200, 30).sample(rng=1, chains=2).summary()
    assert summary.ess_bulk.min() > 200
    assert summary.r_hat.max() < 1.02


OTHERS = [{"family": "student_t"}, {"solver": "iterative"}, {"priors": {"beta": hb.Horseshoe()}}]


@pytest.mark.parametrize("options", OTHERS, ids=str)
def test_beside_other_moves_it_agrees_with_the_collapsed_transition(options, monkeypatch):
    model = slopes(K, 80, 8, **options)
    found = summaries(model.sample(1500, chains=2, rng=1))
    monkeypatch.setattr(engine, "interweavings", lambda _: [])
    other = summaries(model.sample(1500, chains=2, rng=2))
    means = {name: draws.mean(axis=(0, 1)) for name, draws in other.items()}
    errors = {name: hb.diagnose(draws).mcse for name, draws in other.items()}
    assert_means(found, means, exact_error=errors, fewest_effective=100)


@pytest.mark.parametrize("warmup", [0, 200])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_extended_chains_are_those_of_an_unbroken_run(family, warmup):
    simulation, rng = Simulation("half-normal", family, False, n=60), np.random.default_rng(1)
    model = simulation.model(simulation.draw(2, rng)[1].rvs(random_state=rng)[0])
    assert_same_draws(model.sample(3, warmup=warmup, rng=1).extend(9), model.sample(12, warmup=warmup, rng=1))
