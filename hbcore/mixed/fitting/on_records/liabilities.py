"""Expectation propagation for threshold traits on the records, at given covariances.

The sites are those of `hbcore._native.fitting.liability_propagation`. While the cavities' variances are held, updating
their means is Newton's method, and each step is one BLUP. Free thresholds take part in the same steps. The variances
follow from the sites' leverages, which are sampled; the posterior mode would take those for zero.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from hbcore._native.base.codes import look_up
from hbcore._native.fitting.liability_propagation import tilted
from hbcore._native.mme.iterative import TOLERANCE
from hbcore.mixed.fitting.on_records.equations import Iteration, RecordEquations, noise

_ROUNDS = [(0, 0.1), (16, 0.03), (64, 1e-6)]  # the draws of the leverages, and the change of the means that ends it
_NEAR = 0.1  # a change after which the thresholds' derivatives are kept
_MOST_STEPS = 30  # of a round
_ROUGH = 3e-3  # the tolerance of the draws' solves
_MOST_LEVERAGE = 0.99
_STEP = 1e-6  # of a threshold, for a derivative


class Propagation:
    """It leaves its sites in the equations. `thresholds` are the free ones, which stay if they `are_held`.

    `sites` are those of `LiabilityLikelihood`. Unless it `is_restricted`, a cavity takes the fixed effects as known.
    """

    def __init__(
        self,
        equations: RecordEquations,
        at: Any,
        sites: Any,
        thresholds: np.ndarray,
        are_held: Any,
        is_restricted: bool,
    ) -> None:
        places, self._bounds, self._offset = sites
        records, traits = np.divmod(places, t := equations.y.shape[1])
        places = look_up(records, equations.record_places) * np.intp(t) + traits
        order = places.argsort()  # so that the records are read in turn
        self._places, self._bounds, self._offset = places[order], self._bounds[order], self._offset[order]
        self._equations, self._at, self._is_restricted = equations, at, is_restricted
        self._ends, self._free = np.r_[-np.inf, 0, np.inf, thresholds], 3 + np.flatnonzero(~are_held)
        self._means, self._variances = np.zeros(len(order)), np.ones(len(order))
        self.converged, self.error, equations.added = False, 0.0, np.zeros(equations.y.shape)
        for n_draws, enough in _ROUNDS:
            if n_draws:
                self._sample_variances(n_draws)
            self._converge(enough)

    @property
    def thresholds(self) -> np.ndarray:
        return self._ends[3:]

    def _tilted(self, ends: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cut cavities' log masses, slopes and informations; and the gradient by the free thresholds."""
        found, gradient = tilted(ends, self._bounds, self._means + self._offset, variances)
        return found, gradient[self._free]

    def _solve(self, iteration: Iteration, y: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """The effects, and the sites' scores."""
        scores = np.empty(y.shape)
        return iteration.solve(y, None, tolerance, scores), scores.take(self._places)

    def _converge(self, enough: float) -> None:
        equations, change = self._equations, 1.0
        for _ in range(_MOST_STEPS):
            (_, slopes, informations), gradient = self._tilted(self._ends, self._variances)
            np.put(equations.y, self._places, self._means + slopes / informations)
            np.put(equations.added, self._places, 1 / informations - self._variances)
            iteration = equations.move_to(*self._at)
            tolerance = equations.tolerance_for(max(1e-3 * min(change, 0.1) ** 2, TOLERANCE))
            move = (slopes - self._solve(iteration, equations.y, tolerance)[1]) / informations
            if len(self._free):
                if change > _NEAR:
                    self._differentiate(iteration, slopes, informations, gradient)
                move += self._move_thresholds(gradient, move)
            self._means += move
            change = math.sqrt(np.mean(informations * move**2))
            if not change > enough:
                break
        self.converged = change <= enough

    def _differentiate(self, iteration: Iteration, slopes: np.ndarray, informations: np.ndarray, gradient: Any) -> None:
        """Find the thresholds' `curvature` while the effects follow them, as the fixed ones do by their `responses`."""
        rows, crosses, follows, responses = [], [], [], []
        for place in self._free:
            found, moved = self._tilted(self._ends + _STEP * (np.arange(len(self._ends)) == place), self._variances)
            cross, y = (found[1] - slopes) / _STEP, np.zeros(self._equations.y.shape)
            np.put(y, self._places, cross / informations)
            effects, scores = self._solve(iteration, y, self._equations.tolerance_for(1e-4))
            responses.append(self._equations.to_standard(effects)[self._equations.form.fixed_equations])
            rows.append((gradient - moved) / _STEP)
            crosses.append(cross)
            follows.append((cross - scores) / informations)
        self.curvature, self.responses = np.array(rows) - np.inner(follows, crosses), np.transpose(responses)
        self._crosses, self._follows = np.array(crosses), np.array(follows)

    def _move_thresholds(self, gradient: np.ndarray, move: np.ndarray) -> np.ndarray:
        """Take their part of the step, and return what it adds to the `move` of the means."""
        step = np.zeros(len(self._ends))
        step[self._free] = np.linalg.solve(self.curvature, gradient + self._crosses @ move)
        lower, upper = self._bounds.T
        narrowing = ((step[lower] - step[upper]) / (self._ends[upper] - self._ends[lower])).max()
        step /= max(2 * narrowing, 1)  # no category loses more than half its width
        self._ends += step
        return step[self._free] @ self._follows

    def _sample_variances(self, n_draws: int) -> None:
        """For noise of the model's covariance, a site's fitted part and its score have variances that sum to its Q.

        A leverage is the first's share. Their sampled sum is the better divisor if it is high, and Q if it is low.
        """
        equations, t = self._equations, self._equations.y.shape[1]
        equations.move_to(self._at[0], self._at[1], holds_fixed=not self._is_restricted)
        records, traits = np.divmod(self._places, t)
        rows = equations.precisions[records, traits]
        own = rows[np.arange(len(rows)), traits]

        def sample(iteration: Iteration, seed: int) -> np.ndarray:
            y, side = noise(equations, iteration, np.random.default_rng([n_draws, seed // 8]), seed % 8)
            fitted = np.einsum("ia,ial->il", rows.astype(y.dtype), y.take(records, axis=0))
            iteration.solve(y, side, _ROUGH, y)
            scores = y.reshape(-1, iteration.lanes).take(self._places, axis=0)
            fitted -= scores
            return np.array([np.einsum("il,il->i", each, each) for each in (fitted, scores)], float)

        seeds = range(0, n_draws, max(equations.lanes, 1))
        fitted, left = np.divide(sum(equations.map([partial(sample, seed=seed) for seed in seeds])), n_draws)
        shares = fitted / (fitted + left)
        leverages = np.minimum(shares**2 + (1 - shares) * fitted / own, _MOST_LEVERAGE)
        of_effects = leverages / (1 - leverages) / own
        self._variances = 1 / own - equations.added.take(self._places) + of_effects
        self._noise = math.sqrt(2 / n_draws) * of_effects  # the variances' standard errors

    def corrections(self) -> tuple[float, float, float]:
        """What the sites add to the Gaussian log-likelihood; and what the variances' noise costs that, and the effects
        as a share of their standard errors.
        """
        found, above, below = (self._tilted(self._ends, self._variances + k * self._noise)[0] for k in (0, 1, -1))
        masses, slopes, informations = found
        # The noise lowers the log-likelihood by some 0.04 times its squares, in units of each site's information.
        total = masses + (math.log(2 * math.pi) - np.log(informations) + slopes**2 / informations) / 2
        error = math.sqrt(np.mean(((above[1] - below[1]) / 2) ** 2 / informations))
        return float(total.sum()), float(np.square(self._noise * informations).sum() / 12), error
