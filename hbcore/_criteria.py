"""Information criteria, for any fit by maximum likelihood."""

import math
from typing import Protocol


class _Maximised(Protocol):
    @property
    def loglik(self) -> float: ...
    @property
    def n_obs(self) -> int: ...
    @property
    def n_parameters(self) -> int: ...


class InformationCriteria:
    """Gives `aic` and `bic` to a result that has `loglik`, `n_obs` and `n_parameters`."""

    @property
    def aic(self: _Maximised) -> float:
        return 2 * self.n_parameters - 2 * self.loglik

    @property
    def bic(self: _Maximised) -> float:
        return math.log(self.n_obs) * self.n_parameters - 2 * self.loglik
