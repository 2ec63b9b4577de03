import numpy as np

from hbcore._native.families.mixture import Mixture

def mixing(mixture: Mixture) -> tuple[float, float, float, float, float]: ...
def integrate(
    law: np.ndarray, means: np.ndarray, variances: np.ndarray, blur: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]: ...
