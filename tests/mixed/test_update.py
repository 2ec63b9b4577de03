"""A mixed model's posterior takes more rows, and keeps its first priors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

import hbcore as hb
from hbcore.mcmc import run_chains
from hbcore.mixed.engines.growing import witnesses
from tests.catalogue import as_stored, herd, table
from tests.oracles.calibration import assert_means

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
DATA = table().sort_values("g", ascending=False, kind="stable")
DATA = DATA.assign(
    answer=np.where(DATA.yes, "yes", "no"),
    grade=pd.cut(DATA.y, [-99, -1, 1, 99], labels=["low", "mid", "high"]),
    day=pd.Timestamp("2024-03-27", tz="Europe/Paris") + DATA.time.map(lambda days: pd.DateOffset(days=days)),
    year=2020 - DATA.g,
    x2=DATA.x.mask(DATA.index % 11 == 0),
    w=1.0,
)
SHORT = {"chains": 2, "rng": 1}
CHAIN = {"g": [(i, i + 1) for i in range(11)]}
MODELS = {
    "slopes": ("z ~ x + f + (x | g) + (1 | h:g)", {}),
    "weights": ("y ~ x + (1 | g)", {"weights": "se"}),
    "labels": ("answer ~ x + (1 | g)", {"family": "binomial"}),
    "ordinal": ("grade ~ x + (1 | g)", {"family": "ordinal", "dispersion": "~ x2"}),
    "own formulas": (["y ~ x2 + (1 | g)", "z ~ f + (1 | g)"], {}),
    "serial": ("y ~ x + (1 | h)", {"variance_by": "f", "ar1": ("day", "g")}),
    "memberships": ("y ~ x + (1 | mm(g, time))", {}),
    "counts": ("count ~ x + offset(log(se)) + (1 | g)", {"family": "negative_binomial", "zero_inflation": "~ 1"}),
    "tails": ("y ~ x + (1 | g)", {"family": "student_t", "effects": {"g": "student_t"}}),
    "categorical": ("grade ~ x + (1 | g)", {"family": "categorical"}),
    "censored": ("Surv(exp(y), yes) ~ x + (1 | g)", {"family": "weibull"}),
    "traits": ("cbind(y, z) ~ x + (1 | g)", {}),
    "thresholds": (["z ~ x + (1 | g)", "grade ~ (1 | g)"], {"family": ["gaussian", "ordinal"]}),
    "visits": ("y ~ x + (1 | h)", {"residual": "homcs(time | g)"}),
    "plots": ("y ~ x", {"residual": "ar1(g):ar1(time)"}),
    "map": ("count ~ x + bym2(g)", {"family": "poisson", "relations": CHAIN}),
    "series": ("y ~ x + ar1(year)", {}),
    "walk": ("y ~ x + rw1(year)", {}),
    "kriging": ("y ~ x + matern(g, time, nu=0.5)", {}),
    "lasso": ("y ~ x + f + (1 | g)", {"priors": {"beta": hb.Lasso()}}),
}


def slow_after(count, names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (k >= count)) for k, name in enumerate(names)]


def stepwise(name, draws, cuts, **options):
    formula, own = MODELS[name]
    first = post = hb.MixedModel(formula, DATA[:60], **own | options).sample(
        5, warmup=5 if draws == 5 else 200, **SHORT
    )
    more = {"weights": "se"} if "weights" in own else {}
    for rows in np.split(np.arange(60, 120), cuts):
        count, warmup = draws if rows[-1] == 119 else 5, 5 if draws == 5 else None
        post = as_stored(post).update(DATA.iloc[rows], count, warmup=warmup, rng=rows[0], **more)
    return first, post


def assert_same_posterior(found, expected, names):
    """In means and, through the arcsinh, whatever the tails."""
    found, expected = ({key: np.arcsinh(own[key].to_numpy()) for key in names} for own in (found, expected))
    found, expected = ({key: x.reshape(2, -1) for key, x in own.items()} for own in (found, expected))
    errors = {key: hb.mcse(x) for key, x in expected.items()}
    assert_means(found, {key: x.mean() for key, x in expected.items()}, exact_error=errors, fewest_effective=100)


@pytest.mark.parametrize("name", slow_after(7, MODELS))
def test_steps_make_the_model_of_all_the_rows(name):
    (first, post), (formula, own) = stepwise(name, 5, [2, 25]), MODELS[name]
    found, whole = post._model.fit(), hb.MixedModel(formula, DATA, **own).fit()
    assert (post.priors, post.n_obs) == (first.priors, whole.n_obs)
    assert found.loglik == pytest.approx(whole.loglik, abs=1e-4)
    assert_allclose(found.predict(DATA[::-1]), whole.predict(DATA[::-1]), atol=2e-3)
    assert_allclose(as_stored(post).extend(3)["beta"], post.extend(3)["beta"], atol=1e-8)


@pytest.mark.parametrize("name", slow_after(1, [name for name in MODELS if name not in ("walk", "kriging")]))
def test_ten_steps_equal_one_run(name):
    """Of a model that is stated on all the rows at once, with the defaults that the first rows gave."""
    (first, post), (formula, own) = stepwise(name, 1000, np.arange(6, 60, 6)), MODELS[name]
    priors = own.get("priors", {}) | {"_scales": first._model._priors.kept()}
    whole = hb.MixedModel(formula, DATA, **own | {"priors": priors}).sample(**SHORT).to_frame()
    assert post.settings["warmup"] <= 100
    assert_same_posterior(post.to_frame(), whole, whole.columns)


SILENT = {
    "slopes": ("y ~ x + (x | g)", {"known_se": "w"}),
    "held": ("y ~ x + (x | g)", {"known_se": "w"}),
    "smooths": ("y ~ s(x, k=5) + te(se, time, k=3)", {"known_se": "w"}),
    "walk": ("y ~ rw1(year) + ar1(time)", {"known_se": "w"}),
    "second walk": ("y ~ rw2(year)", {"known_se": "w"}),
    "kriging": ("y ~ matern(year, nu=0.5)", {"known_se": "w"}),
    "shrunk": ("y ~ x + se", {"known_se": "w", "priors": {"beta": {"x": hb.Lasso()}}}),
    "ordinal": ("grade ~ x + (1 | g)", {"family": "ordinal", "dispersion": "~ year", "weights": "w"}),
    "tweedie": ("I(count * se) ~ x + (1 | g)", {"family": "tweedie", "weights": "w"}),
    "zeros": ("count ~ x + (1 | g)", {"family": "poisson", "zero_inflation": "~ x", "weights": "w"}),
}


@pytest.mark.parametrize("name", slow_after(1, SILENT))
def test_rows_that_say_nothing_leave_the_default_priors_and_so_the_posterior(name):
    (formula, own), given = SILENT[name], {"beta": {"Intercept": 1.0}} if name == "held" else None
    first = hb.MixedModel(formula, DATA[:50], **own).sample(2000, given=given, **SHORT)
    far = DATA[50:].assign(x=50 + 20 * DATA.x, y=1000 * DATA.y, count=100 * DATA["count"], time=3 * DATA.time + 3)
    more = {"known_se": np.full(70, 1e7)} if "known_se" in own else {"weights": np.full(70, 1e-12)}
    far = far if "known_se" in own else far.assign(x=1 + DATA.x)  # or a log link would outgrow the weights
    far = far.assign(x=DATA.x / 4, time=DATA.time % 3) if name == "smooths" else far  # within their bases
    before = first.to_frame()
    assert_same_posterior(first.update(far, rng=2, **more).to_frame(), before, before.columns)


def test_a_walk_goes_on_as_a_dense_random_walk_would():
    data, given = DATA.assign(w=0.8), {"sd_rw1(year)": 0.7}
    first = hb.MixedModel("y ~ rw1(year)", data[:50], known_se="w", priors={"beta": hb.Normal(1, 0.1)})
    post = first.sample(5, given=given, **SHORT).update(data[50:], 2000, known_se="w", rng=2)
    centring = np.eye(12) - (np.arange(12) < 5) / 5  # the first rows have five years
    walk = centring @ np.minimum.outer(np.arange(12), np.arange(12)) @ centring.T
    cov, Z = 0.7**2 * walk / np.exp(np.log(walk.diagonal()[:5]).mean()), np.eye(12)[data.year - 2009]
    exact = cov @ Z.T @ np.linalg.solve(Z @ cov @ Z.T + 0.1**2 + 0.8**2 * np.eye(120), data.y - 1)
    assert_means(post, {"u_rw1(year)": exact[:, None]})


def test_the_chains_inherit_their_tuning():
    first = hb.MixedModel("count ~ x + (1 | g)", DATA[:110], family="negative_binomial", zero_inflation="~ 1")
    first = first.sample(5, chains=4, rng=1)
    post = first.update(DATA[110:], 500, warmup=16, rng=2)
    fresh = run_chains(post._source, 500, 200, rng=2)
    assert all(" tuning" in origin for origin in as_stored(post)._run.bookmark.origins)
    assert post.summary().ess_bulk.mean() > 0.7 * fresh.summary().ess_bulk.mean()


def test_learnt_terms_keep_their_first_values_and_chunks_their_sums():
    post = hb.MixedModel("cbind(scale(y), z) ~ scale(x) + (1 | g)", DATA[:60]).sample(5, **SHORT)
    design = as_stored(post).update(DATA[60:].assign(z=np.nan))._form.design
    for found, column in (design.X[:, 1], DATA.x), (design.y[:, 0], DATA.y):
        assert_allclose(found, (column - column[:60].mean()) / column[:60].std())
    summed = hb.MixedModel("y ~ x + (x | g)", iter([DATA[:60]])).sample(5, **SHORT)
    later = summed.update(DATA[60:])
    assert (later.n_obs, later.priors) == (120, summed.priors)
    assert_array_equal(later.labels("u_g")[0], range(12))


def test_a_smooth_keeps_its_first_basis():
    formula, data = "y ~ s(x, bs='cr', knots=c(-3, -1, 0, 1, 3))", DATA.sort_values("x")
    post = as_stored(hb.MixedModel(formula, data[:90]).sample(5, warmup=5, **SHORT).update(data[90:]))
    design = post._form.design
    (stacked,), (encoded,) = design.factors, design.encoder.encode(data).factors
    assert_allclose(stacked.basis[stacked.codes], encoded.basis[encoded.codes], atol=1e-10)
    assert_allclose(stacked.basis[stacked.codes[:90]].mean(axis=0), 0, atol=1e-10)


def test_a_sparse_fixed_factor_gains_levels():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"herd": np.arange(900) // 3, "x": rng.normal(size=900), "g": rng.integers(9, size=900)})
    data["y"] = data.x + rng.normal(size=300)[data.herd] + rng.normal(size=9)[data.g] + rng.normal(size=900)
    first = hb.MixedModel("y ~ x + factor(herd) + (1 | g)", data[:700]).sample(5, **SHORT)
    post, whole = as_stored(first.update(data[700:], rng=2)), hb.MixedModel(first._model.formula, data)
    assert post.priors == first.priors
    pd.testing.assert_series_equal(post._model.fit().fixed, whole.fit().fixed)


LATE = DATA.assign(
    batch=np.array(list("bcad"))[np.maximum(np.arange(120) // 20 - 2, np.arange(120) % 2)],  # a and d come late
    dose=np.where(np.arange(120) < 80, 0, DATA.se),
    twice=np.where(np.arange(120) < 100, 2 * DATA.x, DATA.se),
    stamp=1e8 + DATA.x,
    few=np.arange(120) % np.where(np.arange(120) < 60, 3, 17),
)
SUMMED = {
    "new levels": ("y ~ x * batch + (x | g) + (1 | h)", {"weights": "se"}),
    "no intercept": ("y ~ 0 + x + offset(se) + (0 + x | g) + (1 | few)", {}),
    "cell means": ("y ~ 0 + batch + (0 + x | g) + (1 | g)", {}),
    "late intercept": ("y ~ 0 + x + (0 + se | g) + (stamp | g)", {}),
    "large means": ("I(y + 1e6) ~ stamp + (stamp | g)", {}),
    "collinear at first": ("y ~ dose + x + twice + I(3 * x) + (1 | g)", {}),
    "contrasts": ("y ~ x * batch + (1 | g)", {"contrasts": {"batch": "sum"}}),
    "learnt": ("y ~ poly(x, 2) + ordered(batch) + diag(0 + f | g)", {}),
    "regression": ("y ~ batch", {}),
}


def in_steps(formula, own, **options):
    post = hb.MixedModel(formula, LATE[:60], **own).sample(5, warmup=5, **SHORT)
    for rows in np.split(np.arange(60, 120), [2, 25, 45]):
        post = post.update(LATE.iloc[rows], warmup=5, rng=1, **options)
    return post


@pytest.mark.parametrize("name", SUMMED)
@pytest.mark.filterwarnings("ignore:Dropped as collinear")
def test_the_sums_of_updates_are_those_of_all_the_rows(name):
    formula, own = SUMMED[name]
    post = in_steps(formula, own, **{key: x for key, x in own.items() if key == "weights"})
    whole = hb.MixedModel(formula, LATE, **own).fit("ml")
    assert post._source.pieces
    for model in post._source.model, post._model:
        assert model.fit("ml").loglik == pytest.approx(whole.loglik, abs=1e-5)
        assert_allclose(model.fit("ml").predict(LATE), whole.predict(), rtol=0, atol=1e-3)
    assert_allclose(post.predict(LATE), post.predict(), rtol=0, atol=1e-6)
    assert_array_equal(as_stored(post).extend(3)["beta"], post.extend(3)["beta"])


def test_an_update_reads_only_the_witnesses_of_the_earlier_rows():
    first = hb.MixedModel("y ~ x + batch + (x | g)", LATE[:60]).sample(20, **SHORT)
    expected, design = first.update(LATE[60:], rng=2), first._form.design
    assert_allclose(expected.residuals(), LATE.y - expected.predict(LATE))
    others = np.setdiff1d(np.arange(60), witnesses(design, first._form, first._form))
    assert len(others) > 45
    for values in design.X, first._form.fixed.columns:
        values[others] = np.nan
    found = first.update(LATE[60:], rng=2)
    assert_array_equal(found["u_g"], expected["u_g"])
    assert_array_equal(found.predict(LATE), expected.predict(LATE))
    assert str(found) == str(expected)


@pytest.mark.parametrize("scale", ["known_se", "sigma"])
def test_a_new_level_gets_the_default_of_the_rows_so_far_and_the_others_keep_theirs(scale):
    """The rows say so little that the posterior shows the prior."""
    own, given = ({"known_se": "w"}, None) if scale == "known_se" else ({}, {"sigma": 60.0})
    data = LATE.assign(w=np.where(np.arange(120) % 10, 60.0, 1.0) if own else 60.0)
    first = hb.MixedModel("y ~ x + batch", data[:60], **own).sample(5, given=given, **SHORT)
    post = first.update(data[60:], **own).update(data[:1], 2000, rng=2, **own)
    X = np.c_[np.ones(120), data.x, data.batch.to_numpy()[:, None] == ["c", "a", "d"]]
    weights = data.w.to_numpy() ** -2
    width = 10 * np.sqrt(data.y[:60].var(ddof=0) + bool(own) * np.median(data.w) ** 2)
    defaults = [width**2 * weights[: len(x)].sum() * linalg.inv(x.T * weights[: len(x)] @ x) for x in (X[:60, :3], X)]
    slopes = linalg.solve(defaults[1][:3, :3], defaults[1][:3, 3:]).T  # of the new coefficients on the earlier ones
    steps = np.block([[np.eye(3), np.zeros((3, 2))], [-slopes, np.eye(2)]])
    precisions = linalg.block_diag(linalg.inv(defaults[0]), linalg.inv(defaults[1])[3:, 3:])
    prior, centres = steps.T @ precisions @ steps, np.r_[data.y[:60].mean(), 0, 0, -slopes[:, 0] * data.y.mean()]
    weights[0] *= 2
    cov = linalg.inv(prior + X.T * weights @ X)
    mean = cov @ (steps.T @ precisions @ centres + X.T * weights @ data.y)
    assert list(post.labels("beta")[0])[2:] == ["batch[T.c]", "batch[T.a]", "batch[T.d]"]
    draws = {"beta": post["beta"], "squares": (post["beta"] - mean) ** 2}
    assert_means(draws, {"beta": mean, "squares": cov.diagonal()})


NEW_COLUMNS = {
    "counts": ("count ~ x + batch + (1 | g)", {"family": "poisson"}),
    "visits": ("y ~ factor(g)", {"residual": "ar1h(g | time)"}),
    "ordinal": ("grade ~ batch + (1 | g)", {"family": "ordinal", "dispersion": "~ batch"}),
    "categorical": ("grade ~ batch", {"family": "categorical"}),
    "traits": ("cbind(y, z) ~ x + batch + (1 | g)", {}),
    "own formulas": (["y ~ x2 + batch + (1 | g)", "z ~ dose + (1 | g)"], {}),
    "lasso": ("y ~ x + batch + (1 | g)", {"priors": {"beta": hb.Lasso()}}),
    "one lasso": ("y ~ x + batch + (1 | g)", {"priors": {"beta": {"x": hb.Lasso()}}}),
    "stated": ("y ~ x + batch + (1 | g)", {"priors": {"beta": hb.Normal(0, 5)}}),
    "lags": ("y ~ x", {"residual": "homtoep(g | time)"}),
}


@pytest.mark.parametrize("name", slow_after(2, NEW_COLUMNS))
@pytest.mark.filterwarnings("ignore:Dropped as collinear")
def test_any_model_gains_fixed_levels(name):
    formula, own = NEW_COLUMNS[name]
    post, whole = as_stored(in_steps(formula, own)), hb.MixedModel(formula, LATE, **own)
    method = None if "family" in own else "ml"
    assert post._model.fit(method).loglik == pytest.approx(whole.fit(method).loglik, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ordinal", "lasso", "one lasso"])
def test_a_new_level_that_says_nothing_leaves_the_earlier_posterior(name):
    formula, own = NEW_COLUMNS[name]
    key, silent = ("weights", 1e-4) if "family" in own else ("known_se", 1e3)
    first = hb.MixedModel(formula, LATE[:60], **own | {key: "w"}).sample(2000, **SHORT)
    # A new level's location and dispersion, both all but free, make a funnel, which takes a long run.
    post, before = first.update(LATE[60:].assign(x=1 + LATE.x, w=silent), 12_000, **{key: "w"}, rng=2), first.to_frame()
    assert_same_posterior(post.to_frame(), before, before.columns)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is separation")
def test_a_new_level_without_events_gets_the_narrow_prior_of_one_run():
    data = LATE.assign(count=np.where(LATE.batch == "d", 0, LATE["count"]))[:102]
    models = [hb.MixedModel("count ~ x + batch + (1 | g)", rows, family="poisson") for rows in (data[:100], data)]
    first, whole = (model.sample(2000, **SHORT) for model in models)
    found, expected = first.update(data[100:], rng=2)["beta[batch[T.d]]"], whole["beta[batch[T.d]]"]
    assert_allclose([found.mean(), found.std()], [expected.mean(), expected.std()], rtol=0.15)


def test_the_slopes_of_a_sparse_fixed_factor_keep_their_prior():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"herd": np.r_[np.arange(800) // 4, np.arange(800) // 4 + 10], "x": rng.normal(size=1600)})
    data = data.assign(y=data.x + rng.normal(size=1600), x=data.x + 5 * (data.index >= 800))
    first = hb.MixedModel("y ~ factor(herd) * x", pd.concat([data[:800], data[-4:]])).sample(5, warmup=5, **SHORT)
    post = as_stored(first.update(data[800:-4], warmup=5, rng=2))
    for earlier, later in zip(first._sampled._form.flat, post._sampled._form.flat, strict=True):
        assert_allclose(later.Z[:804], earlier.Z)
        assert (later.sd, later.n_levels) == (earlier.sd, 210)
    assert post._model.fit("ml").loglik == pytest.approx(hb.MixedModel(first._model.formula, data).fit("ml").loglik)


def test_a_pedigree_may_grow():
    records, pedigree = herd().records, herd().pedigree
    formula, key = "milk ~ (1 | animal) + (1 | dam)", ("animal", "dam")
    founders = hb.Pedigree(ids := pedigree.ids, [None] * len(ids), [None] * len(ids))
    first = hb.MixedModel(formula, records[:-9], relations={key: founders}).sample(5, warmup=5, **SHORT)
    new = records[-9:].assign(dam=records.dam[-9:].mask(np.ones(9, bool)))
    post = first.update(new, relations={key: pedigree})
    whole = hb.MixedModel(formula, pd.concat([records[:-9], new]), relations={key: pedigree})
    assert post._model.fit().loglik == pytest.approx(whole.fit().loglik)


def test_correlated_estimates_take_later_ones():
    V = linalg.block_diag(*[0.3 + 0.5 * np.eye(10)] * 3, np.diag(DATA.se[30:40] ** 2))
    post = hb.MixedModel("z ~ x + (1 | h)", DATA[:20], known_cov=V[:20, :20]).sample(5, warmup=5, **SHORT)
    post = post.update(DATA[20:30], known_cov=V[20:30, 20:30]).update(DATA[30:40], known_se="se")
    whole = hb.MixedModel("z ~ x + (1 | h)", DATA[:40], known_cov=V)
    assert as_stored(post)._model.fit().loglik == pytest.approx(whole.fit().loglik)


def test_new_labels_of_time_take_their_declared_place():
    names = ["Apr", "May", "Jun", "Jul"]
    data = DATA.assign(month=pd.Categorical.from_codes(np.arange(120) // 30, names))
    post = hb.MixedModel("y ~ (1 | month)", data[:60]).sample(5, warmup=5, **SHORT).update(data[60:])
    assert list(post.labels("u_month")[0]) == names


@pytest.mark.parametrize(
    ("formula", "options", "new", "message"),
    [
        ("y ~ x + (1 | g)", {"weights": "se"}, DATA, "take weights="),
        ("y ~ x", {"variance_by": DATA.f}, DATA, "take variance_by="),
        ("y ~ x + (1 | g)", {}, DATA.assign(x=np.nan), "none of the new rows"),
        (["y ~ x", "z ~ x + f"], {}, DATA.assign(x=np.nan), "none of the new rows"),
        ("y ~ x + (1 | g)", {}, DATA.assign(g="new"), "one (kind|type)"),
        ("y ~ factor(time)", {}, DATA.assign(time="late"), "one kind"),
        ("y ~ f + (f | g)", {}, DATA.assign(f="new"), "add a column to a random term"),
        ("y ~ x + (1 | g)", {}, DATA.assign(y=1e200), "overflow"),
        ("y ~ x + (1 | g)", {}, DATA.assign(y=np.inf), "finite"),
        ("answer ~ (1 | g)", {"family": "binomial"}, DATA.assign(answer="maybe"), "no such response"),
        ("pmin(count, 3) ~ x", {"family": "ordinal"}, DATA.assign(count=-1), "no such response"),
        ("y ~ x", {"residual": "homcs(time | g)"}, DATA.assign(time=DATA.time + 10), "number of values of time"),
        ("y ~ x", {"residual": "ar1h(time | g)"}, DATA.assign(time=DATA.time + 0.5), "change the step of time"),
        ("y ~ x", {"residual": "homtoep(time | g)"}, DATA.assign(time=DATA.time + 0.5), "change the step of time"),
        ("y ~ ar1(time)", {}, DATA.assign(time=DATA.time + 0.4), "between the first steps"),
        ("y ~ s(x, k=5)", {}, DATA.assign(x=DATA.x + 3), "beyond the range of the first basis"),
    ],
)
@pytest.mark.filterwarnings("ignore:Dropped as collinear")
def test_refusals(formula, options, new, message):
    post = hb.MixedModel(formula, DATA, **options).sample(5, warmup=5, **SHORT)
    with pytest.raises(ValueError, match=message):
        post.update(new)


def test_the_first_rows_fix_the_coding_of_an_event():
    generator = np.random.default_rng(0)
    status = np.r_[generator.integers(1, 3, 60), [1] * 20]  # 1 is censored
    table = pd.DataFrame({"time": generator.weibull(2, 80), "status": status, "g": np.arange(80) % 5})

    def model(rows):
        return hb.MixedModel("Surv(time, status) ~ 1 + (1 | g)", rows, family="weibull")

    post = as_stored(model(table[:60]).sample(5, **SHORT)).update(table[60:])
    assert post._model.fit().loglik == pytest.approx(model(table).fit().loglik)
    with pytest.raises(ValueError, match="the first rows had no 2"):
        model(table[60:]).sample(5, **SHORT).update(table[:60])
