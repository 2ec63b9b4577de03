"""Fits with fields, against dense covariances."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import hbcore as hb
from hbcore.relations.graphs import as_graph
from tests.oracles.fields import FIELDS, PLACES, M, W, data_for, draw, layout, options_for

each_field = pytest.mark.parametrize("term", FIELDS)


def columns(term, data):
    """X, and the Z of the field and of g."""
    X = np.column_stack([np.ones(len(data)), data.x, *[data.t] * term.startswith("rw2")])
    return X, np.eye(M)[data.area], np.eye(12)[data.g]


def stated(term, fit):
    name, parameter = FIELDS[term][:2]
    return fit.cov[name].iloc[0, 0], fit.cov["g"].iloc[0, 0], fit.field_parameters.get(f"{parameter}_{name}")


def dense_gaussian(term, data, variance, of_g, value, noise, restricted):
    (X, Z, G), K, y = columns(term, data), variance * FIELDS[term][3](value), data.y.to_numpy()
    inverse = np.linalg.inv(Z @ K @ Z.T + of_g * G @ G.T + noise * np.eye(len(y)))
    vcov = np.linalg.inv(X.T @ inverse @ X)
    P = inverse - inverse @ X @ vcov @ X.T @ inverse
    deviance = y @ P @ y - np.linalg.slogdet(inverse)[1] + len(y) * np.log(2 * np.pi)
    deviance -= restricted * np.linalg.slogdet(2 * np.pi * vcov)[1]
    return -deviance / 2, vcov, K @ Z.T @ P @ y, np.sqrt(np.diag(K - K @ Z.T @ P @ Z @ K))


def assert_is_maximum(function, fit, term, *others):
    """No nearby value of any parameter is higher."""
    best = np.array([x for x in (*stated(term, fit), *others) if x is not None])

    def at(values):
        return function(*values[:2], *[None] * (FIELDS[term][1] is None), *values[2:])

    for step in np.r_[np.diag(best), -np.diag(best)] * 1e-3:
        if FIELDS[term][1] in (None, "range") or abs(best[2] + step[2]) < 1 - 1e-4:
            assert at(best + step) < at(best) + 1e-7


@each_field
@pytest.mark.parametrize("method", ["reml", "ml"])
def test_a_gaussian_fit_is_the_dense_one(term, method):
    data, name = data_for(term), FIELDS[term][0]
    fit = hb.MixedModel(f"y ~ x + {term} + (1 | g)", data, **options_for(term)).fit(method=method)
    loglik, vcov, effects, errors = dense_gaussian(term, data, *stated(term, fit), fit.sigma**2, method == "reml")
    assert fit.converged
    assert fit.loglik == pytest.approx(loglik, abs=1e-5)
    np.testing.assert_allclose(fit.vcov, vcov, 1e-5, 1e-9)
    order = np.argsort(PLACES[:, 0]) if term.startswith("matern") else np.arange(M)
    np.testing.assert_allclose(fit.random[name].iloc[:, 0], effects[order], atol=1e-5)
    np.testing.assert_allclose(fit.random_se[name].iloc[:, 0], errors[order], 1e-5)
    assert_is_maximum(lambda *x: dense_gaussian(term, data, *x, method == "reml")[0], fit, term, fit.sigma**2)


@each_field
@pytest.mark.parametrize("by", ["x", "f"])
def test_a_field_of_slopes_or_one_for_each_level_is_the_dense_fit(term, by):
    data, (name, parameter, value, covariance) = data_for(term), FIELDS[term]
    data, name = data.assign(f=np.where(data.g % 2, "b", "a")), f"{name[:-1]}, by={by})"
    by_columns = data[["x"]].to_numpy() if by == "x" else np.c_[data.f == "a", data.f == "b"]
    data["y"] += draw(covariance(value), np.random.default_rng(1))[data.area] * by_columns[:, -1]
    model = hb.MixedModel(f"y ~ {term[:-1]}, by={by})", data, **options_for(term))
    fit, y = model.fit("ml"), data.y.to_numpy()
    X = np.c_[np.ones(len(y)), by_columns[:, -1]]
    X = np.c_[X, by_columns * data[["t"]].to_numpy()] if term.startswith("rw2") else X

    def dense(variances):
        K = covariance(fit.field_parameters.get(f"{parameter}_{name}"))[np.ix_(data.area, data.area)]
        K = K * (by_columns * variances @ by_columns.T)
        inverse = np.linalg.inv(K + fit.sigma**2 * np.eye(len(y)))
        e = y - X @ np.linalg.solve(X.T @ inverse @ X, X.T @ inverse @ y)
        return (np.linalg.slogdet(inverse / (2 * np.pi))[1] - e @ inverse @ e) / 2, y - e + K @ inverse @ e

    loglik, fitted = dense(variances := np.diag(fit.cov[name]))
    assert (fit.converged, fit.loglik) == (True, pytest.approx(loglik, abs=1e-5))
    assert max(dense(variances * ratio)[0] for ratio in (0.99, 1.01)) < loglik
    np.testing.assert_allclose(fit.predict(data), fitted, atol=1e-4)
    low, high = (fit.predict(data.assign(**{by: level})).mean() for level in ([0, 1] if by == "x" else "ab"))
    assert fit.average_effects(by).estimate.iloc[0] == pytest.approx(high - low, abs=1e-5)


def dense_laplace(term, data, variance, of_g, value, *beta):
    (X, Z, G), y = columns(term, data), data["count"].to_numpy()
    sizes, axes = np.linalg.eigh(variance * FIELDS[term][3](value))
    A = np.hstack([Z @ axes * np.sqrt(sizes.clip(0)), np.sqrt(of_g) * G])
    v = np.linalg.solve(A.T @ A + np.eye(A.shape[1]), A.T @ (np.log(y + 0.5) - X @ beta))
    for _ in range(12):
        mean = np.exp(X @ beta + A @ v)
        curvature = A.T * mean @ A + np.eye(len(v))
        v = v + np.linalg.solve(curvature, A.T @ (y - mean) - v)
    return hb.Poisson(mean).logpmf(y).sum() - (v @ v + np.linalg.slogdet(curvature)[1]) / 2


@each_field
def test_a_poisson_fit_is_the_dense_laplace_approximation(term):
    data = data_for(term)
    fit = hb.MixedModel(f"count ~ x + {term} + (1 | g)", data, family="poisson", **options_for(term)).fit(quadrature=1)
    assert fit.converged
    assert fit.loglik == pytest.approx(dense_laplace(term, data, *stated(term, fit), *fit.fixed), abs=1e-5)
    assert_is_maximum(lambda *x: dense_laplace(term, data, *x), fit, term, *fit.fixed)


@each_field
def test_held_parameters_files_and_pickles_keep_the_fit(term, tmp_path):
    data, (name, parameter, value, _) = data_for(term), FIELDS[term]
    given = {f"{parameter}_{name}": value} if parameter else {f"sd_{name}": 0.7}
    fit = hb.MixedModel(f"y ~ x + {term} + (1 | g)", data, **options_for(term)).fit(given=given)
    assert stated(term, fit)[2] == value
    assert fit.loglik == pytest.approx(dense_gaussian(term, data, *stated(term, fit), fit.sigma**2, True)[0], abs=1e-5)
    new = data.head(3).assign(t=[-2, 7, 100], e=[1, 2, 3])
    expected = fit.predict_interval(new)
    fit.save(tmp_path / "fit.hb")
    for other in hb.load(tmp_path / "fit.hb"), pickle.loads(pickle.dumps(fit)):
        pd.testing.assert_frame_equal(other.predict_interval(new), expected, rtol=1e-5)


@pytest.mark.parametrize("term", ["ar1(t)", "matern(e, n, nu=1)"])
def test_a_profile_limit_lies_on_the_contour(term):
    model, name = hb.MixedModel(f"y ~ x + {term}", data_for(term)), "{1}_{0}".format(*FIELDS[term])
    fit = model.fit()
    for limit in fit.confint(name).iloc[0, 1:]:
        assert fit.loglik - model.fit(given={name: limit}).loglik == pytest.approx(1.9207, abs=0.01)


def test_a_field_in_the_dispersion_and_in_several_traits_is_constrained():
    data, options = data_for("icar(area)"), options_for("icar(area)")
    traits = hb.MixedModel("cbind(y, count) ~ x + bym2(area)", data, **options).fit()
    apart = {"corr_bym2(area)": 0, "corr_residual": 0, "mixing_bym2(area)": 0.4}
    alone = [
        hb.MixedModel(f"{y} ~ x + bym2(area)", data, **options).fit(given={"mixing_bym2(area)": 0.4})
        for y in ("y", "count")
    ]
    held = hb.MixedModel("cbind(y, count) ~ x + bym2(area)", data, **options).fit(given=apart)
    assert traits.converged
    assert traits.loglik > held.loglik == pytest.approx(sum(fit.loglik for fit in alone), abs=1e-4)
    data = data.assign(z=np.random.default_rng(0).gamma(shape := np.exp(1.5 + data.y - data.y.mean()), 1 / shape))
    fit = hb.MixedModel("z ~ x", data, family="gamma", dispersion="~ icar(area)", **options).fit()
    effects = fit.random["icar(area)"].to_numpy()
    assert effects.std() > 0.2
    np.testing.assert_allclose([effects[:20].sum(), effects[21:27].sum(), effects[27:29].sum()], 0, atol=1e-9)


@pytest.mark.slow
def test_sparse_fixed_effects_give_the_dense_errors():
    generator = np.random.default_rng(1)
    data = layout(900, generator).assign(f=np.arange(900) % 220)
    data["y"] = np.sin(data.e / 2) + generator.normal(size=900)
    model = hb.MixedModel("y ~ factor(f) + matern(e, n) + rw1(t)", data)
    assert model._form.flat
    sparse, dense = model.fit(), model._with_dense_X("a test").fit()
    np.testing.assert_allclose(sparse.se, dense.se, 1e-4)
    new = data.head(3).assign(e=[1, 2, 3])
    pd.testing.assert_frame_equal(sparse.predict_interval(new), dense.predict_interval(new), rtol=1e-3)


class Weights:
    """What is read of libpysal's W, with rows scaled to sum to one."""

    sparse = csr_array(W / W.sum(axis=1, keepdims=True).clip(1))
    id_order = tuple(f"a{i}" for i in range(M))


