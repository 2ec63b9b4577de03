"""The statistical checks that other tests rely on must themselves be able to fail."""

import numpy as np
import pytest

from tests.oracles.calibration import assert_calibrated, assert_means


def normal_model(bias=0.0, widen=1.0, size=3):
    """x ~ N(0, 1) and y ~ N(x, 1), with a fault, if any, in the last entry alone."""

    def replicate(rng):
        x = rng.normal(size=size)
        y = rng.normal(x)
        noise = rng.normal(size=(2, 40, size))
        noise[..., -1] = bias + widen * noise[..., -1]
        return {"x": x}, {"x": y / 2 + noise / np.sqrt(2)}

    return replicate


def test_an_exact_sampler_passes_on_many_quantities():
    assert_calibrated(normal_model(size=60))


def test_ties_in_discrete_quantities_pass():
    assert_calibrated(lambda rng: ({"k": rng.poisson(0.5)}, {"k": rng.poisson(0.5, (1, 40))}))


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"bias": 0.5}, "high"), ({"bias": -0.5}, "low"), ({"widen": 1.5}, "wide"), ({"widen": 0.6}, "narrow")],
)
def test_a_faulty_sampler_is_caught_and_described(fault, message):
    with pytest.raises(AssertionError, match=rf"x\[2\]: draws too {message}"):
        assert_calibrated(normal_model(**fault))


def test_means_are_held_to_their_monte_carlo_error():
    draws = {"x": np.random.default_rng(0).normal(size=(4, 2500, 50))}  # MCSE 0.01
    assert_means(draws, {"x": 0})
    assert_means(draws, {"x": 0.08}, exact_error={"x": 0.05})
    with pytest.raises(AssertionError, match="the mean of x"):
        assert_means(draws, {"x": 0.08 * np.eye(50)[7]})
    with pytest.raises(AssertionError, match="too slowly"):
        assert_means({"x": draws["x"].cumsum(axis=1)}, {"x": 0})
