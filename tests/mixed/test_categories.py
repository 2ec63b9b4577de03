"""Ordinal and categorical responses, against textbook formulas and quadrature."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from hbcore.mixed.families.categories import CategoryFamily
from tests.oracles.calibration import assert_calibrated, assert_means

ERRORS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
THRESHOLDS, FORMULA = np.array([-1.0, 0.2, 0.8]), "y ~ x + (1 | g)"
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(30)
NODE_WEIGHTS /= NODE_WEIGHTS.sum()
every_link = pytest.mark.parametrize("link", ERRORS)


def ordinal_shares(link, thresholds, eta, scale=1.0):
    below = ERRORS[link].cdf((thresholds - np.expand_dims(eta, -1)) / np.expand_dims(scale, -1))
    return np.diff(below, prepend=0, append=1)


def multinomial_shares(log_odds):
    return special.softmax(np.insert(log_odds, 0, 0, axis=-1), axis=-1)


def choose(shares, rng):
    return (shares.cumsum(axis=1)[:, :-1] < rng.random((len(shares), 1))).sum(axis=1)


@cache
def table(link="logit", n=240, levels=30):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": np.arange(n) % levels, "h": rng.integers(12, size=n), "x": rng.normal(1, 1, n)})
    data["f"], effects = rng.choice(["a", "b"], n), rng.normal(size=(levels, 2)) @ [[1.2, 0.8], [0, 0.9]]
    eta = 0.7 * data.x + effects[data.g, 0] + 0.5 * rng.normal(size=12)[data.h]
    data["y"] = choose(ordinal_shares(link, THRESHOLDS, eta.to_numpy()), rng)
    data["kind"] = choose(multinomial_shares(np.outer(data.x, [0.5, -0.5]) + effects[data.g]), rng)
    return data


@cache
def ordinal_fit(link="logit"):
    return hb.MixedModel(FORMULA, table(link), family="ordinal", link=link).fit()


@cache
def categorical_fit():
    return hb.MixedModel("kind ~ x + (1 | g)", table(), family="categorical").fit()


def integrated(shares, y, g, weights):
    """The log-likelihood, from shares shaped (node, row, category)."""
    terms = np.log(np.maximum(shares[:, np.arange(len(y)), y], 1e-300)) @ np.eye(g.max() + 1)[g]
    return special.logsumexp(terms, axis=0, b=weights[:, None]).sum()


def derivatives(function, at, step=1e-3):
    axes, middle = step * np.eye(len(at)), function(at)
    slopes = np.array([function(at + a) - function(at - a) for a in axes]) / (2 * step)
    bends = np.empty((len(at), len(at)))  # along the sum of each two axes
    for a, b in zip(*np.tril_indices(len(at)), strict=True):
        move = axes[a] + axes[b]
        bends[a, b] = bends[b, a] = (function(at + move) + function(at - move) - 2 * middle) / step**2
    return slopes, (bends - np.add.outer(bends.diagonal(), bends.diagonal()) / 4) / 2


def assert_maximum(loglik, at, errors, found):
    slopes, hessian = derivatives(loglik, at)
    covariance = np.linalg.inv(-hessian)
    assert slopes @ covariance @ slopes < 0.05**2
    assert found == pytest.approx(loglik(at), abs=0.03)
    assert_allclose(errors, np.sqrt(covariance.diagonal())[: len(errors)], 0.02)
    return covariance


@every_link
def test_an_ordinal_fit_is_the_exact_maximum(link):
    data, fit = table(link), ordinal_fit(link)
    nodes = np.linspace(-6, 6, 61)

    def loglik(v):
        shares = ordinal_shares(link, v[:3], v[3] * data.x.to_numpy() + v[4] * nodes[:, None])
        return integrated(shares, data.y, data.g, special.softmax(-(nodes**2) / 2))

    assert list(fit.fixed.index) == list(fit.vcov.index) == list(fit.tests().index) == ["x"]
    assert list(fit.thresholds.index) == ["0|1", "1|2", "2|3"]
    assert fit.n_parameters == 5
    at = np.r_[fit.thresholds, fit.fixed, fit.cov["g"].to_numpy().item() ** 0.5]
    assert_maximum(loglik, at, np.r_[fit.thresholds_se, fit.se], fit.loglik)


def test_a_scale_formula_divides_the_distance_to_each_threshold():
    data, x = table(), table().x.to_numpy()
    fit = hb.MixedModel(FORMULA, data, family="ordinal", dispersion="~ f").fit()

    def loglik(v):
        scale = np.exp(v[4] * (data.f == "b").to_numpy())
        shares = ordinal_shares("logit", v[:3], v[3] * x + v[5] * NODES[:, None], scale)
        return integrated(shares, data.y, data.g, NODE_WEIGHTS)

    tests = fit.tests()
    assert list(tests.index) == ["x", "dispersion~f[T.b]"]
    at = np.r_[fit.thresholds, tests.estimate, fit.cov["g"].to_numpy().item() ** 0.5]
    assert_maximum(loglik, at, np.r_[fit.thresholds_se, fit.se], fit.loglik)
    want = ordinal_shares("logit", at[:3], at[3] * x, np.exp(at[4] * (data.f == "b").to_numpy()))
    assert_allclose(fit.predict(data, groups=False), want)


def test_a_categorical_fit_is_the_exact_maximum():
    data, fit = table(), categorical_fit()
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    grid, weights = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 1, 2), np.outer(weights, weights).ravel()

    def log_odds(v):
        return v[[0, 2]] + np.outer(data.x, v[[1, 3]]) + grid @ [[v[4], v[5]], [0, v[6]]]

    def loglik(v):
        return integrated(multinomial_shares(log_odds(v)), data.kind, data.g, weights / weights.sum())

    assert list(fit.fixed.index) == ["1:Intercept", "1:x", "2:Intercept", "2:x"]
    at = np.r_[fit.fixed, np.linalg.cholesky(fit.cov["g"])[np.tril_indices(2)]]
    assert_maximum(loglik, at, fit.se, fit.loglik)
    want = np.average(multinomial_shares(log_odds(at)), 0, weights)
    assert_allclose(fit.predict(groups="new"), want, atol=1e-3)
    simulated = fit.simulate(400, rng=0)  # whose new effects must be correlated across the categories
    assert_allclose([np.mean(simulated == k) for k in range(3)], want.mean(axis=0), atol=0.01)


def test_an_offset_is_added_to_every_log_odds():
    data, plain = table(), categorical_fit()
    model = hb.MixedModel("kind ~ x + offset(0.7 * x) + (1 | g)", data, family="categorical")
    fit = model.fit()
    assert_allclose(fit.fixed, plain.fixed - [0, 0.7, 0, 0.7], atol=2e-3)
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-3)
    for rows in None, data[:9]:
        assert_allclose(fit.predict(rows), plain.predict(rows), atol=1e-3)
    held = model.fit(given={"beta": {"2:x": fit.fixed["2:x"]}})
    assert_allclose(held.predict(data[:9]), plain.predict(data[:9]), atol=2e-3)
    assert_allclose(
        fit.marginal_means(at={"x": 2}).table.estimate, plain.marginal_means(at={"x": 2}).table.estimate, atol=1e-3
    )
    assert_allclose(model.sample(300, chains=2, rng=1).predict(data[:9]), plain.predict(data[:9]), atol=0.06)


def test_the_reference_category_does_not_matter():
    data, formula = table(), "{} ~ x + (1 | g) + (1 | h)"
    first, second = (
        hb.MixedModel(formula.format(y), data, family="categorical").fit(quadrature=1)
        for y in ("kind", "relevel(factor(kind), '2')")
    )
    assert second.categories == [2, 0, 1]
    assert first.loglik == pytest.approx(second.loglik, abs=1e-4)
    assert_allclose(first.predict()[:, [2, 0, 1]], second.predict(), atol=1e-3)


CASES = [
    *(
        ("y", {"family": "ordinal", "link": link, "dispersion": scale})
        for link in ERRORS
        for scale in (None, "~ x + (1 | h)")
    ),
    ("y", {"family": "categorical"}),
]


@pytest.mark.parametrize(("response", "options"), CASES)
def test_the_gradient_of_laplaces_approximation(response, options):
    model = hb.MixedModel(f"{response} ~ x + (1 | g) + (1 | h)", table(), weights=1 + table().h % 3, **options)
    estimate = model.fit(quadrature=1, given=None)._estimate
    objective, start = estimate.objective(), estimate.likelihood._start()
    start *= np.where(np.arange(len(start)) < estimate.table.n_of_terms, 0.2, 1)
    numerical = [objective.value(start + step) - objective.value(start - step) for step in 1e-5 * np.eye(len(start))]
    assert_allclose(objective.evaluate(start)[1], np.divide(numerical, 2e-5), 1e-4, 1e-3)


@pytest.mark.parametrize(
    "options", [*({"family": "ordinal", "link": link} for link in ERRORS), {"family": "categorical"}]
)
def test_extreme_predictors(options):
    response = hb.MixedModel("y ~ 1", table(), **options)._engine.response
    family, n = response.family, len(table())
    values = {"thresholds": family.ordinal.thresholds(np.diff(response.observed.marginal))} if family.is_ordinal else {}
    for size in 1, 5, 30, 250, 1e4:
        eta = size * np.random.default_rng(0).uniform(-1, 1, response.likelihood.n)
        at = family.at(eta[:n], values | dict(zip(family.predictors, eta.reshape(-1, n), strict=False)))
        shares, (total, score, weight) = family.categories.probabilities(at), response.likelihood.expand(eta)
        assert_allclose(shares.sum(axis=-1), 1)
        assert shares.min() >= 0
        assert weight.min() >= -1e-9 * size
        assert np.isfinite(total + score.sum() + weight.sum())
        if size <= (5 if options.get("link") == "cloglog" else 30):
            assert total == pytest.approx(family.categories.log_probability(response.observed.y, at).sum(), 1e-10)


@every_link
def test_two_categories_are_a_binary_outcome(link):
    data = table().assign(y=table().y > 1)
    ordinal = hb.MixedModel(FORMULA, data, family="ordinal", link=link).fit()
    binary = hb.MixedModel(FORMULA, data.assign(y=~data.y), family="binomial", link=link).fit()
    assert_allclose(np.r_[ordinal.thresholds, -ordinal.fixed], binary.fixed, 1e-4)
    assert_allclose(np.r_[ordinal.thresholds_se, ordinal.se], binary.se, 1e-3)
    assert_allclose(ordinal.icc(), binary.icc(), 1e-4)
    assert_allclose(ordinal.predict(groups="new")[:, 0], binary.predict(groups="new"), 1e-4)
    if link == "logit":
        categorical = hb.MixedModel(FORMULA, data, family="categorical").fit()
        assert_allclose(categorical.fixed, -binary.fixed, 1e-4)
        assert_allclose(categorical.predict(), ordinal.predict(), 1e-4)


def test_the_order_is_stated_or_refused():
    pl = pytest.importorskip("polars")
    data, words = table()[["x", "g"]], ["none", "low", "medium", "high"]
    text, want = np.take(words, table().y), ordinal_fit().thresholds.to_numpy()
    stated = [
        (FORMULA, data.assign(y=pd.Categorical(text, words, ordered=True))),
        (
            FORMULA,
            pl.DataFrame({"x": data.x.to_numpy(), "g": data.g.to_numpy(), "y": pl.Series(text, dtype=pl.Enum(words))}),
        ),
        (FORMULA, data.assign(y=np.take(["2", "9", "10", "11"], table().y))),
        (FORMULA, data.assign(y=pd.Categorical(table().y, [3, 1, 0, 2]))),
        (FORMULA, data.assign(y=table().y / 2 - 1)),
        (f"factor(y, levels=c{tuple(words)}) ~ x + (1 | g)", data.assign(y=text)),
    ]
    for formula, own in stated:
        assert_allclose(hb.MixedModel(formula, own, family="ordinal").fit().thresholds, want)
    for formula, y in (FORMULA, text), (FORMULA, pd.Categorical(text)), ("ordered(y) ~ x", text):
        with pytest.raises(ValueError, match=r"no stated order.*levels=c\('high', "):
            hb.MixedModel(formula, data.assign(y=y), family="ordinal")


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
def test_an_empty_category_is_named(family):
    data = table().assign(y=pd.Categorical(table().y * 2, [0, 1, 2, 4, 6], ordered=True))
    with pytest.warns(UserWarning, match="No row of y is in 1,"):
        fit = hb.MixedModel("y ~ x", data, family=family).fit()
    assert fit.categories == [0, 2, 4, 6]
    assert set(fit.simulate(rng=0)[0]) == {0, 2, 4, 6}
    with pytest.raises(ValueError, match="no row of y is in the category 6"):
        fit.refit(np.minimum(table().y * 2, 4))


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
@pytest.mark.parametrize(
    "cause",
    ["y > 1", *(pytest.param(x, marks=pytest.mark.slow) for x in ["y == 3", "y + x / 100"]), "(y == 0) * (h == 1)"],
)
def test_separation_is_named(family, cause):
    model = hb.MixedModel(
        "y ~ z + (1 | g)", table().assign(z=1.0 * table().eval(cause, engine="python")), family=family
    )
    with pytest.warns(hb.ConvergenceWarning, match="separation: .*z"):
        assert not model.fit().converged


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ 0 + f", {"family": "ordinal"}, "thresholds stand for"),
        ("y ~ x", {"family": "ordinal", "dispersion": "~ 1"}, "needs a term"),
        ("y ~ x", {"family": "ordinal", "zero_inflation": "~ 1"}, "no zero_inflation"),
        ("y ~ x", {"family": "categorical", "link": "probit"}, "link of categorical"),
        ("x ~ f", {"family": "ordinal"}, "240 distinct values"),
        ("I(0 * y) ~ f", {"family": "categorical"}, "nothing to explain"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(formula, table(), **options)


def test_given_thresholds_and_coefficients():
    fit, model = ordinal_fit(), hb.MixedModel(FORMULA, table(), family="ordinal")
    for given in {"thresholds": fit.thresholds}, {"beta": fit.fixed.to_numpy()}:
        held = model.fit(given=given)
        assert_allclose(
            np.r_[held.thresholds, held.fixed, held.loglik], np.r_[fit.thresholds, fit.fixed, fit.loglik], 2e-3
        )
        assert_allclose(held.predict(table(), scale="link"), fit.predict(scale="link"), atol=5e-3)
    post = model.sample(300, chains=2, rng=0, given={"thresholds": THRESHOLDS})
    assert_allclose(post["thresholds"], np.broadcast_to(THRESHOLDS, (2, 300, 3)))
    assert list(post.summary().index) == ["beta[x]", "sd_g[Intercept]"]
    with pytest.raises(ValueError, match="rising numbers"):
        model.fit(given={"thresholds": [0, -1, 1]})


def test_intervals_of_probabilities_follow_the_delta_method():
    data = table(n=3000)
    fit, new = hb.MixedModel("y ~ x", data, family="ordinal").fit(), pd.DataFrame({"x": [-1.0, 1, 3]})
    at = np.r_[fit.thresholds, fit.fixed]

    def shares(v, x):
        return ordinal_shares("logit", v[:3], v[3] * x.to_numpy())

    covariance = assert_maximum(
        lambda v: np.log(shares(v, data.x)[np.arange(3000), data.y]).sum(),
        at,
        np.r_[fit.thresholds_se, fit.se],
        fit.loglik,
    )
    slopes = np.array([shares(at + step, new.x) - shares(at - step, new.x) for step in 1e-5 * np.eye(4)]) / 2e-5
    found = fit.predict_interval(new)
    assert_allclose(found.estimate, shares(at, new.x))
    assert_allclose(found.se, np.sqrt(np.einsum("ark,ab,brk->rk", slopes, covariance, slopes)), 0.03)
    assert_allclose(fit.predict_interval(new, scale="link").se, abs(new.x) * fit.se.x, 1e-3)
    reach = np.outer(fit.thresholds_se, [-1.96, 1.96])
    for method in "wald", "profile":
        limits = fit.confint("thresholds", method=method)[["lower", "upper"]]
        assert_allclose(limits, at[:3, None] + reach, atol=5e-3)


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
def test_the_posterior_of_three_shares(family):
    """By a sum over a grid of the two parameters, under priors that the few rows do not outweigh."""
    counts, grid = np.array([2, 1, 6]), np.linspace(-7, 7, 300)
    a, b = np.meshgrid(grid, grid)
    if family == "ordinal":
        priors, values = (
            {"beta": {"Intercept": hb.Normal(0, 1)}, "gaps": hb.HalfNormal(1)},
            np.stack([a - np.exp(b), a], -1),
        )
        shares, log_prior = ordinal_shares("logit", values, 0 * a), -(a**2) / 2 - np.exp(2 * b) / 2 + b
    else:
        priors, values = {"beta": hb.Normal(0, 1)}, np.stack([a, b], -1)
        shares, log_prior = multinomial_shares(values), -(a**2 + b**2) / 2
    weights = special.softmax(log_prior + np.log(shares + 1e-300) @ counts)
    post = hb.MixedModel("y ~ 1", {"y": np.repeat(range(3), counts)}, family=family, priors=priors).sample(rng=0)
    draws = post["thresholds" if family == "ordinal" else "beta"]
    assert_means(
        {"first": draws, "second": draws**2},
        {"first": np.tensordot(weights, values), "second": np.tensordot(weights, values**2)},
    )
    assert_allclose(post.predict()[0], np.tensordot(weights, shares), atol=0.015)


def test_a_posterior_predicts_from_its_draws():
    data = table()
    post = hb.MixedModel(FORMULA, data, family="ordinal", link="probit").sample(300, chains=2, rng=0)
    eta = post["beta"] * data.x.to_numpy() + post["u_g"][..., data.g, 0]
    shares = ordinal_shares("probit", post["thresholds"][:, :, None], eta)
    assert_allclose(post.overall_effects(), eta, atol=1e-12)
    assert_allclose(post.predict(), shares.mean(axis=(0, 1)), atol=1e-12)
    assert_allclose(post.log_likelihood(), np.log(shares[..., np.arange(len(data)), data.y]), atol=1e-8)
    assert_allclose(post.predict_interval().se, shares.std(axis=(0, 1)), atol=0.02)
    assert post.predictive_check(n=200, rng=0).p.between(0.1, 0.9).all()


def test_a_threshold_animal_model_by_either_solver():
    herd = hb.datasets.simulate_herd(300, generations=3, lactations=2, n_herds=2, rng=1)
    data = herd.records.assign(ease=pd.qcut(herd.records.milk, [0, 0.5, 0.8, 0.95, 1], labels=False))
    options = {"family": "ordinal", "link": "probit", "relations": {"animal": herd.pedigree}}
    direct, iterative = (
        hb.MixedModel("ease ~ diet + (1 | animal)", data, solver=solver, **options).fit()
        for solver in ("direct", "iterative")
    )
    assert direct.converged
    assert iterative.solver == "iterative"
    assert (abs(iterative.thresholds - direct.thresholds) < 0.25 * direct.thresholds_se).all()
    assert_allclose(iterative.thresholds_se, direct.thresholds_se, 0.1)
    variance = direct.cov["animal"].to_numpy().item()
    assert direct.heritability().estimate.item() == pytest.approx(variance / (1 + variance), 0.03)


@pytest.mark.slow
def test_many_fixed_levels_give_the_same_fit_as_dense_columns():
    model = hb.MixedModel(
        "y ~ x + factor(k) + (1 | h)", table(n=5000).assign(k=np.arange(5000) // 24), family="ordinal"
    )
    sparse, dense = model.fit(quadrature=1), model._with_dense_X("a test").fit(quadrature=1)
    assert sparse._form.flat
    assert_allclose(sparse.thresholds, dense.thresholds, atol=2e-3)
    assert_allclose(sparse.thresholds_se, dense.thresholds_se, 0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize("link", [*ERRORS, "scale"])
def test_ordinal_calibration(link):
    """Data with an empty category are skipped, which selects on the data alone and so keeps the ranks uniform."""
    link, scale = ("logit", "~ x") if link == "scale" else (link, None)
    beta = dict.fromkeys(["Intercept", "x", "dispersion~x"][: 2 + bool(scale)], hb.Normal(0, 0.5))
    priors = {"beta": beta, "gaps": hb.Gamma(3, 4), "sd_g": hb.HalfNormal(1)}

    def replicate(generator):
        data = pd.DataFrame({"g": np.arange(50) % 10, "x": generator.normal(size=50), "y": 0})
        while data.y.nunique() < 4:
            (intercept, *slopes), sd = generator.normal(0, 0.5, len(beta)), abs(generator.normal(size=1))
            thresholds = np.array([-1, 0, 1]) * priors["gaps"].rvs(3, rng=generator) - intercept
            eta = slopes[0] * data.x.to_numpy() + sd * generator.normal(size=10)[data.g]
            data["y"] = choose(
                ordinal_shares(link, thresholds, eta, np.exp(sum(slopes[1:]) * data.x.to_numpy())), generator
            )
        stated = hb.MixedModel(FORMULA, data, family="ordinal", link=link, dispersion=scale, priors=priors)._statement
        model = hb.MixedModel._stated(replace(stated, family=CategoryFamily.chosen("ordinal", link, range(4), 1)))
        post = model.sample(186, chains=1, warmup=80, rng=generator)
        return {"thresholds": thresholds, "beta": np.array(slopes), "sd_g": sd}, post

    assert_calibrated(replicate, replicates=200)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not mixed")
def test_categorical_calibration():
    priors = {"beta": hb.Normal(0, 0.6), "sd_g": hb.HalfNormal(1), "corr_g": hb.LKJ(1)}

    def replicate(generator):
        data = pd.DataFrame({"g": np.arange(60) % 10, "x": generator.normal(size=60), "y": 0})
        while data.y.nunique() < 3:
            beta, sd, r = generator.normal(0, 0.6, 4), abs(generator.normal(size=2)), generator.uniform(-1, 1)
            effects = generator.multivariate_normal([0, 0], [[1, r], [r, 1]], 10) * sd
            data["y"] = choose(
                multinomial_shares(beta[::2] + np.outer(data.x, beta[1::2]) + effects[data.g]), generator
            )
        post = hb.MixedModel(FORMULA, data, family="categorical", priors=priors).sample(
            186, chains=1, warmup=80, rng=generator
        )
        draws = {"beta": post["beta"], "sd_g": post["sd_g"], "r": post["corr_g"][..., 0, 1]}
        return {"beta": beta, "sd_g": sd, "r": r}, draws

    assert_calibrated(replicate, replicates=200)
