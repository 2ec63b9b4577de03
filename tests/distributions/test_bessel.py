import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import hbcore as hb
from tests.oracles.hyperbolic import log_k

ORDERS = [0, 1e-9, 1e-3, 0.3, 0.5, 1, 2.5, 9.7, 33, 150.2, pytest.param(1e4, marks=pytest.mark.slow), 1e7]
ARGUMENTS = [5e-324, 1e-300, 1e-160, 1e-30, 1e-8, 0.01, 0.7, 2, 11, 90, 700, 1.2e9, 1e15, 1e300]


@pytest.mark.parametrize("nu", ORDERS)
def test_agrees_with_mpmath(nu):
    x = np.array(ARGUMENTS[: -1 if nu > 200 else None])
    with mp.workdps(40):
        exact = [float(log_k(nu, value)) for value in x]
    assert_allclose([hb.log_kv(-nu, value) for value in x], exact, rtol=1e-14, atol=1e-14)
    assert_allclose(hb.log_kv(nu, np.tile(x, 20))[: len(x)], exact, rtol=1e-14, atol=1e-14)  # from the table


def test_agrees_with_scipy_at_random_points():
    rng = np.random.default_rng(1)
    nu, x = rng.uniform(-25, 25, (50, 1)), np.exp(rng.uniform(-9, 5, 400))
    expected = np.log(special.kve(nu, x)) - x
    assert_allclose(hb.log_kv(nu, x), expected, rtol=2e-13, atol=2e-13)
    assert_allclose([hb.log_kv(order, x) for order in nu[:, 0]], hb.log_kv(nu, x), rtol=5e-14, atol=5e-14)


@pytest.mark.parametrize("nu", [-40.5, -0.7, 0, 0.2, 3.3])
@pytest.mark.parametrize("x", [1e-9, 0.4, 25, 1e10])
def test_ratio_and_order_derivative(nu, x):
    with mp.workdps(50):
        step = mp.mpf(10) ** -12
        ratio = mp.exp(log_k(mp.mpf(nu) + 1, x) - log_k(nu, x))
        derivative = (log_k(nu + step, x) - log_k(nu - step, x)) / (2 * step)
    assert hb.kv_ratio(nu, x) == pytest.approx(float(ratio), rel=1e-13, abs=0)
    assert hb.log_kv_order_derivative(nu, x) == pytest.approx(float(derivative), rel=1e-13, abs=1e-17)


@pytest.mark.parametrize("copies", [1, 100])
def test_special_values(copies):
    assert_allclose(hb.log_kv(1, [0, np.inf, np.nan] * copies), [np.inf, -np.inf, np.nan] * copies)
    assert_allclose(hb.log_kv(np.inf, [1] * copies), np.inf)
    assert np.isnan(hb.log_kv(np.nan, [1] * copies)).all()


def test_takes_any_layout_and_refuses_negative_arguments():
    x = np.arange(1, 20_001).reshape(100, 200).T[::2]
    assert_allclose(hb.log_kv(0.5, x), np.log(np.pi / (2 * x)) / 2 - x, rtol=1e-14)
    assert hb.log_kv(1, np.empty((0, 3))).shape == (0, 3)
    with pytest.raises(ValueError, match="x must be zero or positive; got -1"):
        hb.log_kv(1, -1)
