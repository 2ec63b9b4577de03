import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import hbcore as hb

SLEEP = "Reaction ~ Days + (Days | Subject)"


def test_coordinates_are_named_and_thinned_draws_line_up():
    data = hb.datasets.sleepstudy()
    data.loc[3, "Reaction"] = np.nan
    post = hb.MixedModel(SLEEP, data).sample(rng=1, latent_memory=4e5)
    step, found = post.thinning("u_Subject"), post.to_arviz(log_likelihood=True)
    assert step > 1
    assert_array_equal(found.posterior["beta"].sel(coefficient="Days"), post["beta"][:, ::step, 1])
    second = found.posterior["u_Subject"].sel(Subject=post.labels("u_Subject")[0][1], Subject_effect="Days")
    assert_array_equal(second, post["u_Subject"][:, :, 1, 1])
    want = stats.norm(post.overall_effects()[..., 4], post["sigma"][:, ::step]).logpdf(data.Reaction[4])
    assert_allclose(found.log_likelihood["Reaction"].sel(row=4), want)
    assert_array_equal(post.to_arviz("sigma").posterior["sigma"], post["sigma"])


def test_any_posterior_converts():
    post = hb.metropolis(lambda x: -x @ x / 2, np.zeros(2), rng=1)
    assert_array_equal(post.to_arviz().posterior["x"], post["x"])
    with pytest.raises(TypeError, match="pointwise"):
        post.to_arviz(log_likelihood=True)


def test_loo_matches_exact_leave_one_out():
    """With beta and u integrated out, p(y_i | the rest) is a ratio of integrals over the two sds."""
    generator, g = np.random.default_rng(1), np.arange(48) % 6
    y = generator.normal(size=6)[g] + generator.normal(size=48)
    priors = {"beta": hb.Normal(0, 2), "sigma": hb.HalfNormal(2), "sd_g": hb.HalfNormal(2)}
    loo = hb.MixedModel("y ~ (1 | g)", {"y": y, "g": g}, priors=priors).sample(4000, rng=1).loo()
    sigma, sd = (axis.ravel() for axis in np.meshgrid(np.linspace(0.4, 2, 25), np.arange(0.05, 6, 0.1)))
    V = 4 + sd[:, None, None] ** 2 * (g[:, None] == g) + sigma[:, None, None] ** 2 * np.eye(48)
    P = np.linalg.inv(V)
    joint = -(np.linalg.slogdet(V)[1] + P @ y @ y) / 2 - (sigma**2 + sd**2) / 8
    diagonal = P.diagonal(axis1=1, axis2=2)
    each = stats.norm(0, diagonal**-0.5).logpdf(P @ y / diagonal)
    exact = special.logsumexp(joint) - special.logsumexp(joint[:, None] - each, axis=0)
    found = np.asarray(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i)
    assert_allclose(found, exact, atol=0.06)
    assert found.sum() == pytest.approx(exact.sum(), abs=0.2)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_posteriors_compare():
    data = hb.datasets.sleepstudy()
    plain, full = (hb.MixedModel(f, data).sample(500, rng=1) for f in ("Reaction ~ Days", SLEEP))
    assert list(hb.compare(plain=plain, full=full).index) == ["full", "plain"]
    with pytest.raises(ValueError, match="different rows"):
        hb.compare(full, hb.MixedModel(SLEEP, data[1:]).sample(500, rng=1))
    with pytest.raises(TypeError, match="two or more"):
        hb.compare(full, hb.MixedModel(SLEEP, data).fit())


def test_a_missing_extra_is_named(monkeypatch):
    post = hb.MixedModel(SLEEP, hb.datasets.sleepstudy()).sample(rng=1)
    monkeypatch.setitem(sys.modules, "arviz", None)
    for method in post.loo, post.to_arviz:
        with pytest.raises(ImportError, match='pip install "arviz'):
            method()


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_the_figures_are_unrounded_and_named_alike_under_any_arviz():
    """ArviZ 1.x smooths one weight fewer than 0.x and the paper do, and so agrees less closely."""
    import arviz

    data = hb.datasets.sleepstudy()
    formulas = {"full": SLEEP, "plain": "Reaction ~ Days + (1 | Subject)"}
    posts = {name: hb.MixedModel(formula, data).sample(500, rng=1) for name, formula in formulas.items()}
    ours, is_old = {name: post.loo() for name, post in posts.items()}, arviz.__version__.startswith("0.")
    loo, theirs = ours["full"], arviz.loo(posts["full"].to_arviz(log_likelihood=True), pointwise=True)
    steady = posts["full"].log_likelihood().var(axis=(0, 1)) < 0.1  # the rest have their effects integrated out
    want = theirs.loo_i if is_old else theirs.elpd_i
    assert_allclose(loo.loo_i[steady], want[steady], atol=1e-9 if is_old else 0.03)
    assert_allclose(loo.pareto_k[steady], theirs.pareto_k[steady], atol=1e-9 if is_old else 0.1)
    assert (loo.elpd, loo.p) == (loo.elpd_loo, loo.p_loo)
    assert f"{loo.elpd:.2f}" in str(loo)
    table, peer = hb.compare(posts), arviz.compare(ours, **({} if is_old else {"round_to": "none"}))
    assert list(table) == ["rank", "elpd_loo", "p_loo", "elpd_diff", "weight", "se", "dse", "warning", "scale"]
    assert table.elpd_loo["full"] == loo.elpd == loo.elpd_i.values.sum()
    assert table.elpd_diff["plain"] == pytest.approx(loo.elpd - ours["plain"].elpd)
    assert_allclose(table[["weight", "se", "dse"]], peer[["weight", "se", "dse"]].astype(float), atol=2e-3)


def test_loo_of_rows_whose_likelihood_takes_one_value_or_two():
    h = hb.Hierarchy()
    h.observe("fixed", hb.Normal(0, 1), [0.5])
    h.observe("y", hb.Normal(h.add("mu", hb.Normal(0, 1)) > 0, 1), [0.2])
    loo = h.sample(rng=1).loo()
    assert_allclose(loo.loo_i, np.log([stats.norm.pdf(0.5), stats.norm.pdf([0.2, 0.8]).mean()]), atol=0.02)
    assert not loo.warning
