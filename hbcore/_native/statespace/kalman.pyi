import numpy as np

class Kalman:
    def __init__(
        self,
        transition: np.ndarray,
        observation: np.ndarray,
        state_cov: np.ndarray,
        obs_cov: np.ndarray,
        n: int,
        resumed: bool,
    ) -> None: ...
    def cancel(self) -> None: ...
