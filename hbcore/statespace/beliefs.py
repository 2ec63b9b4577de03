"""All that the filter keeps of a series, packed as the rows that `packed_size` in augmented.pxd lists."""

import numpy as np

from hbcore._native.statespace.state_space import state_moments


def pack(mean: np.ndarray, cov: np.ndarray, diffuse: np.ndarray, information: np.ndarray | None = None) -> np.ndarray:
    """From the mean and covariance given the diffuse part, its directions, and what the data have said of it."""
    m = mean.shape[-1]
    if information is None:
        information = np.zeros((*mean.shape[:-1], m + 7, m))
    return np.concatenate([mean[..., None, :], cov, diffuse, information], axis=-2)


def unpack(beliefs: np.ndarray) -> dict[str, np.ndarray]:
    """The arguments of `pack`."""
    m = beliefs.shape[-1]
    mean, cov, diffuse, information = np.split(beliefs, [1, 1 + m, 1 + 2 * m], axis=-2)
    return {"mean": mean[..., 0, :], "cov": cov, "diffuse": diffuse, "information": information}


def latest_moments(beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of each series' state. They may be views."""
    m = beliefs.shape[-1]
    if np.count_nonzero(beliefs[:, 1 + m : 1 + 2 * m]):
        return state_moments(beliefs)
    return beliefs[:, 0], beliefs[:, 1 : 1 + m]
