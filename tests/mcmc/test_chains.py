import _thread
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import hbcore as hb
from hbcore.mcmc import Posterior, Variable, drive, run_chains
from hbcore.mcmc.posterior import PlainSource
from tests.oracles.calibration import assert_means

pytestmark = pytest.mark.filterwarnings("error::hbcore.ConvergenceWarning")
PARAMETERS = [Variable("x"), Variable("steps", constant=np.True_)]  # the count is kept out of the check
LATENT = [Variable("u", (2, 3), latent=True), Variable("v", latent=True)]


@pytest.fixture(scope="module")
def toy(compile_pyx):
    return compile_pyx(Path(__file__).with_name("toy_sampler.pyx")).Autoregression


@pytest.fixture
def sample(toy):
    def run(sampler=(), variables=PARAMETERS + LATENT, **options):
        n_latent = sum(variable.size for variable in variables if variable.latent)
        options = {"draws": 500, "warmup": 10, "chains": 4, "rng": 1} | options
        return run_chains(PlainSource(lambda stream: toy(stream, n_latent, **dict(sampler)), variables), **options)

    return run


@pytest.fixture
def ctrl_c():
    """A hook that presses Ctrl-C, and then stays in its step until the test is over."""
    release = threading.Event()

    def hook():
        _thread.interrupt_main()
        hook.returned = release.wait(10) or True

    hook.returned = False
    yield hook
    release.set()


def test_warmup_and_thinning_count_steps_exactly(toy):
    samplers = []

    def make(stream):
        samplers.append(toy(stream))
        return samplers[-1]

    post = run_chains(PlainSource(make, PARAMETERS), draws=200, warmup=7, thin=3, chains=3, rng=1)
    assert_array_equal(post["steps"], np.tile(7 + 3 * np.arange(1, 201), (3, 1)))
    assert [sampler.adaptations for sampler in samplers] == [7, 7, 7]
    assert post.settings == {"chains": 3, "draws": 200, "warmup": 7, "thin": 3, "rng": 1}
    assert post.complete
    assert post.version == hb.__version__


def test_variables_take_their_places_in_record_order(sample):
    post = sample(variables=[LATENT[0], PARAMETERS[0], LATENT[1], PARAMETERS[1]])
    assert_array_equal(post["u"], post["x"][..., None, None] * [[1, 2, 3], [4, 5, 6]])
    assert_array_equal(post["v"], 7 * post["x"])


def test_draws_depend_on_rng_alone(sample, monkeypatch):
    first = sample(threads=1)["x"]
    monkeypatch.setattr(drive, "_SLICE_SECONDS", 0)  # chains change threads at every step
    assert_array_equal(sample(threads=3, rng=np.random.default_rng(1))["x"], first)
    assert_array_equal(sample(chains=2)["x"], first[:2])
    assert len(np.unique([first, sample(rng=2)["x"]])) == 2 * first.size


def test_a_seed_sequence_gives_the_same_draws_every_time(sample):
    seed = np.random.SeedSequence(1).spawn(1)[0]
    assert_array_equal(sample(rng=seed)["x"], sample(rng=seed)["x"])


def test_a_correlated_chain_has_its_known_moments_and_ess(sample):
    post = sample({"rho": 0.8}, draws=20_000)
    assert_means({"x": post["x"], "square": post["x"] ** 2}, {"x": 0, "square": 1})
    assert post.summary().loc["x", "ess_bulk"] == pytest.approx(80_000 / 9, rel=0.2)


def test_thinned_latent_draws_line_up_and_their_moments_cover_every_draw(sample):
    full = sample({"offset": 1e9})
    thinned = sample({"offset": 1e9}, latent_memory=8 * 4 * 7 * 80)
    assert (full.thinning("u"), thinned.thinning("u"), thinned.thinning("x")) == (1, 7, 1)
    for name in "uv":
        assert_array_equal(thinned[name], full[name][:, ::7])
        centred = full[name] - 1e9
        assert_allclose(thinned.mean(name) - 1e9, centred.mean(axis=(0, 1)), atol=1e-5)
        assert_allclose(thinned.sd(name), centred.std(axis=(0, 1), ddof=1), rtol=1e-6)
    assert_allclose(thinned.summary(["u", "v"])["sd"], full.summary(["u", "v"])["sd"], rtol=1e-6)
    assert "one draw in 7 kept" in str(thinned)
    assert sample(latent_memory=1)["u"].shape == (4, 1, 2, 3)


