"""How often 95% intervals hold the truth. `pytest -m slow -s` on this file prints the figures."""

import numpy as np
import pandas as pd
import pytest

import hbcore as hb
from tests.oracles.mixed import DenseModel

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")]


def layout(sizes, crossed=1):
    generator, g = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    noise = generator.normal(size=(2, len(g)))
    return pd.DataFrame({"g": g, "h": generator.integers(crossed, size=len(g)), "x": noise[0], "y": noise[1]})


def sleepstudy():
    return hb.datasets.sleepstudy().rename(columns={"Reaction": "y", "Days": "x", "Subject": "g"})


# The formula, the table, beta, sigma, and each factor's covariance.
DESIGNS = {
    "sleepstudy": ("y ~ x + (x | g)", sleepstudy(), [251, 10], 25.6, {"g": [[612, 9.6], [9.6, 35.1]]}),
    "six levels": ("y ~ x + (1 | g)", layout([5] * 6), [0, 1], 1, {"g": [[0.72]]}),
    "unbalanced, weak": ("y ~ x + (1 | g)", layout([1, 2, 3, 6, 15] * 5), [0, 1], 1, {"g": [[0.16]]}),
    "crossed": ("y ~ x + (1 | g) + (1 | h)", layout([6] * 24, 10), [0, 1], 1, {"g": [[1]], "h": [[0.36]]}),
}


def experiments(name, count=1000):
    formula, table, beta, sigma, cov = DESIGNS[name]
    fit, dense, generator = hb.MixedModel(formula, table).fit(), DenseModel(formula, table), np.random.default_rng(1)
    for _ in range(count):
        (y, u), (other, _) = (dense.simulate(np.array(beta), cov, sigma, generator) for _ in range(2))
        mean = dense.X @ beta + sum(Z @ u[factor].ravel() for factor, Z in dense.Z.items())
        yield fit.refit(y), dense.X @ beta, mean, generator.normal(mean, sigma), other


def parameters(name):
    *_, beta, sigma, cov = DESIGNS[name]
    values = [*beta, sigma]
    for covariance in map(np.array, cov.values()):
        sds = np.sqrt(covariance.diagonal())
        values += [*sds, *(covariance / np.outer(sds, sds))[np.triu_indices(len(sds), 1)]]
    return np.array(values)


def holds(table, truth):
    return (table.lower <= truth) & (truth <= table.upper)


def assert_nominal(label, hits, unchecked=()):
    hits = pd.DataFrame(hits)
    print(f"\n{label}:", hits.mean().round(3).to_dict())
    assert (np.abs(hits.mean().drop(list(unchecked)) - 0.95) < 3.5 * np.sqrt(0.95 * 0.05 / len(hits))).all()


@pytest.mark.parametrize("name", DESIGNS)
def test_bootstrap(name):
    options, truth = {"method": "bootstrap", "replicates": 500, "rng": np.random.default_rng(2)}, parameters(name)
    hits = pd.DataFrame([holds(fit.confint(**options), truth) for fit, *_ in experiments(name)])
    correlations = hits.filter(like="corr_")  # known to be conservative, as docs/performance.md says
    assert_nominal(f"bootstrap, {name}", hits, correlations.columns)
    assert correlations.mean().between(0.93, 0.99).all()


@pytest.mark.parametrize("name", DESIGNS)
def test_profile(name):
    assert_nominal(f"profile, {name}", [holds(fit.confint(), parameters(name)) for fit, *_ in experiments(name, 500)])


@pytest.mark.parametrize("name", DESIGNS)
def test_wald(name):
    """No claim is made for a factor's sds and correlations, which may be on or near the boundary."""
    hits = [holds(fit.confint(method="wald"), parameters(name)) for fit, *_ in experiments(name)]
    assert_nominal(f"Wald, {name}", hits, hits[0].index[3:])


@pytest.mark.parametrize("name", DESIGNS)
def test_predictions(name):
    cases = {
        "population": {"groups": False},
        "fitted level": {},
        "its observation": {"kind": "observation"},
        "new level's observation": {"kind": "observation", "groups": "new"},
    }
    hits = [
        {key: holds(fit.predict_interval(**cases[key]), truth).mean() for key, truth in zip(cases, truths, strict=True)}
        for fit, *truths in experiments(name)
    ]
    assert_nominal(f"predictions, {name}", hits)


def others():
    """Fits whose estimates serve as the truth."""
    generator, table = np.random.default_rng(0), layout([8] * 20)
    eta = table.x / 2 + generator.normal(size=20)[table.g] * 0.7
    binomial = table.assign(y=generator.binomial(6, 1 / (1 + np.exp(-eta))))
    heavy, serial = table.assign(y=eta + generator.standard_t(3, 160)), {"ar1": ("x", "g")}
    return {
        "binomial": lambda: hb.MixedModel("cbind(y, 6 - y) ~ x + (1 | g)", binomial, family="binomial").fit(),
        "student_t": lambda: hb.MixedModel("y ~ x + (1 | g)", heavy, family="student_t").fit(),
        "ar1": lambda: hb.MixedModel("y ~ x + (1 | g)", sleepstudy(), **serial).fit(),
    }


@pytest.mark.parametrize(
    ("name", "method"), [("binomial", "bootstrap"), ("binomial", "profile"), ("student_t", "wald"), ("ar1", "wald")]
)
def test_other_families(name, method):
    fit, hits = others()[name](), []
    truth = fit.confint(method="wald").estimate
    for place, y in enumerate(fit.simulate(300, rng=1)):
        again = fit.refit(np.c_[y, 6 - y] if name == "binomial" else y)
        hits.append(holds(again.confint(method=method, replicates=200, rng=place), truth))
    assert_nominal(f"{method}, {name}", hits)
