"""What the results of every `fit` share."""

import math
from typing import Protocol

from hbcore._report import Report, Reportable
from hbcore._saveable import Saveable


class Fitted(Reportable, Saveable):
    """A point estimate. It also says whether it `converged`."""

    def summary(self) -> Report:
        """What printing the fit shows."""
        return self._report()


class _Maximised(Protocol):
    @property
    def loglik(self) -> float: ...
    @property
    def n_obs(self) -> float: ...
    @property
    def n_parameters(self) -> int: ...


class LikelihoodFit(Fitted):
    """A fit by maximum likelihood, which has `loglik`, `n_obs` and `n_parameters`."""

    @property
    def aic(self: _Maximised) -> float:
        """Akaike's information criterion, 2 n_parameters - 2 loglik."""
        return 2 * self.n_parameters - 2 * self.loglik

    @property
    def bic(self: _Maximised) -> float:
        """The Bayesian information criterion, log(n_obs) n_parameters - 2 loglik."""
        return math.log(self.n_obs) * self.n_parameters - 2 * self.loglik
