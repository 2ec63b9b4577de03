import numpy as np

def reweigh(
    nodes: np.ndarray, weights: np.ndarray, means: np.ndarray, sds: np.ndarray, smooths: bool
) -> tuple[np.ndarray, np.ndarray]: ...
