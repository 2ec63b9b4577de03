import numpy as np

def uphill(
    x: np.ndarray, gradient: np.ndarray, curvature: np.ndarray, least: np.ndarray, most: np.ndarray
) -> np.ndarray: ...
