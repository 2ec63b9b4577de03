import numpy as np

from hbcore._native.fitting.reml import Likelihood
from hbcore._native.mme.iterative import IterativeEquations
from hbcore._native.moves.gaussian_sampler import GaussianSampler

class ProbedLikelihood(Likelihood):
    iterative: IterativeEquations
    def curvature(self) -> np.ndarray: ...
    def solve_at(self, point: np.ndarray) -> float: ...

class IterativeSampler(GaussianSampler): ...
