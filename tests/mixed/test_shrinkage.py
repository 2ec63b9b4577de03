import pickle
import warnings

import numpy as np
import pytest
from scipy import special, stats

import hbcore as hb
from hbcore.mixed.engines import shrunk
from tests.oracles.calibration import assert_calibrated, assert_means
from tests.oracles.shrinkage import draw_sds, integrate_effects, weighted_means

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")

SCALE = hb.HalfNormal(0.5)
LEARNED = [hb.Lasso(scale=SCALE), hb.NormalGamma(0.2, scale=SCALE), hb.Horseshoe(scale=SCALE)]
FIXED = [hb.StudentT(4, 0.3, 0.5), hb.Cauchy(0, 0.2), hb.Laplace(-0.2, 0.4), hb.Horseshoe(scale=0.3)]
FAMILIES = ["binomial", "poisson", "negative_binomial"]


@pytest.fixture(params=["joint", "wide"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(shrunk, "MOST_SWEEPS", 1)
    if request.param == "wide":
        monkeypatch.setattr(shrunk, "MOST_JOINT", 0)


def correlated(generator, n, p):
    return 0.5 + 0.7 * generator.normal(size=(n, 1)) + 0.7 * generator.normal(size=(n, p))


def example(n=60, p=5):
    generator = np.random.default_rng(0)
    X, g, z = correlated(generator, n, p), np.arange(n) % 6, generator.normal(size=n)
    return {"y": 2 * X[:, 1] + z + g / 3 + generator.normal(size=n), "X": X, "g": g, "z": z}


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    "distribution", [*LEARNED, *FIXED[:2], *(pytest.param(x, marks=pytest.mark.slow) for x in FIXED[2:])], ids=repr
)
def test_gaussian_posterior_is_exact(distribution):
    """Uncentred columns, weights, a random term and a t prior on the intercept; one column repeats another."""
    generator, n, p, count = np.random.default_rng(1), 6, 18 if distribution is LEARNED[0] else 3, 30_000
    X, g, weights = correlated(generator, n, p), np.arange(n) % 2, generator.uniform(0.5, 2, n)
    X[:, 2] = X[:, 1]
    y, intercept, spread = 1.5 * X[:, 0] + generator.normal(size=n), hb.StudentT(5, 1, 0.6), hb.Gamma(6, 7)
    priors = {"beta": {"X": distribution, "Intercept": intercept}, "sigma": spread, "sd_g": SCALE}
    post = hb.MixedModel("y ~ X + (1 | g)", {"y": y, "X": X, "g": g}, weights=weights, priors=priors).sample(
        1500, rng=2
    )

    (scale, sds), sigma, sd = (
        draw_sds(distribution, generator, count, p),
        *(x.rvs(count, rng=generator) for x in (spread, SCALE)),
    )
    columns, centre = np.c_[np.ones(n), X, np.eye(2)[g]], np.r_[1, np.full(p, getattr(distribution, "mu", 0)), 0, 0]
    sds = np.c_[draw_sds(intercept, generator, count, 1)[1], sds, sd, sd]
    log_weights, effects = integrate_effects(y - columns @ centre, columns, sds, sigma[:, None] / np.sqrt(weights))
    values = {"beta": (centre + effects)[:, :-2], "sigma": sigma, "sd_g": sd[:, None]}
    means, errors = weighted_means(
        log_weights, values | ({"scale_beta": scale[:, None]} if distribution in LEARNED else {})
    )
    assert_means(post, means, exact_error=errors)


def log_likelihood(family, y, eta, dispersion):
    if family == "binomial":
        return (y * eta - np.logaddexp(0, eta)).sum(axis=-1)
    mean = np.exp(np.clip(eta, -50, 50))
    if family == "poisson":
        return (y * np.log(mean) - mean).sum(axis=-1)
    if family == "gaussian":
        return stats.norm.logpdf(y, eta, dispersion).sum(axis=-1)
    return stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * mean)).sum(axis=-1)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(("family", "distribution"), [*zip(FAMILIES, LEARNED, strict=True)])
