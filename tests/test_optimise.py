"""The shared parts of the small optimisers, on problems whose answers are known."""

import numpy as np
import pytest

from hbcore._native.linalg.anderson import Anderson
from hbcore._optimise import Squarem, Step, central_differences, line_search, maximise_within, newton, stencil


@pytest.mark.parametrize("d", [1, 2, 4])
def test_central_differences_are_exact_for_quadratics(d):
    rng = np.random.default_rng(d)
    gradient, roots, offsets = rng.normal(size=(3, d)), rng.normal(size=(3, d, d)), stencil(d, 0.1)
    curvature = roots + roots.mT
    changes = gradient @ offsets.T - np.einsum("pi,cij,pj->cp", offsets, curvature, offsets) / 2
    found = central_differences(changes, d, 0.1)
    np.testing.assert_allclose(found[0], gradient)
    np.testing.assert_allclose(found[1], curvature)


def test_newton_damps_steps_that_would_diverge():
    """Full steps on -sqrt(1 + x^2) go from x to -x^3."""

    def propose(x, here):
        move = -x * (1 + x**2)
        return Step(move, float(move @ x / here[0]))

    x, (value,) = newton(lambda x: (-np.sqrt(1 + x @ x),), propose, np.array([9.0]), tolerance=1e-14)
    assert abs(x[0]) < 1e-6
    assert value == pytest.approx(-1)


def test_a_step_that_never_gains_is_taken_only_if_it_is_safe():
    x, move = np.zeros(1), np.ones(1)
    assert line_search(lambda x: (0.0,), x, 0.0, Step(move, 1.0)) is None
    assert line_search(lambda x: (0.0,), x, 0.0, Step(move, 1.0, safe=0.3))[0] == 0.25


def test_a_maximum_on_a_bound_is_reached_from_a_convex_start():
    bounds = np.array([-5.0, -5.0]), np.array([5.0, 1.0])
    x = maximise_within(lambda x: np.cos(x[0] - x[1]) - (x[1] - 3) ** 2, np.array([2.8, 0.0]), bounds)
    np.testing.assert_allclose(x, [1, 1], atol=1e-4)


@pytest.mark.parametrize("by_coordinate", [False, True])
def test_squarem_finishes_a_slow_contraction(by_coordinate):
    x, rates, squarem = (
        np.ones(2),
        np.array([0.999, 0.99 if by_coordinate else 0.999]),
        Squarem(by_coordinate=by_coordinate),
    )
    for _ in range(6):
        x = x + squarem.leap(x, rates * x, rates**2 * x)
        squarem.learn(True)
    np.testing.assert_allclose(x, 0, atol=1e-9)


def test_anderson_solves_a_linear_iteration_in_as_many_steps_as_it_has_unknowns():
    rng = np.random.default_rng(0)
    A, b, x, anderson = rng.normal(size=(4, 4)) / 2, rng.normal(size=4), np.zeros(4), Anderson(4, 4, 5, 0.0)
    for _ in range(5):
        x = anderson.accelerate(A @ x + b, A @ x + b - x)
    np.testing.assert_allclose(x, np.linalg.solve(np.eye(4) - A, b))
    anderson.restart()
    np.testing.assert_array_equal(anderson.accelerate(b, b), b)
    with pytest.raises(ValueError, match="sizes"):
        anderson.accelerate(b[:3], b)
