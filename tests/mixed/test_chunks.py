"""A model from chunks against the model of the whole table, which the dense oracle checks elsewhere."""

import datetime
import pickle
import tracemalloc
from decimal import Decimal
from functools import reduce
from itertools import permutations
from operator import add

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from hbcore._native.mme.iterative import IterativeLayout
from tests.catalogue import as_stored


def simulate(n=400, seed=0):
    rng = np.random.default_rng(seed)
    g, h, k, f = rng.integers(25, size=n), rng.integers(40, size=n), rng.integers(6, size=n), rng.integers(4, size=n)
    x, year = rng.normal(size=n), rng.integers(1995, 2025, size=n)
    u = rng.normal(size=(5, 40))
    y = x + f / 2 + u[0, g] + u[1, h] + u[2, k] + u[3, g] * (year - 2010) / 10 + u[4, g] * x + rng.normal(size=n)
    columns = {"y": y, "x": x, "year": year, "g": g, "h": [f"h{i}" for i in h], "k": k, "w": rng.gamma(2, size=n)}
    labels = np.array(["low", "mid", "high", "top"])
    columns |= {"f": labels[f], "c": pd.Categorical.from_codes(f, labels), "b": rng.random(n) < 0.4}
    return pd.DataFrame(columns | {"day": np.datetime64("2020-01-01") + rng.integers(300, size=n).astype("m8[D]")})


DATA = simulate()


def split(data, seed, count=7):
    """Sorted first, so that levels arrive late; with an empty chunk and one of a single row."""
    rng = np.random.default_rng(seed)
    data = data.sort_values(["f", "g", "k"][seed % 3], kind="stable")
    ends = [0, 0, 1, *np.sort(rng.integers(1, len(data), size=count - 3)), len(data)]
    return [data.iloc[ends[i] : ends[i + 1]] for i in rng.permutation(count)]


def assert_same(model, whole, new, tolerance=1e-6):
    assert model.priors == whole.priors
    assert str(model) == str(whole)
    fit, expected = model.fit(), whole.fit()
    assert_allclose(fit.loglik, expected.loglik, rtol=0, atol=10 * tolerance)
    assert list(fit.fixed.index) == list(expected.fixed.index)
    assert_allclose((fit.fixed - expected.fixed) / expected.se, 0, atol=10 * tolerance)
    assert_allclose(fit.tests()[["se", "df"]], expected.tests()[["se", "df"]], rtol=1000 * tolerance)
    assert_allclose(fit.sigma, expected.sigma, rtol=tolerance)
    for name, effects in expected.random.items():
        pd.testing.assert_frame_equal(
            fit.random[name], effects, rtol=0, atol=100 * tolerance * effects.abs().max().max() + 1e-9
        )
    assert_allclose(fit.predict(new), expected.predict(new), rtol=0, atol=100 * tolerance)


FORMULAS = [
    "y ~ x + (1 | g)",
    "y ~ x * f + (x | g) + (1 | h) + (1 | k)",
    "y ~ year + I(year^2) + I(year^3) + (year | g)",
    "y ~ 0 + c + c:x + (x || g) + (1 | k:b)",
    "y ~ x:year + b * C(f, sum) + (0 + x | g) + (1 | h)",
    "y ~ relevel(f, 'top') + factor(k) + day + offset(2 * x) + (b | g)",
    "y ~ C(factor(c), poly) + I(x > 0) + (1 | relevel(h, 'h7'))",
    "y ~ f:b + (0 + f | g)",
    "y ~ poly(x, 2, raw=TRUE):b + ns(year, knots=c(2005, 2015), Boundary.knots=c(1990, 2030)) + (1 | g/b)",
    "exp(y / 9) ~ scale(year, center=2000, scale=10) + f",
    "y ~ 0 + (1 | g)",
]


@pytest.mark.filterwarnings("ignore:Dropped as collinear")
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("seed", "formula"), list(enumerate(FORMULAS)))
def test_any_split_and_order_equals_one_table(seed, formula, weights):
    data = DATA.copy()
    data.loc[::17, "x"], data.loc[::23, "h"], data.loc[::29, "g"], data.loc[::31, "w"] = np.nan, None, np.nan, 0
    data.loc[5, "w"] = np.nan
    empty, chunks = hb.CrossProducts(formula, weights=weights), split(data, seed + 11 * bool(weights))
    shards = [pickle.loads(pickle.dumps(empty.update(chunks[start::3]))) for start in range(3)]
    new = simulate(30, 1).assign(g=np.arange(30))
    assert_same(empty.merge(*shards).model(), hb.MixedModel(formula, data, weights=weights), new)


