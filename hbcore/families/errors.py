"""Errors that are added to the mean, as families: for models with a link, censoring or a formula for their scale."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore.families.conditional import Conditional, Parameters


class Errors(Conditional):
    """The dispersion is their scale, and `trials` holds precisions. The log-density leaves out 1 / sqrt(2 pi)."""

    support = "from -1e30 to 1e30"
    has_dispersion = is_additive = True
    has_varying_normaliser = False

    @abstractmethod
    def standard_sf(self, z: np.ndarray, shapes: Sequence[Any]) -> np.ndarray: ...

    @abstractmethod
    def standard_draw(
        self, size: tuple[int, ...], shapes: Sequence[Any], generator: np.random.Generator
    ) -> np.ndarray: ...

    def allows(self, y: np.ndarray) -> np.ndarray:
        return np.abs(y) <= 1e30

    def log_constant(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.log(trials / (2 * np.pi)) / 2 + np.zeros_like(y)

    def mean(self, at: Parameters) -> np.ndarray:
        return at.mean

    def variance(self, at: Parameters) -> np.ndarray:
        """The square of the scale, as in a linear mixed model with these errors."""
        return at.dispersion**2 / at.trials + np.zeros_like(at.eta)

    def sf(self, y: Any, at: Parameters) -> np.ndarray:
        return self.standard_sf((y - at.mean) / np.sqrt(self.variance(at)), at.shapes)

    def draw(self, at: Parameters, generator: np.random.Generator) -> np.ndarray:
        return at.mean + np.sqrt(self.variance(at)) * self.standard_draw(at.eta.shape, at.shapes, generator)


class Hyperbolic(Errors):
    """skew (w - 1) + sqrt(w) times a standard normal, where w is a GIG variable of mean one."""

    peaks_at_response = False

    def standard_sf(self, z: np.ndarray, shapes: Sequence[Any]) -> np.ndarray:
        return np.asarray(self._standard(*shapes).sf(z))

    def standard_draw(self, size: tuple[int, ...], shapes: Sequence[Any], generator: np.random.Generator) -> np.ndarray:
        return np.asarray(self._standard(*shapes).rvs(size, rng=generator))

    def _standard(self, shape: Any, skew: Any, *lam: Any) -> Any:
        from hbcore.distributions import GH
        from hbcore.families.shapes import mixing_of

        return GH(*mixing_of(shape, *lam), mu=-skew, beta=skew)
