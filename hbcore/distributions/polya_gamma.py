"""The Pólya-Gamma distribution."""

import numpy as np

from .._native.base.rng import Stream
from .._native.distributions.densities import DensityKind
from . import _arrays
from .base import Parameter, Shape, Values, finite, positive, require
from .gig import Tabulated


class PolyaGamma(Tabulated):
    """The sum over k = 1, 2, ... of Gamma(shape, 1) / (2 pi^2 (k - 1/2)^2 + tilt^2 / 2).

    Given such a variable, a logistic likelihood is Gaussian in its linear predictor. Draws are exact for every shape.
    """

    _density = DensityKind.POLYA_GAMMA
    _lower = 0.0
    shape: Values
    tilt: Values

    def __init__(self, shape: Parameter = 1.0, tilt: Parameter = 0.0) -> None:
        super().__init__(shape=positive("shape", shape), tilt=finite("tilt", tilt))

    def _check(self) -> None:
        require((self.shape >= 1e-8) & (self.shape <= 1e15), "shape", self.shape, "from 1e-8 to 1e15")
        require(abs(self.tilt) <= 1e15, "tilt", self.tilt, "from -1e15 to 1e15")

    def _moments(self) -> tuple[Values, Values]:
        return _arrays.polya_gamma_moments(self.shape, self.tilt)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values:
        return _arrays.polya_gamma_draws(Stream(generator), self.shape, np.broadcast_to(self.tilt, shape))