def test_glmm_posterior_is_exact(family, distribution):
    generator, n, p, count = np.random.default_rng(3), 8, 18 if family == "binomial" else 3, 100_000
    X, g, offset, spread = correlated(generator, n, p), np.arange(n) % 2, generator.normal(0, 0.3, n), hb.Gamma(4, 10)
    y = generator.poisson(np.exp(0.8 * X[:, 0])).clip(0, 1 if family == "binomial" else None)
    priors = {"beta": {"X": distribution, "Intercept": hb.Normal(0.2, 0.5)}, "sd_g": SCALE}
    priors |= {"dispersion": spread} if family == "negative_binomial" else {}
    data = {"y": y, "X": X, "g": g, "o": offset}
    post = hb.MixedModel("y ~ X + offset(o) + (1 | g)", data, family=family, priors=priors).sample(1500, rng=4)

    (scale, sds), sd = draw_sds(distribution, generator, count, p), SCALE.rvs((count, 1), rng=generator)
    beta, u = np.c_[generator.normal(0.2, 0.5, count), generator.normal(0, sds)], generator.normal(0, sd, (count, 2))
    eta = offset + beta @ np.c_[np.ones(n), X].T + u[:, g]
    log_weights = log_likelihood(family, y, eta, spread.rvs((count, 1), rng=generator))
    means, errors = weighted_means(log_weights, {"beta": beta, "sd_g": sd, "scale_beta": scale[:, None]})
    assert_means(post, means, exact_error=errors)


def test_one_coefficient_against_quadrature():
    """The likelihood and a tight prior disagree by thousands of the prior's scales."""
    data, grid = {"y": [50.0, 50.4], "x": [1.0, 1.0], "se": [0.2, 0.2]}, np.linspace(45, 52, 20_001)
    density = special.softmax(-25 * (grid - 50.2) ** 2 - grid / 0.01)
    post = hb.MixedModel("y ~ 0 + x", data, known_se="se", priors={"beta": hb.Lasso(scale=0.01)}).sample(rng=1)
    assert_means(post, {"beta": density @ grid})
    assert post.sd("beta") == pytest.approx(50**-0.5, rel=0.06)


@pytest.mark.slow
@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("family", "distribution"),
    [("gaussian", distribution) for distribution in [*LEARNED, FIXED[0]]]
    + [*zip(FAMILIES, LEARNED[::-1], strict=True)],
    ids=str,
)
def test_calibration_with_more_columns_than_rows(family, distribution):
    n, p, spread = 16, 20, hb.Gamma(8, 16)
    X, g, h = correlated(np.random.default_rng(5), n, p) / 2, np.arange(n) % 4, np.arange(n) // 6
    scalar = {"gaussian": "sigma", "negative_binomial": "dispersion"}.get(family)
    priors = {"beta": {"X": distribution, "Intercept": hb.Normal(0, 0.5)}, "sd_g": SCALE, "sd_h": SCALE}
    priors |= {scalar: spread} if scalar else {}

    def replicate(generator):
        (scale, sds), own, sd = (
            draw_sds(distribution, generator, 1, p),
            spread.rvs(rng=generator),
            SCALE.rvs(2, rng=generator),
        )
        beta = np.r_[generator.normal(0, 0.5), generator.normal(getattr(distribution, "mu", 0), sds[0])]
        eta = beta[0] + X @ beta[1:] + generator.normal(0, sd[0], 4)[g] + generator.normal(0, sd[1], 3)[h]
        if family == "gaussian":
            y = generator.normal(eta, own)
        elif family == "binomial":
            y = generator.binomial(1, special.expit(eta))
        else:
            y = generator.poisson(np.exp(eta) * (generator.gamma(1 / own, own, n) if scalar else 1))
        if np.ptp(y) == 0:  # choosing by the data leaves the ranks uniform
            return replicate(generator)
        data = {"y": y, "X": X, "g": g, "h": h}
        model = hb.MixedModel("y ~ X + (1 | g) + (1 | h)", data, family=family, priors=priors)
        post = model.sample(400, warmup=100, chains=1, rng=generator)
        truth = {"beta": beta, "sd_g": sd[:1], "loglik": log_likelihood(family, y, eta, own)}
        truth |= ({scalar: own} if scalar else {}) | ({"scale_beta": scale} if distribution in LEARNED else {})
        loglik = log_likelihood(family, y, post.overall_effects(), post[scalar][..., None] if scalar else None)
        return truth, {name: post[name] for name in post} | {"loglik": loglik}

    assert_calibrated(replicate, replicates=300, draws=11)


