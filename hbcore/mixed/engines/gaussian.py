"""Models with normal errors, and their collapsed Gibbs sampler."""

import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.mme.iterative import IterativeLayout
from hbcore._native.moves.gaussian_sampler import GaussianSampler
from hbcore._native.moves.iterative_models import IterativeSampler
from hbcore._native.moves.mixed_sampler import Setup
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.families import Family
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.priors.stated import Units, gaussian_units


class GaussianEngine(Engine):
    family = Family("gaussian", "identity")
    constant_weights = True

    def __init__(self, form: StandardForm, y: np.ndarray) -> None:
        self.form = form
        self.response = form.standardise(y)
        self.has_sigma = not form.known_scale

    @property
    def title(self) -> str:
        return "linear mixed model" if self.form.groups else "linear model"

    def notes(self) -> list[str]:
        return [] if self.has_sigma else ["Residual standard deviations are known."]

    def units(self) -> Units:
        return gaussian_units(self.form, self.response)

    def sampler(self, setup: Setup, stream: Stream) -> GaussianSampler:
        kind = IterativeSampler if isinstance(setup.plan[0][0], IterativeLayout) else GaussianSampler
        return kind(setup, self.response.right_side, self.response.total_squares, stream)
