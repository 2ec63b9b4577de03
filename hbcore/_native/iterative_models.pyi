import numpy as np

from hbcore._native.gaussian_sampler import GaussianSampler
from hbcore._native.iterative import IterativeEquations
from hbcore._native.reml import Likelihood

class ProbedLikelihood(Likelihood):
    iterative: IterativeEquations
    def curvature(self) -> np.ndarray: ...
    def solve_at(self, point: np.ndarray) -> float: ...

class IterativeSampler(GaussianSampler): ...