@pytest.mark.usefixtures("_either_way")
def test_the_heavy_tail_that_separation_leaves_has_its_share():
    """Two columns predict the response, so only the prior bounds them. The oracle weighs draws from that prior."""
    generator, distribution = np.random.default_rng(0), hb.Horseshoe(scale=hb.HalfCauchy(0.5))
    X = generator.normal(size=(12, 3))
    y = X[:, 0] - X[:, 1] > 0.5
    scales = np.abs(generator.standard_cauchy((400_000, 1))) / 2
    beta = scales * generator.standard_cauchy((400_000, 3)) * generator.normal(size=(400_000, 3))
    intercept = generator.normal(0, 2, (400_000, 1))
    weights = special.expit((2 * y - 1) * (intercept + beta @ X.T)).prod(axis=1)
    weights /= weights.sum()
    model = hb.MixedModel(
        "y ~ X", {"y": y, "X": X}, family="binomial", priors={"beta": {"X": distribution, "Intercept": hb.Normal(0, 2)}}
    )
    with warnings.catch_warnings(action="ignore"):
        post = model.sample(5000, chains=2, rng=1)
    drawn = np.arcsinh(np.dstack([post["beta"], np.log(post["scale_beta"])]))
    values = np.arcsinh(np.hstack([intercept, beta, np.log(scales)]))
    error = np.sqrt(weights**2 @ (values - weights @ values) ** 2)
    assert_means({"x": drawn}, {"x": weights @ values}, exact_error={"x": error}, fewest_effective=500)


@pytest.mark.parametrize("n", [60, pytest.param(280, marks=pytest.mark.slow)])
def test_large_counts_do_not_leave_the_chain_in_a_dense_fit(n):
    generator, truth = np.random.default_rng(1), np.r_[1, -1, 1, np.zeros(n + 147)]
    X = generator.normal(size=(n, len(truth)))
    data = {"y": generator.poisson(np.exp(4 + X @ truth)), "X": X}
    post = hb.MixedModel("y ~ X", data, family="poisson", priors={"beta": hb.Horseshoe()}).sample(300, chains=2, rng=1)
    np.testing.assert_allclose(post.mean("beta")[1:], truth, atol=0.06)
    assert np.median(hb.ess_bulk(post["beta"])) > 200


def test_nearly_collinear_columns_and_a_random_slope_mix():
    data = example()
    data["X"] = data["z"][:, None] + 0.01 * data["X"]
    post = hb.MixedModel("y ~ X + (z | g)", data, priors={"beta": hb.Lasso()}).sample(rng=1)
    assert post.summary(["beta", "scale_beta"])["ess_bulk"].min() > 600


def test_a_few_signals_are_found_among_many_columns():
    generator, truth = np.random.default_rng(6), np.r_[3, -3, 2, np.zeros(297)]
    X, g = generator.normal(size=(80, 300)), np.arange(80) % 8
    data = {f"x{j}": x for j, x in enumerate(X.T)} | {"y": X @ truth + g / 4 + generator.normal(size=80), "g": g}
    post = hb.MixedModel("y ~ . - g + (1 | g)", data, priors={"beta": hb.Horseshoe()}).sample(500, chains=2, rng=1)
    np.testing.assert_allclose(post.mean("beta")[1:], truth, atol=0.45)
    assert post.summary("scale_beta")["ess_bulk"].min() > 30


def test_keys_choose_columns_and_beta_keeps_the_formula_order():
    data = example() | {"f": np.array(list("abc") * 20)}
    data["twice"] = 2 * data["z"]
    stated = {
        "X": hb.Lasso(),
        "X[2]": hb.Normal(7, 1e-4),
        ("f[T.b]", "f[T.c]"): hb.Horseshoe(),
        "X[4]": hb.Cauchy(3, 1e-9),
    }
    with pytest.warns(UserWarning, match="collinear.*twice"):
        model = hb.MixedModel("y ~ z + X + twice + f + (1 | g)", data, priors={"beta": stated})
    post = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model)).sample(200, rng=1)))
    assert post.labels("beta") == [["Intercept", "z", *(f"X[{j}]" for j in range(1, 6)), "f[T.b]", "f[T.c]"]]
    assert post.labels("scale_beta") == [["X", "f[T.b], f[T.c]"]]
    assert post.mean("beta")[3] == pytest.approx(7, abs=1e-3)
    columns = np.c_[np.ones(60), data["z"], data["X"], data["f"] == "b", data["f"] == "c"]
    np.testing.assert_allclose(post.predict(data, groups=False), columns @ post.mean("beta"))
    assert "X Lasso(scale=HalfCauchy" in str(post)
    np.testing.assert_array_equal(post["beta"], model.sample(200, rng=1, threads=1)["beta"])