def test_every_form_of_a_graph_gives_one_fit():
    data, ids = data_for("icar(area)"), list(Weights.id_order)
    named, pairs = data.assign(area=np.take(ids, data.area)), np.take(ids, np.argwhere(W))

    def loglik(graph, data=named):
        return hb.MixedModel("y ~ x + icar(area)", data, relations={"area": graph}).fit().loglik

    expected = pytest.approx(loglik(W, data), abs=1e-8)
    assert loglik(csr_array(W), data.assign(area=data.area + 1)) == expected
    graphs = [(W, ids), pd.DataFrame(W, ids, ids).iloc[::-1], Weights()]
    graphs += [(Weights.sparse, ids), pd.DataFrame(Weights.sparse.toarray().round(4), ids, ids).iloc[::-1]]
    graphs.append({a: pairs[pairs[:, 0] == a, 1].tolist() for a in ids})
    assert [loglik(graph) for graph in graphs] == [expected] * len(graphs)
    with pytest.warns(UserWarning, match="'a20', 'a29', so each is taken to be an island"):
        assert loglik(pd.DataFrame(pairs)) == expected
    assert loglik(pytest.importorskip("networkx").from_dict_of_lists(graphs[-1])) == expected


def test_standardised_rows_need_not_sum_to_exactly_one():
    weights, complete = Weights(), 1 - np.eye(M)
    complete[:3, 7:] = complete[7:, :3] = 0  # six sixths are 0.9999999999999999
    weights.sparse = csr_array(complete / complete.sum(axis=1, keepdims=True))
    assert (as_graph(weights).weights.toarray() == complete).all()
    weights.sparse = csr_array(np.triu(complete))
    with pytest.raises(ValueError, match="one-way neighbours"):
        as_graph(weights)


