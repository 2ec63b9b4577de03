import ctypes
import itertools
import pickle

import numpy as np
import pytest
from scipy import LowLevelCallable, special, stats

import hbcore as hb
from tests.oracles.calibration import assert_means


def log_gamma_kernel(x):
    return 2 * np.log(x) - 2 * x if x > 0 else -np.inf


def test_the_random_walk_learns_scales_and_correlations():
    scales = np.array([1e-4, 1, 1e4])
    precision = np.linalg.inv(0.98 + 0.02 * np.eye(3))
    post = hb.metropolis(lambda x: -0.5 * (x / scales - 5) @ precision @ (x / scales - 5), np.zeros(3), rng=1)
    z = post["x"] / scales - 5
    assert_means({"z": z, "square": z**2}, {"z": 0, "square": 1}, fewest_effective=1000)
    found = post.log_evidence(rng=1)
    assert abs(found.value - (1.5 * np.log(2 * np.pi) - 0.5 * np.linalg.slogdet(precision)[1])) < 4 * found.se < 0.03
    assert np.array_equal(pickle.loads(pickle.dumps(post))["x"], post["x"])


@pytest.mark.parametrize(
    "proposal",
    [
        None,
        hb.Exponential(0.5),
        stats.expon(0, 2),
        lambda x: hb.LogNormal(np.log(x), 1.0),
        (lambda x, rng: x * np.exp(rng.normal()), lambda to, origin: -np.log(to) - np.log(to / origin) ** 2 / 2),
        (lambda x, rng: x + rng.normal(0, 2), None),
    ],
)
def test_any_proposal_is_corrected(proposal):
    post = hb.metropolis(log_gamma_kernel, 1.0, proposal=proposal, warmup=200, chains=2, draws=1500, rng=1)
    assert_means({"x": post["x"], "log": np.log(post["x"])}, {"x": 1.5, "log": special.digamma(3) - np.log(2)})


def test_a_compiled_density_gets_its_data():
    @ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int, ctypes.POINTER(ctypes.c_double), ctypes.c_void_p)
    def density(n, x, data):
        return -0.5 * sum((x[i] - ctypes.c_double.from_address(data).value) ** 2 for i in range(n))

    centre = ctypes.c_double(3)
    compiled = LowLevelCallable(density, ctypes.cast(ctypes.pointer(centre), ctypes.c_void_p))
    assert_means(hb.metropolis(compiled, [0, 0], rng=1, threads=1), {"x": 3})
    with pytest.raises(TypeError, match="must be 'double"):
        hb.metropolis(LowLevelCallable(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(abs)), 0)


def test_data_augmentation_for_genetic_linkage():
    steps = {
        "z": lambda state, rng: rng.binomial(125, state["theta"] / (2 + state["theta"])),
        "theta": lambda state, rng: rng.beta(state["z"] + 35, 39),
    }
    post, theta = hb.gibbs(steps, {"z": 0, "theta": 0.5}, rng=1), np.linspace(0, 1, 2001)
    assert_means(post, {"theta": np.average(theta, weights=(2 + theta) ** 125 * (1 - theta) ** 38 * theta**34)})
    assert np.array_equal(post["z"], hb.gibbs(steps, {"z": 0, "theta": 0.5}, rng=1)["z"])
    with pytest.raises(TypeError, match="without a joint density"):
        post.log_evidence()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: hb.metropolis(lambda x: np.nan, 0), ValueError, "nan at start"),
        (lambda: hb.metropolis(lambda x: 0 if x == 0 else {}["mine"], 0), KeyError, "mine"),
        (lambda: hb.metropolis(lambda x: -x * x, [0, 1]), TypeError, "one number"),
        (lambda: hb.metropolis(abs, np.inf), ValueError, "start must be finite"),
        (lambda: hb.metropolis(abs, 0, proposal=1), TypeError, "proposal must be"),
        (lambda: hb.gibbs({"a": lambda state, rng: [1, 2]}, {"a": 0}), ValueError, "step for a returned shape"),
        (lambda: hb.gibbs({"a": lambda state, rng: np.nan}, {"a": 0}), ValueError, "step for a returned nan"),
        (lambda: hb.gibbs({"a": abs}, {"b": 0}), ValueError, "only one has a, b"),
        (lambda: hb.bridge_sampling(np.ones((2, 50, 1)), abs), ValueError, "never changes"),
    ],
)
def test_mistakes_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_bridge_s_error_covers_the_truth():
    """Log-gamma draws are skewed, and repeating each makes them autocorrelated."""
    rng, shapes = np.random.default_rng(0), np.array([0.7, 2, 5])

    def score():
        draws = np.log(rng.gamma(shapes, size=(2, 200, 3))).repeat(2, axis=1)
        found = hb.bridge_sampling(draws, lambda x: (shapes * x - np.exp(x)).sum(axis=1), rng=rng)
        return (found.value - special.gammaln(shapes).sum()) / found.se

    scores = np.array([score() for _ in range(60)])
    assert abs(scores.mean()) < 0.45
    assert 0.5 < scores.std() < 1.2


def test_the_bridge_gives_the_evidence_of_a_mixed_model():
    """The effects are integrated out densely, a subject at a time. Importance sampling gives -894.3246, to 0.003."""
    table, half = hb.datasets.sleepstudy(), hb.HalfNormal(50)
    priors = {"beta": hb.Normal(0, 500), "sigma": half, "sd_Subject": half, "corr_Subject": hb.LKJ(2)}
    post = hb.MixedModel("Reaction ~ Days + (Days | Subject)", table, priors=priors).sample(rng=1)
    y, Z = table.pivot(index="Subject", columns="Days", values="Reaction").to_numpy(), np.vander(np.arange(10), 2, True)

    def log_joint(x):
        beta, sd, r = x[:, :2], np.exp(x[:, 2:5]), np.tanh(x[:, 5])
        G = (np.eye(2) + r[:, None, None] * (1 - np.eye(2))) * sd[:, :2, None] * sd[:, None, :2]
        dist = hb.MultivariateNormal(beta @ Z.T, Z @ G @ Z.T + sd[:, 2, None, None] ** 2 * np.eye(10))
        of_scales = (half.logpdf(sd) + np.log(sd)).sum(1) + np.log(0.75 * (1 - r**2) ** 2)
        return dist.logpdf(y[:, None]).sum(0) + stats.norm.logpdf(beta, 0, 500).sum(1) + of_scales

    scales = np.log(np.dstack([post["sd_Subject"], post["sigma"]]))
    draws = np.dstack([post["beta"], scales, np.arctanh(post["corr_Subject"][..., 0, 1])])
    found = hb.bridge_sampling(draws, log_joint, rng=1)
    assert abs(found.value + 894.3246) < 4 * np.hypot(found.se, 0.003) < 0.04


@pytest.mark.parametrize("calls", [0, 50])
def test_the_users_exception_arrives_unchanged(calls):
    error = KeyError("mine")

    def failing():
        count = itertools.count()

        def function(*arguments):
            if next(count) >= calls:
                raise error
            return 0.0

        return function

    for sample in lambda: hb.metropolis(failing(), 0.0), lambda: hb.gibbs({"a": failing()}, {"a": 0.0}):
        with pytest.raises(KeyError) as caught:
            sample()
        assert caught.value is error
