"""REML and ML estimates of a Gaussian model, in the user's units."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import numpy as np
from scipy.linalg import lapack

from hbcore._native.reml import Likelihood
from hbcore.mixed.effort import run_job
from hbcore.mixed.restarts import maximise
from hbcore.mixed.standard import Group, Response, StandardForm

T = TypeVar("T")

# A gain of g in log-likelihood is sqrt(2 g) standard errors from the maximum.
_CHEAP = 2e6  # nanoseconds for a factorisation
_GAIN_IF_CHEAP = 1e-12
_GAIN_IF_DEAR = 1e-6
CONVERGED_GAIN = 1e-6


class Estimate:
    """The maximum of the likelihood. `point` holds each term's covariance over sigma^2, in standard form."""

    def __init__(self, form: StandardForm, response: Response, restricted: bool) -> None:
        self.form, self.response, self.restricted = form, response, restricted
        self.degrees_of_freedom = form.n - form.p * restricted
        tolerance = _GAIN_IF_CHEAP if form.layout.cost < _CHEAP else _GAIN_IF_DEAR
        likelihood = self.likelihood()
        self.point, value, self.gain = self.run(likelihood, lambda: maximise(form, likelihood, tolerance))
        if not math.isfinite(value):
            raise ValueError(
                f"the random effects reproduce {form.design.response_name} exactly, so the residual variance is zero "
                "and the likelihood has no maximum; keep one row for each group"
            )
        self.n_evaluations = likelihood.n_evaluations
        self.variance = likelihood.variance * response.scale**2  # of a residual of mean weight
        self._effects, self._fixed_root, self.roots = likelihood.state()
        self.ranks = likelihood.ranks()
        self.loglik = value + form.log_weights / 2 - self.degrees_of_freedom * math.log(response.scale)
        if restricted:  # lme4's criterion depends on the scale of X
            self.loglik += form.log_fixed_scale

    def likelihood(self) -> Likelihood:
        """A new workspace: an estimate keeps no factor, and any thread can use it."""
        form, response = self.form, self.response
        blocks = [group.factor.blocks for group in form.by_size]
        return Likelihood(
            form.layout, blocks, response.right_side, response.total_squares, self.restricted, form.known_scale
        )

    def run(self, likelihood: Likelihood, job: Callable[[], T]) -> T:
        layout = self.form.layout
        count = sum(k * k for group in self.form.groups for k in group.factor.blocks)
        return run_job(job, likelihood.cancel, layout.cost + count**3, layout.pattern.widest)

    @property
    def sigma(self) -> float:
        return 1.0 if self.form.known_scale else math.sqrt(self.variance * self.form.mean_weight)

    @property
    def singular(self) -> bool:
        return sum(self.ranks) < sum(len(root) for root in self.roots)

    @cached_property
    def beta(self) -> np.ndarray:
        standard = self.response.origin + self.response.scale * self._effects[self.form.fixed_equations]
        return self.form.fixed.to_user @ standard

    @cached_property
    def beta_covariance(self) -> np.ndarray:
        return self.variance * fixed_covariance(self.form, self._fixed_root)

    def effects(self, group: Group) -> np.ndarray:
        standard = self._effects[group.equations].reshape(group.factor.n_levels, -1)
        return self.response.scale * standard @ group.to_user.T

    def root(self, group: Group) -> np.ndarray:
        """Times its transpose, the covariance of a level's effects."""
        return math.sqrt(self.variance) * group.to_user @ self.roots[group.index]

    @cached_property
    def _error_blocks(self) -> list[np.ndarray]:
        likelihood = self.likelihood()
        return self.run(likelihood, lambda: likelihood.error_blocks(self.point))

    def error_variances(self, group: Group) -> np.ndarray:
        """Var(BLUP - u) for each effect, the uncertainty of the fixed effects included."""
        root = self.root(group)
        return (root @ self._error_blocks[group.index] * root).sum(axis=2)


def fixed_covariance(form: StandardForm, fixed_root: np.ndarray) -> np.ndarray:
    """The covariance of the estimate of beta, over sigma^2."""
    if not form.p:
        return fixed_root
    half = form.fixed.to_user @ lapack.dtrtri(np.tril(fixed_root), lower=True)[0].T
    return half @ half.T