@pytest.mark.parametrize("formula", ["y ~ x + f + (x | g) + (1 | h)", "y ~ 0 + f + year + (year | g)"])
def test_a_mean_of_1e9_costs_no_digits(formula):
    """The oracle is the same numbers with 1e9 taken off exactly."""
    far = DATA.assign(y=DATA.y + 1e9, x=DATA.x + 1e9)
    near = far.assign(y=far.y - 1e9, x=far.x - 1e9)
    fit, expected = (
        hb.MixedModel(formula, iter(split(far, 1)), weights="w").fit(),
        hb.MixedModel(formula, near, weights="w").fit(),
    )
    assert_allclose([fit.loglik, fit.sigma], [expected.loglik, expected.sigma], rtol=1e-7)
    assert_allclose(fit.predict(far) - 1e9, expected.predict(near), atol=1e-4)


def test_a_response_almost_all_explained_keeps_its_residual():
    formula, chunks = "y ~ x + (1 | g)", split(DATA.assign(y=DATA.y + 1e8 * DATA.x), 0)
    assert_allclose(
        hb.MixedModel(formula, iter(chunks)).fit().sigma, hb.MixedModel(formula, DATA).fit().sigma, rtol=1e-7
    )


def test_sleepstudy_row_by_row_matches_lme4():
    data = hb.datasets.sleepstudy()
    fit = hb.MixedModel("Reaction ~ Days + (Days | Subject)", (data[i : i + 1] for i in range(len(data)))).fit()
    assert_allclose([-2 * fit.loglik, *fit.fixed, fit.sigma], [1743.628, 251.405, 10.467, 25.592], atol=1e-3)


def test_each_stage_is_the_model_of_its_rows_and_never_changes():
    formula, options = "y ~ x + f + (1 | g)", {"contrasts": {"f": "helmert"}}
    first = hb.CrossProducts(formula, **options).update(DATA[:150])
    both = first.update(DATA[150:])
    assert (first.n_obs, both.n_obs) == (150, 400)
    assert_same(both.model(), hb.MixedModel(formula, DATA, **options), DATA)
    assert_same(first.model(), hb.MixedModel(formula, DATA[:150], **options), DATA)


@pytest.mark.parametrize("priors", [None, {"beta": hb.Normal(0, 0.5), "sd_g": hb.HalfNormal(0.3)}])
def test_the_posterior_is_that_of_one_table(priors):
    formula = "y ~ x + f + (x | g) + (1 | k)"
    model = hb.CrossProducts(formula, weights="w").update(split(DATA, 0)).model(priors=priors)
    whole = hb.MixedModel(formula, DATA, weights="w", priors=priors)
    assert_allclose(model._priors.fixed_side, whole._priors.fixed_side, atol=1e-10)
    ours, theirs = model.sample(1000, rng=1), whole.sample(1000, rng=2)
    for name in ("beta", "sigma", "sd_g", "sd_k", "u_g"):
        assert_allclose((ours.mean(name) - theirs.mean(name)) / theirs.sd(name), 0, atol=0.2)
    assert_allclose(ours.predict(DATA), theirs.predict(DATA), atol=0.1)


def test_inference_is_that_of_one_table():
    formula, data = "y ~ x * f + (1 | g) + (1 | twin) + (1 | k)", DATA.assign(twin=DATA.g)
    with pytest.warns(UserWarning, match="group the rows alike"):
        pair = hb.MixedModel(formula, iter(split(data, 0))).fit(), hb.MixedModel(formula, data).fit()
    assert_allclose(*(fit.repeatability("g")["estimate"] for fit in pair), rtol=1e-4)
    formula = "y ~ x * f + (1 | g) + (1 | k)"
    pair = [hb.MixedModel(formula, table, weights="w") for table in (iter(split(DATA, 0)), DATA)]
    for find in (
        lambda model: model.fit().anova(),
        lambda model: model.fit().anova("kenward-roger", type=2),
        lambda model: model.fit("ml").confint(),
        lambda model: model.fit(given={"sd_g": 1.0, "sd_k": 0.5, "sigma": 2.0}).random_se["g"],
    ):
        pd.testing.assert_frame_equal(*map(find, pair), rtol=1e-4)