def test_the_units_of_weights_mean_nothing():
    data = data_for("car(area)")
    plain, small = (hb.MixedModel("y ~ x + car(area)", data, relations={"area": W * c}).fit() for c in (1, 1e-6))
    assert small.loglik == pytest.approx(plain.loglik, abs=1e-6)
    assert small.field_parameters == pytest.approx(plain.field_parameters, 1e-3)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ icar(area)", {}, "needs a graph"),
        ("y ~ icar(area)", {"relations": {"area": W[:20, :20]}}, "which area each row is"),
        ("y ~ icar(area)", {"relations": {"area": np.triu(W)}}, "symmetric"),
        ("y ~ icar(area)", {"relations": {"area": -W}}, "negative weight"),
        ("y ~ car(area)", {"relations": {"area": 0 * W}}, "no edges"),
        ("y ~ matern(e, n, nu=0)", {}, "nu in matern"),
        ("y ~ rw2(x > 0)", {}, "at least 4 distinct times"),
        ("y ~ ar1(t, area)", {}, "only one time in each series"),
        ("y ~ ar1(t)", {"priors": {"phi_ar1(t)": hb.Uniform(2, 3)}}, "allows no such value"),
        ("y ~ rw1(t)", {"solver": "iterative"}, "leave solver= out"),
    ],
)
def test_bad_input_is_refused(formula, options, message):
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(formula, data_for("rw1(t)"), **options).fit()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"family": "student_t"}, {"effects": {"g": "student_t"}}, {"variance_by": "half"}])
def test_other_likelihoods_find_the_best_hyperparameter(options):
    data, name = data_for("ar1(t)"), "phi_ar1(t)"
    data = data.assign(y=data.y + 4 * (data.index % 25 == 0) + 2 * (data.g == 3), half=data.index % 2)
    model = hb.MixedModel("y ~ x + ar1(t) + (1 | g)", data, **options)
    fit = model.fit()
    at, *beside = (model.fit(given={name: fit.field_parameters[name] + step}).loglik for step in (0, -0.05, 0.05))
    assert max(beside) < at == pytest.approx(fit.loglik, abs=1e-3)
    assert fit.confint(name, method="wald").lower.item() < fit.field_parameters[name]


