"""Models with normal errors, and their collapsed Gibbs sampler."""

import numpy as np

from hbcore._native.moves.gaussian import GaussianBlock, GaussianState
from hbcore._native.moves.mixed_sampler import Move, Setup, State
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

    def chain(self, setup: Setup) -> tuple[State, list[Move]]:
        state = GaussianState(setup, self.form.gram, self.response.right_side, self.response.total_squares)
        return state, [GaussianBlock(state, planned) for planned in setup.plan]