def test_the_iterative_solver_takes_sums():
    formula, given = "y ~ x + (1 | g) + (1 | h)", {"sd_g": 1.0, "sd_h": 0.5, "sigma": 2.0}
    fit = hb.CrossProducts(formula).update(split(DATA, 1)).model(solver="iterative").fit(given=given)
    assert isinstance(fit._form.layout, IterativeLayout)
    assert_allclose(fit.predict(DATA), hb.MixedModel(formula, DATA).fit(given=given).predict(), atol=1e-4)


def test_chunks_may_differ_in_library_and_in_the_type_of_their_ids():
    formula, data = "y ~ x + f + (1 | g) + (1 | h)", DATA[["y", "x", "f", "g", "h"]].sort_values("f")
    a, b, c, d = (data[start : start + 100] for start in range(0, 400, 100))
    chunks = [pl.from_pandas(a), pa.table(b.astype({"g": float})), c.to_dict("list"), d.astype({"f": "category"})]
    assert_same(hb.MixedModel(formula, iter(chunks)), hb.MixedModel(formula, data), data)
    as_text = hb.MixedModel(formula, iter([a, b.astype({"g": str}), c, d]))
    assert_same(as_text, hb.MixedModel(formula, data.astype({"g": str})), data)


def test_collinear_columns_are_dropped_as_from_one_table():
    data = DATA.assign(same=0.1, shifted=DATA.x + 1e9)
    with pytest.warns(UserWarning, match="same, shifted$"):
        hb.MixedModel("y ~ x + same + shifted + (1 | g)", iter(split(data, 0)))


def test_memory_does_not_grow_with_the_rows():
    chunk = simulate(20_000)

    def peak(count):
        tracemalloc.start()
        sums = hb.CrossProducts("y ~ x + f + (x | g) + (1 | k)").update(chunk.copy() for _ in range(count))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, len(pickle.dumps(sums))

    peak(2)
    assert (np.divide(peak(20), peak(2)) < [1.2, 1.05]).all()


def test_what_needs_the_rows_says_so():
    model = pickle.loads(pickle.dumps(hb.MixedModel("y ~ x + (1 | g)", iter([DATA]))))
    fit, posterior = pickle.loads(pickle.dumps(model.fit())), model.sample(400, rng=0)
    assert_allclose(fit.predict(DATA), hb.MixedModel("y ~ x + (1 | g)", DATA).fit().predict(), atol=1e-6)
    calls = [fit.predict, lambda: fit.refit(DATA.y), fit.r2, fit.icc, lambda: fit.marginal_means("x")]
    for call in [*calls, lambda: hb.compare(fit, fit), posterior.predict, posterior.overall_effects]:
        with pytest.raises(ValueError, match="needs the training rows"):
            call()


@pytest.mark.parametrize(
    "term",
    ["scale(x)", "scale(x, 1)", "center(x)", "poly(x, 2)", "poly(x, 2, FALSE)", "bs(x, knots=0)", "I(x - mean(x))",
     "ns(x, df=3, Boundary.knots=c(-9, 9))", "(scale(x) | g)", "(1 | I(x > median(x)))", "offset(x / sd(x))"],
)  # fmt: skip
def test_a_transform_of_the_whole_column_is_refused(term):
    with pytest.raises(ValueError, match="learns from the whole column"):
        hb.CrossProducts(f"y ~ {term}").update(DATA)


@pytest.mark.parametrize(
    ("formula", "chunks", "options", "message"),
    [
        ("y ~ x", [], {}, "0 rows, and none is complete"),
        ("y ~ x", [DATA.assign(x=np.nan)], {}, "400 rows, and none is complete"),
        ("y ~ x", [DATA, DATA.drop(columns="x")], {}, "(?s)no column 'x'.*chunk 1"),
        ("y ~ x", [DATA, DATA.assign(x="a")], {}, "numbers in one chunk and labels in another"),
        ("y ~ .", [DATA[["y", "x"]], DATA[["y", "x", "w"]]], {}, "only some of the chunks have the column 'w'"),
        ("y ~ x", [DATA.assign(w=-1)], {"weights": "w"}, "weights must be positive.*row 0"),
        ("y ~ x", [DATA.assign(x=DATA.x * 1e200)], {}, "overflow"),
        ("y ~ x", [DATA.assign(y=0.1)] * 2, {}, "is constant"),
        ("y ~ x", [DATA.assign(y=DATA.x)] * 2, {}, "reproduce y exactly"),
        ("y ~ f", [DATA.assign(f="a")] * 2, {}, "only level is 'a'"),
        ("y ~ x + (1 | g)", [DATA.assign(g=1)], {}, "only one level"),
        ("y ~ (x + I(2 * x) | g)", [DATA], {}, "cannot be identified"),
        ("y ~ (year + I(year^2) + I(year^3) | g)", [DATA], {}, "lose its digits"),
        ("y ~ x", [DATA], {"contrasts": {"f": "sum"}}, "contrasts names 'f'"),
        ("b ~ x", [DATA], {"family": "binomial"}, "family="),
        ("y ~ x", [DATA], {"priors": {"beta": hb.Horseshoe()}}, "priors="),
        ("y ~ x", [DATA], {"known_se": "w"}, "known_se="),
        ("y ~ rank(x)", [DATA], {"functions": {"rank": np.argsort}}, "compute the column in each chunk"),
    ],
)
def test_bad_input_is_named(formula, chunks, options, message):
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(formula, iter(chunks), **options)