def test_a_long_series_is_the_same_model_as_a_short_one(monkeypatch):
    generator = np.random.default_rng(0)
    data = pd.DataFrame({"t": generator.choice(80, 300) * 2, "g": generator.choice(["a", "b", "c"], 300)})
    data["y"] = np.sin(data.t / 9 + (data.g == "a")) + generator.normal(size=300)
    long = hb.MixedModel("y~ar1(0+factor(t)|g)", data).fit()
    monkeypatch.setattr("hbcore.formula.series.MOST_TIMES", 100)
    short = hb.MixedModel("y~ar1(0+factor(t)|g)", data).fit()
    assert (list(long.cov), list(short.cov)) == (["ar1(t, g)"], ["g"])
    assert long.loglik == pytest.approx(short.loglik, abs=1e-6)
    np.testing.assert_allclose(long.predict(data), short.predict(data), atol=1e-4)


def test_a_series_without_noise_is_a_singular_fit_with_the_usual_forecast():
    steps = np.convolve(np.random.default_rng(0).normal(size=201), [1, 0.5], "valid")  # which rule out any noise
    data = pd.DataFrame({"t": np.arange(201), "y": np.r_[0, steps.cumsum()]})
    fit, variance = hb.MixedModel("y ~ rw1(t)", data).fit(), np.mean(steps**2)
    assert fit.converged
    assert fit.singular
    assert fit.loglik == pytest.approx(hb.Normal(0, variance**0.5).logpdf(steps).sum(), abs=1e-3)
    forecast = fit.predict_interval(pd.DataFrame({"t": [204]})).iloc[0]
    assert forecast.upper - data.y[200] == pytest.approx(1.972 * np.sqrt(4 * variance), rel=0.01)
    with pytest.raises(ValueError, match="write icar"):
        hb.MixedModel("y ~ bym2(area)", data_for("rw1(t)")[:M], relations={"area": W}).fit()


