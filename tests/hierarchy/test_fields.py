"""The fields of mixed models as nodes, against their dense covariances."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import hbcore as hb
from tests.oracles.calibration import assert_means
from tests.oracles.fields import FIELDS, W, data_for

QUICK = "bym2(area)", "ar1(t)"


def stated(term, is_free):
    """The field's other parameter is free, or else its sd."""
    data, value, h = data_for(term)[:60], FIELDS[term][2], hb.Hierarchy()
    field = hb.field(term, data, W if "area" in term else None)
    x = h.add("x", hb.Uniform(0.2, 1.2))
    u = h.add("u", hb.GaussianField(field, *((0.8, value * x) if is_free else (x, value))))
    h.observe("y", hb.Normal(u[field.rows], 0.5), data.y - data.y.mean())
    return h, data, field


@pytest.mark.parametrize("collapse", [True, False])
@pytest.mark.parametrize("term", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in FIELDS])
def test_posterior_and_evidence(term, collapse):
    _, _, value, covariance = FIELDS[term]
    h, data, field = stated(term, is_free := value is not None)
    assert ("integrated out" in str(h.plan(collapse=collapse))) == collapse
    xs, y, logs, means = np.linspace(0.2, 1.2, 81)[1::2], (data.y - data.y.mean()).to_numpy(), [], []
    for x in xs:
        cov = (0.64 * covariance(value * x) if is_free else x**2 * covariance(value))[np.ix_(data.area, data.area)]
        logs.append(stats.multivariate_normal.logpdf(y, cov=cov + 0.25 * np.eye(60)))
        means.append(cov[0] @ np.linalg.solve(cov + 0.25 * np.eye(60), y))
    h.define("first", (h._defined.get("u") if "u" not in h.names else h["u"])[field.rows[0]])
    post, weights = h.sample(400, warmup=300, chains=2, collapse=collapse, rng=1), special.softmax(logs)
    assert_means(post, {"x": weights @ xs, "first": weights @ means})
    if collapse:
        assert float(h.log_evidence(rng=1)) == pytest.approx(special.logsumexp(logs) - np.log(40), abs=2e-3)


@pytest.mark.parametrize("term", QUICK)
def test_prior_draws_and_files(term, tmp_path):
    h, data, field = stated(term, False)
    draws = h.given(x=1).prior_predictive(4000, rng=1)["u"][:, field.rows]
    cov = FIELDS[term][3](FIELDS[term][2])[np.ix_(data.area, data.area)]
    assert_allclose(
        np.cov(draws.T) / np.sqrt(np.outer(*[cov.diagonal()] * 2)),
        cov / np.sqrt(np.outer(*[cov.diagonal()] * 2)),
        atol=0.08,
    )
    (post := h.sample(300, warmup=100, chains=1, rng=1)).save(tmp_path / "field.hb")
    assert_array_equal(hb.load(tmp_path / "field.hb").extend(5)["u"], post.extend(5)["u"])
    assert post.log_likelihood().shape == (1, 300, 60)


@pytest.mark.slow
def test_counts_on_a_map_are_calibrated():
    h, field = hb.Hierarchy(), hb.field("bym2(area)", data := data_for("bym2(area)")[:40], W)
    u = h.add("u", hb.GaussianField(field, h.add("sd", hb.HalfNormal(1)), h.add("mixing", hb.Beta(2, 2))))
    h.observe("count", hb.Poisson(hb.exp(h.add("level", hb.Normal(1, 1)) + u[field.rows])), data["count"])
    assert h.calibrate(40, draws=200, warmup=200, rng=1).calibrated.all()


@pytest.mark.slow
@pytest.mark.parametrize("term", FIELDS)
def test_counts_on_a_field_have_the_posterior_of_the_mixed_model(term):
    data, value, h, graph = data_for(term)[:60], FIELDS[term][2], hb.Hierarchy(), W if "area" in term else None
    field = hb.field(term, data, graph)
    u = h.add("u", hb.GaussianField(field, h.add("sd", hb.HalfNormal(1)), value))
    h.observe("count", hb.family("negative_binomial", h.add("b", hb.Normal(0, 2)) + u[field.rows], 0.2), data["count"])
    options = {"family": "negative_binomial", "relations": None if graph is None else {"area": graph}}
    name = FIELDS[term][0]
    priors = {"beta": hb.Normal(0, 2), f"sd_{name}": hb.HalfNormal(1)}
    given = {"dispersion": 0.2} | {f"{each.name}_{name}": value for each in field.part.parameters}
    theirs = hb.MixedModel(f"count ~ {term}", data, priors=priors, **options).sample(given=given, rng=1)
    a, b = h.sample(rng=1)["sd"], theirs[f"sd_{name}"].reshape(4, -1)
    assert abs(a.mean() - b.mean()) < 4 * np.hypot(hb.mcse(a), hb.mcse(b))
    assert a.std() == pytest.approx(b.std(), rel=0.12)


def test_a_long_walk_is_planned_in_linear_memory():
    h, field = hb.Hierarchy(), hb.field("rw1(t)", {"t": np.arange(5000)})
    h.observe("y", hb.Normal(h.add("u", hb.GaussianField(field, h.add("sd", hb.HalfNormal(1)))), 1), np.zeros(5000))
    tracemalloc.start()
    plan, peak = str(h.plan()), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "centred" in plan
    assert peak < 5e7  # a dense design would take 2e8 bytes for each of its arrays


def test_the_beta_binomial():
    h, y, a = hb.Hierarchy(), np.array([0, 3, 9, 4]), np.linspace(0.01, 30, 3000)
    h.observe("y", hb.BetaBinomial(9, h.add("a", hb.Gamma(3, 1)), 2), y)
    logs = stats.betabinom.logpmf(y[:, None], 9, a, 2).sum(0) + stats.gamma.logpdf(a, 3)
    assert float(h.log_evidence()) == pytest.approx(special.logsumexp(logs) + np.log(0.01), abs=1e-4)
    assert_means(h.sample(rng=1), {"a": special.softmax(logs) @ a})
    assert h.given(a=1).prior_predictive(4000, rng=1)["y"].var() == pytest.approx(6, rel=0.05)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda data: hb.field("x", data), "one call of"),
        (lambda data: hb.field("s(x)", data), "one call of"),
        (lambda data: hb.field("x + rw1(t)", data), "one call of"),
        (lambda data: hb.field("icar(area)", data), "needs a graph"),
        (lambda data: hb.field("rw1(t)", data.assign(t=data.t.where(data.x < 1))), "rows lack a value"),
        (lambda data: hb.GaussianField(hb.field("ar1(t)", data), 1), "needs its phi"),
        (lambda data: hb.GaussianField(hb.field("ar1(t)", data), 1, 2), "phi must be from -1 to 1"),
        (lambda data: hb.Hierarchy().add("u", hb.GaussianField(hb.field("rw1(t)", data), [1, 2])), "single values"),
        (lambda data: hb.Hierarchy().add("u", hb.GaussianField(hb.field("rw1(t)", data), 1), size=2), "one field"),
    ],
)
def test_refusals(state, message):
    with pytest.raises(ValueError, match=message):
        state(data_for("ar1(t)"))