@pytest.mark.usefixtures("_either_way")
def test_default_priors_follow_units_and_ignore_where_the_columns_lie():
    data, priors = example(), {"beta": {"z": hb.Normal(0, 1e12), ".": hb.NormalGamma()}}
    first = hb.MixedModel("y ~ z + X + (1 | g)", data, priors=priors).sample(rng=1).summary()
    moved = data | {"y": 1e9 + 1e6 * data["y"], "X": 2000 + 1e-3 * data["X"]}
    second = hb.MixedModel("y ~ z + X + (1 | g)", moved, priors=priors).sample(rng=2).summary()
    for name, unit in {"beta[X[2]]": 1e9, "beta[z]": 1e6, "sigma": 1e6, "scale_beta[.]": 1e9}.items():
        error = np.hypot(first["mcse"][name], second["mcse"][name] / unit)
        assert abs(first["mean"][name] - second["mean"][name] / unit) < 4.5 * error


@pytest.mark.parametrize("beta", [hb.StudentT(3, 0, 1e4), {"Intercept": hb.Cauchy(0, 1e4)}, hb.Laplace(0, [1e4] * 2)])
def test_wide_fixed_priors_agree_with_the_fit_which_ignores_them(beta):
    data = hb.datasets.sleepstudy()
    model = hb.MixedModel("Reaction ~ Days + (Days | Subject)", data, priors={"beta": beta})
    np.testing.assert_allclose(model.fit().fixed, [251.405105, 10.467286])
    assert_means(model.sample(rng=1), {"beta": [251.405, 10.467]}, exact_error={"beta": 0.01})


@pytest.mark.parametrize(
    ("beta", "error", "words"),
    [
        ({"Z": hb.Lasso()}, ValueError, "names 'Z'"),
        ({"X": hb.Lasso(), ("X", "z"): hb.Lasso()}, ValueError, "twice"),
        ({"Intercept": hb.Horseshoe()}, ValueError, "intercept cannot be shrunk"),
        ({"X": hb.Lasso(), "z": hb.Gamma(1, 1)}, TypeError, r"beta\[z\]"),
        ({"X": hb.Lasso(), "z": hb.Lasso(), ".": hb.Lasso()}, ValueError, "no coefficient"),
        (hb.Laplace(0, [1, 2]), ValueError, "covers 7"),
        (hb.StudentT(0.01), ValueError, "df"),
    ],
)
def test_bad_choices_are_named(beta, error, words):
    with pytest.raises(error, match=words):
        hb.MixedModel("y ~ z + X", example(), priors={"beta": beta})


def test_bad_priors_are_refused():
    for make in (lambda: hb.Lasso(scale=0), lambda: hb.Horseshoe(scale=hb.Normal()), lambda: hb.NormalGamma(0)):
        with pytest.raises(ValueError, match=r"scale|shape"):
            make()


@pytest.mark.parametrize(
    ("family", "mean", "rows", "columns"),
    [
        ("gaussian", 0, (80, 80), (200, 201)),
        pytest.param("binomial", 0, (150, 150), (200, 201), marks=pytest.mark.slow),
        pytest.param("gaussian", 0, (256, 257), (201, 201), marks=pytest.mark.slow),
        pytest.param("poisson", 0, (256, 257), (201, 201), marks=pytest.mark.slow),
        pytest.param("poisson", 3, (512, 513), (260, 260), marks=pytest.mark.slow),
    ],
)
def test_the_posterior_is_the_same_on_both_sides_of_each_change_of_sampler(family, mean, rows, columns):
    """The last column is all but zero, and the last row has all but no weight."""
    generator, n, p = np.random.default_rng(0), rows[1], columns[1]
    X, weights = generator.normal(size=(n, p)), np.r_[np.ones(n - 1), 1e-12 if family != "gaussian" else 1]
    X[:, -1] *= 1e-9
    X[-1] = 0  # so a Gaussian row tells only of the intercept and sigma
    eta = mean + X[:, 0] - 0.5 * X[:, 1]
    y = {"gaussian": generator.normal(eta), "binomial": generator.logistic(eta) > 0}.get(family)
    y = generator.poisson(np.exp(eta)) if y is None else y
    first, second = (
        hb.MixedModel(
            "y ~ X", {"y": y[:n], "X": X[:n, :p]}, family=family, weights=weights[:n], priors={"beta": hb.Lasso()}
        ).sample(500, chains=1, rng=1)["beta"][..., 1:6]
        for n, p in zip(rows, columns, strict=True)
    )
    for one, other in (first, second), (abs(first - first.mean(axis=1)), abs(second - second.mean(axis=1))):
        assert (abs(one.mean(axis=1) - other.mean(axis=1)) < 4.5 * np.hypot(hb.mcse(one), hb.mcse(other))).all()


def test_a_fit_that_would_need_the_priors_points_to_sample():
    model = hb.MixedModel("y ~ X", example(20, 30), priors={"beta": hb.Lasso()})
    with pytest.raises(ValueError, match=r"ignores priors.*use sample"):
        model.fit()