@pytest.fixture(scope="module")
def endless():
    """A walk, which as an exponential field has its maximum at an infinite range. The limit is `rw1`."""
    generator = np.random.default_rng(4)
    data = pd.DataFrame({"t": np.arange(120) // 2, "f": generator.choice(["a", "b"], 120)})
    data["y"] = generator.normal(0.3, 1, 60).cumsum()[data.t] + (data.f == "b") + generator.normal(size=120)
    return hb.MixedModel("y ~ f + rw1(t)", data).fit(), data


def test_an_endless_field_of_slopes_leaves_only_their_mean_unknown(endless):
    data = endless[1].assign(z=np.resize([1, -1, -1, 1], 120))
    fit = hb.MixedModel("I(y * z) ~ f:z + ar1(t, by=z)", data).fit()
    assert fit.singular
    assert fit.se.index[np.isinf(fit.se)].tolist() == ["z"]
    assert np.isinf(fit.vcov.to_numpy()).sum() == 1


@pytest.mark.parametrize("term", ["matern(t, nu=0.5)", "ar1(t)"])
def test_an_endless_field_is_the_intrinsic_one_with_an_unknown_level(endless, term):
    walk, data = endless
    fit, new = hb.MixedModel(f"y ~ f + {term}", data).fit(), pd.DataFrame({"t": [3, 63], "f": "b"})
    assert (fit.converged, fit.singular, "no finite estimates" in str(fit.summary())) == (True, True, True)
    assert fit.se.tolist() == fit.tests().se.tolist() == pytest.approx([np.inf, walk.se.iloc[1]], 1e-3)
    assert np.diag(fit.vcov) == pytest.approx(fit.se**2)
    assert (hb.MixedModel(f"y ~ 0 + f + {term}", data).fit().vcov == np.inf).all(axis=None)
    assert np.isinf(fit.marginal_means("f").table.se).all()
    np.testing.assert_allclose(fit.r2(), walk.r2(), 0.2)  # that of a walk has the geometric mean of the variances
    for result in lambda x: x.predict_interval(new), lambda x: x.average_predictions("f").table:
        np.testing.assert_allclose(result(fit)[["estimate", "se"]], result(walk)[["estimate", "se"]], 2e-3)
    for groups in False, "new":
        assert np.isinf(fit.predict_interval(new, groups=groups)[["lower", "upper"]]).all(axis=None)


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize("term", ["ar1(t)", "car(area)", "matern(e, n, nu=1)"])
def test_the_share_of_a_field_is_its_variance_among_the_rows(term):
    data, (name, parameter, value, covariance) = data_for(term), FIELDS[term]
    model = hb.MixedModel(f"y ~ {term}", data, **options_for(term))

    def share(value, sd, sigma):
        K = covariance(value)[np.ix_(data.area, data.area)]
        return 1 / (1 + (sigma / sd) ** 2 / (K.diagonal().mean() - K.mean()))

    fit = model.fit(given={f"{parameter}_{name}": value})
    assert fit.icc().item() == pytest.approx(share(value, fit.cov[name].iloc[0, 0] ** 0.5, fit.sigma), 1e-5)
    post = model.sample(100, warmup=100, chains=1, rng=0, progress=False)
    draws = zip(*(post[key].ravel() for key in (f"{parameter}_{name}", f"sd_{name}", "sigma")), strict=True)
    assert post.icc()["mean"].item() == pytest.approx(np.mean([share(*draw) for draw in draws]), 2e-3)


def test_the_profile_of_the_nile_reaches_a_random_walk():
    nile = hb.datasets.nile()
    model = hb.MixedModel("flow ~ ar1(year)", nile)
    fit = model.fit()
    limits = fit.confint()
    assert fit.loglik - hb.MixedModel("flow ~ rw1(year)", nile).fit().loglik < 1.92
    assert limits.upper.drop("sigma").tolist() == [np.inf, np.inf, 1]
    for name, limit in limits.lower.iloc[1:].items():
        assert fit.loglik - model.fit(given={name: limit}).loglik == pytest.approx(1.9207, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("term", ["ar1(t)", "bym2(area)", "car(area)", "matern(e, n, nu=1)"])
def test_the_profile_of_an_absent_field_allows_any_hyperparameter(term, family):
    data, (name, parameter, *_) = layout(150, generator := np.random.default_rng(1)), FIELDS[term]
    model = hb.MixedModel(f"y ~ {term}", data.assign(y=generator.poisson(7, 150)), family=family, **options_for(term))
    fit = model.fit()
    limits, sd = fit.confint(), f"sd_{name}[Intercept]"
    assert limits.notna().all(axis=None)
    assert limits.iloc[-1, 1:].tolist() == {"phi": [-1, 1], "range": [0, np.inf]}.get(parameter, [0, 1])
    if np.isfinite(limits.upper[sd]):
        assert fit.loglik - model.fit(given={sd: limits.upper[sd]}).loglik == pytest.approx(1.9207, abs=0.02)


def test_a_held_sd_far_above_the_data_is_met_by_a_long_range(endless):
    data = endless[1]
    fit = hb.MixedModel("y ~ f + matern(t, nu=0.5)", data[::2]).fit(given={"sd_matern(t)": 200})
    assert fit.converged
    assert fit.loglik == pytest.approx(hb.MixedModel("y ~ f + rw1(t)", data[::2]).fit().loglik, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_an_absent_series_beside_sparse_fixed_effects_is_left_out(seed):
    generator = np.random.default_rng(seed)
    data = pd.DataFrame({"t": generator.integers(300, size=700), "f": np.arange(700) % 210})
    data["y"] = generator.poisson(12, 700)
    fit = hb.MixedModel("y ~ factor(f) + ar1(t)", data, family="poisson").fit()
    without = hb.Poisson(data.groupby("f").y.transform("mean").to_numpy()).logpmf(data.y.to_numpy()).sum()
    assert fit.converged
    assert fit.loglik == pytest.approx(without, abs=1e-4)


def test_text_is_not_quietly_taken_for_times():
    y = np.arange(5.0) ** 2
    with pytest.raises(ValueError, match="dates as text"):
        hb.MixedModel("y ~ ar1(t)", {"y": y, "t": [f"{day}/1/2020" for day in (1, 2, 10, 11, 30)]})
    with pytest.warns(UserWarning, match="order of the alphabet"):
        hb.MixedModel("y ~ rw1(t)", {"y": y, "t": ["Jan", "Feb", "Mar", "Apr", "May"]})


def test_a_categorical_response_has_a_constrained_field_for_each_category():
    data = data_for("icar(area)").assign(choice=lambda rows: pd.qcut(rows.y, 3, ["a", "b", "c"]))
    fit = hb.MixedModel("choice ~ icar(area)", data, family="categorical", relations={"area": W}).fit()
    effects = fit.random["icar(area)"].to_numpy()
    assert (effects.std(axis=0) > 0.1).tolist() == [True, True]
    np.testing.assert_allclose(effects[:20].sum(axis=0), 0, atol=1e-8)


def test_the_levels_of_a_field_are_ranked():
    rng = np.random.default_rng(1)
    area = np.arange(240) % 12
    data = pd.DataFrame({"area": area, "y": area + rng.normal(0, 0.3, 240)})
    fit = hb.MixedModel("y ~ bym2(area)", data, relations={"area": [(i, i + 1) for i in range(11)]}).fit()
    estimates = fit.ranking()["estimate"].sort_index().to_numpy()
    assert estimates - estimates.mean() == pytest.approx(np.arange(12) - 5.5, abs=0.3)
