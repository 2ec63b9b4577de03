import numpy as np

def best_step(
    widths: list[int], point: np.ndarray, gradient: np.ndarray, curvature: np.ndarray
) -> tuple[np.ndarray, float]: ...
