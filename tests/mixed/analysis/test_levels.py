"""League tables, ranked parents, and what a posterior derives from its draws."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import hbcore as hb

SLEEP = hb.datasets.sleepstudy().assign(a=lambda t: (t.Days % 3).astype(str), b=lambda t: t.Days > 4)
HERD = hb.datasets.simulate_herd(200, n_herds=4, genetic_correlation=0.5, rng=1)
pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")


@pytest.fixture(scope="module")
def results():
    model = hb.MixedModel("Reaction ~ a * b + (Days | Subject)", SLEEP)
    return model.fit(), model.sample(250, rng=1)


def animal_model(response="milk"):
    return hb.MixedModel(f"{response} ~ diet + (1 | animal)", HERD.records, relations={"animal": HERD.pedigree})


def test_ranking(results):
    fit, post = results
    table = fit.ranking(effect="Days", level=0.9)
    assert list(table.index) == list(fit.random["Subject"].Days.sort_values(ascending=False).index)
    want = stats.norm.ppf(0.95, fit.random["Subject"].Days, fit.random_se["Subject"].Days)
    assert (table.upper.sort_index() > want).all()
    given = hb.MixedModel("Reaction ~ a * b + (Days | Subject)", SLEEP).fit(
        given={"var_Subject": fit.cov["Subject"], "sigma": fit.sigma}
    )
    assert_allclose(given.ranking(effect="Days", level=0.9).upper.sort_index(), want)
    table, draws = post.ranking("Subject", "Days").sort_index(), np.concatenate(post["u_Subject"][..., 1])
    assert_allclose(table.lower, np.quantile(draws, 0.025, axis=0))
    ranks = stats.rankdata(-draws, axis=1)
    assert np.all(np.mean(ranks < table.rank_lower.to_numpy(), axis=0) <= 0.025)
    assert np.all(np.mean(ranks <= table.rank_lower.to_numpy(), axis=0) >= 0.025)
    assert table.columns.name == "Days"


def test_a_new_group_needs_no_column(results):
    new = pd.DataFrame({"a": "1", "b": True, "Days": [0, 9]})
    for result in results:
        want = result.predict_interval(new.assign(Subject=[1, 2]), rng=1)
        assert_frame_equal(result.predict_interval(new, groups="new", rng=1), want)
        assert_allclose(result.predict(new, groups="new"), want.estimate)
        with pytest.raises(ValueError, match=r"no column 'Subject'.*groups=False"):
            result.predict(new)


def test_new_animals_do_not_depend_on_the_units_of_the_relation():
    A, formula = HERD.pedigree.relationship(), "milk ~ (1 | animal)"
    fits = [hb.MixedModel(formula, HERD.records, relations={"animal": unit * A}).fit() for unit in (1, 100)]
    for data in (None, HERD.records):
        assert_allclose(*(fit.predict_interval(data, groups="new").se for fit in fits), rtol=1e-3)


def test_pairs_within(results):
    fit, post = results
    table = fit.marginal_means(["a", "b"]).pairs(within="b")
    assert_allclose(table.loc[True], fit.marginal_means("a", at={"b": True}).pairs())
    means = post.marginal_means(["a", "b"])
    assert_allclose(means.pairs(within="b")["mean"][False, "0 - 1"], -post["beta[a[T.1]]"].mean())
    assert_allclose(means.draws[..., 0], post["beta[Intercept]"])
    assert "97.5%" in str(means)
    with pytest.raises(TypeError, match=r"hb\.compare"):
        fit.anova(fit)


def test_posterior_shares_of_variance():
    post = hb.MixedModel("Reaction ~ Days + (1 | Subject)", SLEEP).sample(100, rng=1)
    fixed, between, within = (
        post["beta[Days]"] ** 2 * SLEEP.Days.var(),
        post["sd_Subject"][..., 0] ** 2,
        post["sigma"] ** 2,
    )
    assert_allclose(post.icc()["mean"], np.mean(between / (between + within)))
    assert_allclose(post.r2()["mean"]["marginal"], np.mean(fixed / (fixed + between + within)))


def test_sires_are_ranked_with_their_families():
    fit, parents = animal_model("cbind(milk, fat)").fit(), HERD.pedigree.to_frame().astype("Int64").set_index("id")
    everyone, sires = fit.breeding_values(effect="fat"), fit.breeding_values(effect="fat", among="sires")
    assert dict(sires.offspring) == dict(parents.sire.value_counts())
    assert list(sires["rank"]) == list(range(1, len(sires) + 1))
    assert_allclose(sires.value, everyone.value[sires.index])
    assert list(everyone.dam[parents.index].fillna(0)) == list(parents.dam.fillna(0))
    assert_allclose(everyone.inbreeding[parents.index], HERD.pedigree.inbreeding)
    with pytest.raises(ValueError, match="effect='fat'"):
        fit.breeding_values("fat")


def test_a_posteriors_reliability_does_not_fall_with_the_size_of_the_value():
    post, records = animal_model().sample(100, rng=1), HERD.records
    genetic, residual = (np.mean(post[name] ** 2) for name in ("sd_animal", "sigma"))
    A, ids = HERD.pedigree.relationship().to_numpy(), HERD.pedigree.ids.astype(int)
    Z, X = np.eye(len(A))[ids.get_indexer(records.animal)], pd.get_dummies(records.diet).to_numpy(float)
    W = np.linalg.inv(genetic * Z @ A @ Z.T + residual * np.eye(len(Z)))
    P = W - W @ X @ np.linalg.solve(X.T @ W @ X, X.T @ W)
    want = genetic * np.diag(A @ Z.T @ P @ Z @ A) / np.diag(A)
    assert_allclose(post.breeding_values().reliability[ids], want, atol=1e-8)
    assert animal_model("cbind(milk, fat)").sample(20, warmup=20, rng=1).breeding_values().reliability.max() > 0


def test_a_forest_of_any_variable(results):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    h = hb.Hierarchy()
    h.add("theta", hb.Normal([3, 1, 2], 0.1))
    ax = hb.plots.forest(post := h.sample(100, rng=1), "theta", ax=figure.subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["theta[1]", "theta[2]", "theta[0]"]
    assert_allclose(ax.lines[0].get_xdata(), np.sort(post.mean("theta")))
    with pytest.raises(TypeError, match="of a mixed model"):
        hb.plots.qq(post)


def test_reliabilities_from_draws_agree_with_those_of_blup():
    options = {"relations": {"animal": HERD.pedigree}, "priors": {"sd_animal": hb.Uniform(1.5, 5)}}
    normal = hb.MixedModel("milk ~ (1 | animal) + (1 | herd)", HERD.records, **options)
    options["priors"] = options["priors"] | {"df": hb.Uniform(500, 600)}
    nearly = hb.MixedModel(normal.formula, HERD.records, family="student_t", **options)
    want, found = (model.sample(500, rng=1).breeding_values() for model in (normal, nearly))
    extreme = want.value.abs().nlargest(10).index
    assert abs((found.reliability - want.reliability)[extreme].mean()) < 0.06
