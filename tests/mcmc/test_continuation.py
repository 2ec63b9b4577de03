"""A chain's draws depend on its seed alone: not on breaks, nor on where it runs."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hbcore as hb
from hbcore._native.mme.layout import lay_out
from hbcore.mixed.form import loadings
from tests.catalogue import MIXED, SAMPLERS, assert_same_draws, many_levels

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
SHORT = {"chains": 2, "warmup": 30, "rng": 1}


def check_continuation(sample, **options):
    assert_same_draws(sample(3, **options).extend(1).extend(8), sample(12, **options))


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("options", [{"warmup": 160}, {"warmup": 0, "thin": 2}], ids=["warm", "cold"])
def test_extended_chains_are_those_of_an_unbroken_run(name, options):
    check_continuation(SAMPLERS[name], **SHORT | options | {"chains": 1})


@pytest.mark.parametrize(
    "name", ["crossed", "binomial", "student", "skewed effects", "heavy counts", "traits", "serial", "lasso"]
)
def test_so_are_chains_in_several_blocks(name, monkeypatch):
    def plan(form, pool):
        return [(lay_out(form.gram, [f], pool), 1, 20) for f in range(len(form.groups))]

    monkeypatch.setattr("hbcore.mixed.sampling.plan_blocks", plan)
    monkeypatch.setattr("hbcore.mixed.engines.structured._joint_block", lambda *_: -(name == "serial"))
    check_continuation(SAMPLERS[name], **SHORT)


def test_so_are_chains_with_a_surrogate():
    check_continuation(many_levels().sample, chains=1, rng=1)


@pytest.mark.parametrize("name", ["crossed", "genomic"])
def test_latent_draws_stay_lined_up_as_memory_runs_short(name):
    model = MIXED[name]()
    whole = model.sample(100, **SHORT)
    latent = [name for name in whole if name.startswith("u_")]
    post = model.sample(8, latent_memory=10 * sum(whole[u][:, 0].nbytes for u in latent), **SHORT)
    thinnings = []
    for more in (9, 1, 1, 81):
        post = post.extend(more)
        thinnings.append(step := post.thinning(latent[0]))
        for u in latent:
            kept = whole[u][:, : post.settings["draws"]]
            assert_allclose(post[u], kept[:, ::step], atol=1e-12)
            assert_allclose(post.mean(u), kept.mean(axis=(0, 1)), atol=1e-12)
            if name == "crossed":
                assert_allclose(post.sd(u), kept.std(axis=(0, 1), ddof=1))
    assert thinnings == [2, 2, 2, 10]


def test_extending_leaves_the_first_posterior_as_it_was():
    post = SAMPLERS["student"](5, **SHORT)
    assert_same_draws(post.extend(4), post.extend(4, threads=1))
    assert_same_draws(post, SAMPLERS["student"](5, **SHORT))


def test_what_cannot_go_on_is_refused():
    post = SAMPLERS["crossed"](5, **SHORT)
    with pytest.raises(TypeError, match="no option 'rng'"):
        post.extend(5, rng=2)
    with pytest.raises(ValueError, match="draws must be at least 1"):
        post.extend(0)
    with pytest.raises(ValueError, match="without a sampler"):
        hb.Posterior(post._run).extend(5)


@pytest.mark.parametrize("change", ["version", "length", "values"])
def test_new_chains_take_over_from_those_of_another_sampler(change):
    post = SAMPLERS["student"](300, **SHORT | {"warmup": 100})
    run = replace(post._run, version="0.0")
    if change != "version":
        states = [state[:-1] if change == "length" else np.full_like(state, -1) for state in run.bookmark.states]
        run = replace(post._run, bookmark=replace(run.bookmark, states=states))
    with pytest.warns(UserWarning, match="new ones warm up and take over"):
        longer = post._source.posterior(run).extend(100)
    longer = longer.extend(200)
    old, new = np.split(longer["sigma"], 2, axis=1)
    assert_array_equal(old, post["sigma"])
    assert not np.isin(new, old).any()
    assert abs(new.mean() - old.mean()) < 5 * np.hypot(hb.mcse(old), hb.mcse(new))
    assert longer._run.total("recorded") == 2 * 600
    assert_allclose(longer.row_weights, post.row_weights, atol=0.25)


@pytest.mark.parametrize("name", SAMPLERS)
def test_posteriors_pickle_with_their_samplers(name):
    post = SAMPLERS[name](4, **SHORT)
    assert_same_draws(pickle.loads(pickle.dumps(post)).extend(4), post.extend(4))


def test_a_function_that_does_not_pickle_is_left_behind():
    post = hb.metropolis(lambda x: -(x**2), 0.0, draws=5, **SHORT)
    copied = pickle.loads(pickle.dumps(post))
    assert_array_equal(copied["x"], post["x"])
    with pytest.raises(ValueError, match="needs your function 'log_density'"):
        copied.extend(5)


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("name", SAMPLERS)
def test_other_processes_make_the_same_draws(name, processes):
    post = SAMPLERS[name](4, executor=processes, **SHORT).extend(4, executor=processes)
    assert_same_draws(post, SAMPLERS[name](8, **SHORT))


def test_threads_and_a_cluster_make_the_same_draws(dask_client, dying_executor):
    options = SHORT | {"chains": 4, "latent_memory": 4000}
    expected = SAMPLERS["student"](20, **options)
    with ThreadPoolExecutor(3) as threads:
        for executor in (threads, dask_client, dask_client.get_executor(), dying_executor):
            found = SAMPLERS["student"](20, executor=executor, **options)
            assert_same_draws(found, expected)
            assert_array_equal(found.sd("u_g"), expected.sd("u_g"))


@pytest.fixture
def other_eigenvectors(monkeypatch):
    """From the call on, dense relations get a basis as valid as the usual one, as they may on another machine."""

    def orient(*arguments):
        turned, reached = loadings.orient(*arguments)
        return turned * (-1) ** np.arange(turned.shape[1]), reached

    return lambda: monkeypatch.setattr("hbcore.mixed.form.related.orient", orient)


def test_a_worker_keeps_the_basis_of_a_dense_relation(other_eigenvectors):
    model = MIXED["genomic"]()
    fit, post = model.fit(), model.sample(8, **SHORT)
    sent = pickle.dumps((model, fit))
    other_eigenvectors()
    model, received = pickle.loads(sent)
    assert_same_draws(model.sample(8, **SHORT), post)
    assert_allclose(received.random["animal"], fit.random["animal"])


def test_a_checkpoint_in_another_basis_is_not_taken_up(other_eigenvectors, tmp_path):
    SAMPLERS["genomic"](8, **SHORT).save(tmp_path / "post.hb")
    other_eigenvectors()
    with pytest.warns(UserWarning, match="new ones warm up and take over"):
        assert hb.load(tmp_path / "post.hb").extend(4)["sigma"].shape == (2, 12)