def test_only_like_sums_merge():
    sums = hb.CrossProducts("y ~ x")
    with pytest.raises(ValueError, match="differ in their weights"):
        sums.merge(hb.CrossProducts("y ~ x", weights="w"))
    with pytest.raises(TypeError, match="use update"):
        sums.merge(DATA)
    with pytest.raises(TypeError, match="column's name"):
        hb.CrossProducts("y ~ x", weights=DATA.w)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_padded_ids_that_some_chunks_hold_as_numbers(order):
    padded = DATA.assign(g=[f"{g:04d}" if g < 24 else "X" for g in DATA.g])
    plain, lettered = padded[padded.g != "X"], padded[padded.g == "X"]
    parts = [plain[:100].astype({"g": int}), lettered, plain[100:]]
    formula = "y ~ x + (1 | g / k)"
    sums = hb.CrossProducts(formula)
    for place in order:
        sums = as_stored(sums.update(parts[place]))
        sums._parts = (reduce(add, sums._parts),)  # as chunks of one size would be
    assert_same(sums.model(), hb.MixedModel(formula, padded), padded[:9])


def test_a_number_that_two_ids_spell_is_refused():
    parts = [DATA.assign(g=7), DATA.assign(g="07"), DATA.assign(g="7")]
    for order in permutations(parts):
        with pytest.raises(ValueError, match="number 7 in one chunk, and both '07' and '7'"):
            hb.MixedModel("y ~ x + (1 | g)", iter(order))


@pytest.mark.parametrize(
    "right",
    [
        "cut(x, c(-Inf, -1, 1, Inf)) + ordered(k)",
        "C(f, contr.sdif) + dummy(k, c(1, 4))",
        "C(c, c(1, 1, -1, -1), 1) * b",
        "is.na(m) + ifelse(is.na(m), 0, m) + ifelse(is.na(t), 'none', t)",
        "local + I(local >= '2020-06-01') + month + start + (1 | local)",
    ],
)
def test_factor_functions_and_times_in_chunks(right):
    data = DATA.assign(
        m=DATA.k.astype("Int64").mask(DATA.b), t=DATA.f.mask(DATA.g < 5), month=DATA.day.dt.to_period("M")
    )
    data = data.assign(local=DATA.day.dt.tz_localize("Asia/Tokyo"), start=[datetime.time(k) for k in DATA.k])
    formula = f"y ~ {right} + (1 | g)"
    for seed in range(2):
        model, whole = (
            as_stored(hb.CrossProducts(formula).update(split(data, seed))).model(),
            hb.MixedModel(formula, data),
        )
        assert_same(model, whole, data[:9])
    assert_allclose(model.fit().anova(), whole.fit().anova(), rtol=1e-4)


@pytest.mark.parametrize("term", ["cut(x, 3)", "dummy(f)", "factor(b, labels=c('no', 'yes'))"])
def test_levels_that_are_learnt_from_the_whole_column_are_refused(term):
    with pytest.raises(ValueError, match="learns from the whole column"):
        hb.CrossProducts(f"y ~ {term}").update(DATA)


def test_objects_that_dask_turns_into_text():
    dd = pytest.importorskip("dask.dataframe")
    data = DATA.assign(day=DATA.day.dt.date.mask(DATA.index == 3), start=[datetime.time(k) for k in DATA.k])
    data = data.assign(price=[Decimal(f"{w:.2f}") for w in DATA.w], wave=np.where(DATA.b, "2020-01-01", "2021-01-01"))
    formula = "y ~ day + start + price + wave + (1 | h)"
    for frame in dd.from_pandas(data, 3), dd.from_map(data.iloc.__getitem__, [slice(200), slice(200, None)]):
        assert_same(hb.MixedModel(formula, frame[frame.x > -1]), hb.MixedModel(formula, data[data.x > -1]), data[:3])
