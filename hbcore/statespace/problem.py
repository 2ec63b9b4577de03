"""A state-space model with unknown variances and its data, as both the fit and the sampler take them."""

from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from hbcore._native.statespace.state_space import Likelihood
from hbcore.statespace.alignment import Span
from hbcore.statespace.data import Labels
from hbcore.statespace.matrices import stationary_cov
from hbcore.statespace.passes import UNCLEAR_RANK, Stretch, call_kernels
from hbcore.statespace.system import System

Model = TypeVar("Model", bound=System)


class Problem(Generic[Model]):
    """A model with unknowns, and its data. Variances are measured in `units`, their plausible sizes."""

    def __init__(self, model: Model, y: np.ndarray, labels: Labels, inputs: np.ndarray | None) -> None:
        if not model.unknowns:
            raise ValueError("this model has no unknown variances; mark one with hb.statespace.Unknown(name)")
        self.model, self.labels = model, labels
        count, n, _ = y.shape
        self.y, self.inputs = y.copy(), None if inputs is None else inputs.copy()  # a posterior outlives the call
        self._span = Span(0, n, labels, y=self.y)
        matrices = model._window(self._span, {})
        self.stretch = Stretch(matrices, self.y, self.inputs)
        self.owned = model._owners == np.arange(len(model.unknowns))[:, None]  # by unknown and diagonal place
        in_states, in_observations = np.split(self.owned, [model.n_states], axis=1)
        self.shares = np.array(
            [stationary_cov(matrices["transition"][0], np.diag(1.0 * own), model._stationary) for own in in_states]
        )
        self.seen = np.count_nonzero(~np.isnan(y), axis=(0, 1))
        at_start = np.linalg.matrix_rank(self.shares, hermitian=True)
        self.n_disturbances = count * ((n - 1) * in_states.sum(axis=1) + at_start) + in_observations @ self.seen
        self.units = self.owned @ self._plausible_variances() / self.owned.sum(axis=1)

    def check_rank(self) -> None:
        """States that are exactly redundant do the likelihood no harm, but those that are nearly so leave it noise."""
        target = self.likelihood()
        call_kernels([partial(target.value, self.units)], [target], self.stretch.work)
        if target.unclear:
            raise ValueError(UNCLEAR_RANK)

    def _plausible_variances(self) -> np.ndarray:
        """For each diagonal place, one that would explain the changes between successive observations."""
        observed = np.ones(self.stretch.p)
        for i, values in enumerate(self.stretch.y.transpose(2, 0, 1)):
            series, _ = np.nonzero(present := ~np.isnan(values))
            changes = np.diff(values[present])[np.diff(series) == 0]
            observed[i] = np.mean(changes**2) if changes.any() else 1.0
        reach = (np.mean(self.stretch.matrices["observation"] ** 2, axis=0) / observed[:, None]).max(axis=0)
        return np.concatenate([1 / np.where(reach > 0, reach, 1 / observed.mean()), observed])

    def likelihood(self) -> Likelihood:
        """A new workspace, which writes trial variances into matrices of its own."""
        own: dict[str, Any] = {name: self.stretch.matrices[name].copy() for name in ("state_cov", "obs_cov")}
        return Likelihood(self.stretch.batch(**own)[1], self.model._start, self.model._owners, self.shares)

    def given(self, variances: np.ndarray) -> tuple[Model, Stretch]:
        """The model and the data at these variances, in `units`."""
        model = self.model.given(**dict(zip(self.model.unknowns, np.sqrt(variances * self.units), strict=True)))
        return model, self.stretch.replace(model._window(self._span, {}))
