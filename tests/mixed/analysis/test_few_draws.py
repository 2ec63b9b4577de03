"""Whatever comes from thinned effects, or from short chains, is as good as if there were draws enough."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from hbcore.mcmc.quantiles import sorted_quantiles

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning", "ignore:Estimated shape parameter")
N_LEVELS = 2000


@pytest.fixture(scope="module")
def truth():
    """Levels with one row to eight."""
    generator = np.random.default_rng(0)
    u, g = generator.normal(size=N_LEVELS), np.repeat(np.arange(N_LEVELS), 2 ** (np.arange(N_LEVELS) % 4))
    return u, hb.MixedModel("y ~ 1 + (1 | g)", {"y": u[g] + generator.normal(size=len(g)), "g": g})


def assert_covers(lower, values, upper):
    assert np.mean((lower <= values) & (values <= upper)) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("can_repeat", [True, False])
@pytest.mark.parametrize(("draws", "kept"), [(150, 1), (150, 8), (150, 75), (150, 150), (10, 1), (5, 5), (30, 30)])
def test_intervals_and_ranks_keep_their_coverage(truth, draws, kept, can_repeat, monkeypatch):
    u, model = truth
    post = model.sample(draws, warmup=100, rng=1, latent_memory=32 * N_LEVELS * kept)
    if not can_repeat:
        monkeypatch.setattr("hbcore.mcmc.chains.available_memory", lambda: 0)
    table, summary = post.ranking().sort_index(), post.summary("u_g")
    assert_covers(table.lower, u, table.upper)
    assert_covers(table.rank_lower, stats.rankdata(-u), table.rank_upper)
    assert_covers(summary["2.5%"], u, summary["97.5%"])
    means = post.predict_interval({"g": np.arange(N_LEVELS)}, rng=1)
    assert_covers(means.lower, u, means.upper)


def test_normal_effects_are_ranked_from_their_moments_alone(truth, monkeypatch):
    monkeypatch.setattr("hbcore.mcmc.posterior.repeat_chains", None)
    full, thinned = (truth[1].sample(500, rng=1, latent_memory=m).ranking().sort_index() for m in (1e9, 1))
    assert np.std((thinned.upper - full.upper) / full.se) < 0.08
    assert np.std((thinned.rank_upper - full.rank_upper) / (full.rank_upper - full.rank_lower)) < 0.04


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_every_derived_figure_is_that_of_the_unthinned_chains(family, tmp_path):
    generator, g = np.random.default_rng(1), np.arange(120) % 12
    y = generator.random(120) < special.expit(2 * generator.normal(size=12)[g])
    model = hb.MixedModel("y ~ 1 + (1 | g)", {"y": y * 1.0, "g": g}, family=family, priors={"beta": hb.Normal(0, 2)})
    full, thinned = (model.sample(250, rng=1, latent_memory=memory) for memory in (1e9, 1))
    size = len(pickle.dumps(thinned))
    thinned.save(tmp_path / "thinned.hb")
    for ask in [
        lambda post: post.ranking(),
        lambda post: post.summary("u_g").iloc[:, :5],
        lambda post: post.predict(),
        lambda post: post.predict_interval(kind="observation", rng=1),
        lambda post: post.predictive_check(rng=1),
        lambda post: post.residuals("pearson"),
        lambda post: post.loo().loo_i,
        lambda post: post.log_evidence(rng=1).value,
    ]:
        assert_allclose(ask(thinned), ask(full), atol=1e-9)
    assert_allclose(hb.load(tmp_path / "thinned.hb").ranking(), full.ranking(), atol=1e-9)
    assert thinned["u_g"].shape[1] == 1
    assert len(pickle.dumps(thinned)) < 1.5 * size


def test_the_errors_of_a_dense_relation_do_not_rest_on_a_few_draws():
    generator = np.random.default_rng(1)
    markers = generator.integers(3, size=(40, 100))
    data = {"y": markers @ generator.normal(size=100), "id": np.arange(40)}
    model = hb.MixedModel("y ~ (1 | id)", data, relations={"id": hb.GenomicRelationship(markers, ids=range(40))})
    full, thinned = (model.sample(250, rng=1, latent_memory=memory) for memory in (1e9, 1))
    assert_allclose(thinned.breeding_values(), full.breeding_values(), atol=1e-8)


def test_loo_is_refused_if_more_draws_cannot_be_had(truth, monkeypatch):
    monkeypatch.setattr("hbcore.mcmc.chains.available_memory", lambda: 0)
    with pytest.raises(ValueError, match="raise latent_memory"):
        truth[1].sample(50, warmup=50, rng=1, latent_memory=1).loo()


@pytest.mark.parametrize("n", [2, 4, 20, 39, 100, 999])
def test_quantiles_of_few_draws_cover_a_further_one(n):
    draws = np.sort(np.random.default_rng(n).normal(size=(200_000 // n, n)))
    lower, upper = sorted_quantiles(draws, [0.025, 0.975], unbounded=True)
    assert np.mean(special.ndtr(upper) - special.ndtr(lower)) == pytest.approx(0.95, abs=0.006)


def test_a_fits_far_limits_have_draws_enough():
    generator = np.random.default_rng(1)
    fit = hb.MixedModel("y ~ 1", {"y": generator.poisson(400, 10_000)}, family="poisson").fit()
    limits = fit.predict_interval({"x": np.zeros(5)}, kind="observation", level=0.999, rng=1)
    assert_allclose(limits.upper, stats.poisson(np.exp(fit.fixed.iloc[0])).ppf(0.9995), atol=2)
