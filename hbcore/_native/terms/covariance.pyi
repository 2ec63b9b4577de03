import numpy as np

class Covariance:
    k: int
    n_sds: int
    n_correlations: int
    pairs: np.ndarray
    lowest: np.ndarray
    shapes: np.ndarray
    def solve(self, theta: np.ndarray, stated: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]: ...
