"""The loop that the EM algorithms of graphical models share (Dempster, Laird and Rubin, 1977)."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from hbcore._checks import as_integer, as_real
from hbcore._runtime import ConvergenceWarning, warn

State = TypeVar("State")

_SHORT_RUN, _SMALL_GAIN = 100, 0.01


def check_effort(tolerance: float, max_iterations: int) -> tuple[float, int]:
    return as_real("tolerance", tolerance, above=0), as_integer("max_iterations", max_iterations, minimum=1)


def best_start(step: Callable[[State], tuple[float, State]], starts: Iterable[State]) -> State:
    """The highest of the states that short runs reach (Biernacki, Celeux and Govaert, 2003)."""

    def short_run(state: State) -> tuple[float, State]:
        value = -math.inf
        for _ in range(_SHORT_RUN):
            previous, (value, state) = value, step(state)
            if value - previous < _SMALL_GAIN:
                break
        return value, state

    return max(map(short_run, starts), key=lambda end: end[0])[1]


def run_em(
    step: Callable[[State], tuple[float, State]], state: State, tolerance: float, max_iterations: int
) -> tuple[State, np.ndarray, bool]:
    """The last state, the objective at every state, and whether the gain still to come is below the tolerance.

    `step` gives the objective at a state, and the next state. Gains shrink geometrically, so the rest is estimated as
    the sum of that series (Aitken's rule): a small gain alone may mean only that progress is slow.
    """
    value, following = step(state)
    history, previous_gain = [value], math.nan
    for _ in range(max_iterations):
        state = following
        value, following = step(state)
        gain = value - history[-1]
        history.append(value)
        if gain <= 4 * math.ulp(value) or gain < tolerance * (1 - gain / previous_gain):
            return state, np.array(history), True
        previous_gain = gain
    warn(f"EM was still gaining {gain:.2g} a step after {max_iterations:,}; raise max_iterations", ConvergenceWarning)
    return state, np.array(history), False