def test_memory_stays_near_the_budget(sample):
    sample()
    tracemalloc.start()
    post = sample(variables=[*PARAMETERS, Variable("u", (5000,), latent=True)], latent_memory=40e6)
    post.mean("u"), post.sd("u"), post.summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert post["u"].nbytes == 40e6
    assert peak < 75e6  # less than a second copy, with room for importing pandas


def test_draws_that_cannot_fit_are_refused_before_any_sampler_is_made():
    with pytest.raises(MemoryError, match=r"would take 64 PB.*fewer draws"):
        run_chains(PlainSource(None, PARAMETERS), draws=10**15, warmup=0, chains=4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("draws", 0), ("draws", 1e3), ("warmup", -1), ("warmup", 10**30), ("chains", 0), ("chains", 10**7)],
        *[("thin", 0), ("threads", 0), ("rng", "seed"), ("progress", "yes"), ("latent_memory", np.nan)],
    ],
)
def test_bad_arguments_are_named(sample, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        sample(**{name: value})


def test_variables_must_match_the_sampler(sample):
    with pytest.raises(ValueError, match="records 2 parameters"):
        sample(variables=PARAMETERS[:1])
    with pytest.raises(ValueError, match="named x"):
        sample(variables=[Variable("x"), Variable("x")])


def test_a_samplers_exception_arrives_unchanged_and_stops_the_others(sample):
    error = ZeroDivisionError("mine")

    def fail():
        raise error

    with pytest.raises(ZeroDivisionError) as caught:
        sample({"hook": fail, "hook_at": 5}, warmup=10**15)
    assert caught.value is error


def test_steps_see_one_blas_thread(sample):
    seen = []
    with threadpool_limits(2, "blas"):  # `make test` starts with one
        sample({"hook": lambda: seen.append(threadpool_info()), "hook_at": 0}, chains=1)
    assert all(library["num_threads"] == 1 for library in seen[0] if library["user_api"] == "blas")


def test_ctrl_c_in_a_slow_step_keeps_the_draws_so_far(sample, ctrl_c, monkeypatch):
    whole = sample()
    monkeypatch.setattr(drive, "_SLICE_SECONDS", 0)
    with pytest.warns(hb.ConvergenceWarning, match="interrupted after 100 of 500 draws"):
        post = sample({"hook": ctrl_c, "hook_at": 110}, threads=1, latent_memory=8 * 4 * 7 * 80)
    assert not ctrl_c.returned
    assert not post.complete
    assert "Incomplete" in str(post)
    assert_array_equal(post["x"], whole["x"][:, :100])
    assert_array_equal(post["u"], whole["u"][:, :100:7])
    assert_allclose(post.mean("u"), whole["u"][:, :100].mean(axis=(0, 1)))


def test_ctrl_c_drops_chains_that_have_no_draws(sample, ctrl_c, monkeypatch):
    monkeypatch.setattr(drive, "_SLICE_SECONDS", 100)
    with pytest.warns(hb.ConvergenceWarning, match="interrupted"):
        post = sample({"hook": ctrl_c, "hook_at": 11}, threads=1)
    assert post["u"].shape == (1, 1, 2, 3)
    assert "1 chain of 1 draw," in str(post)


def test_ctrl_c_before_any_draw_propagates(sample, ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        sample({"hook": ctrl_c, "hook_at": 3}, threads=1)


def test_ctrl_c_during_the_check_keeps_the_draws(sample, monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(Posterior, "unmixed", interrupted)
    with pytest.warns(hb.ConvergenceWarning, match="check of their mixing was interrupted"):
        assert sample().complete


def test_unmixed_chains_are_named_at_the_callers_line(sample):
    with pytest.warns(hb.ConvergenceWarning, match="not mixed for x:") as caught:
        sample({"rho": 0.999})
    assert caught[0].filename == __file__


def test_progress_shows_when_asked_for_or_once_the_run_is_long(sample, capsys, monkeypatch):
    sample()
    assert capsys.readouterr().err == ""
    sample(progress=True)
    assert "2040/2040" in capsys.readouterr().err
    monkeypatch.setattr(drive, "_QUIET_SECONDS", 0)
    sample(progress=False)
    assert capsys.readouterr().err == ""
    sample()
    assert "2040/2040" in capsys.readouterr().err


def test_a_model_can_return_its_own_subclass(toy):
    class Mine(Posterior):
        def _header(self):
            return super()._header().line("Formula: y ~ x")

    class MySource(PlainSource):
        def posterior(self, run):
            return Mine(run, self)

    assert str(run_chains(MySource(toy, PARAMETERS), 500, 10, rng=1)).startswith(
        "Posterior\nFormula: y ~ x\n\n4 chains of 500 draws"
    )
