"""The separate modes that chains have settled in, and a division of the space among them."""

from typing import NamedTuple, Self

import numpy as np

_APART = 1.5  # times the sum of two stretches' sds; nearer modes are crossed often


class Mode(NamedTuple):
    """Where a stretch of a chain stayed."""

    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray) -> Self:
        return cls(draws.mean(axis=0), np.maximum(draws.std(axis=0), 1e-100))

    def is_near(self, other: "Mode") -> bool:
        return bool(np.all(np.abs(self.mean - other.mean) <= _APART * (self.sd + other.sd)))

    @property
    def log_volume(self) -> float:
        """The greatest entropy of a distribution with these sds."""
        return float(np.log(self.sd * np.sqrt(2 * np.pi * np.e)).sum())


def stretches(chain: np.ndarray) -> list[np.ndarray]:
    """Parts of a chain, so that one which crosses between modes now and then still shows each by itself."""
    return np.array_split(chain, min(max(len(chain) // 200, 1), 4))


def find_modes(draws: np.ndarray) -> list[Mode]:
    """From draws shaped (chain, draw, d). The narrowest stretches come first, since a wide one may span several."""
    found: list[Mode] = []
    for mode in sorted((Mode.of(part) for chain in draws for part in stretches(chain)), key=lambda x: x.log_volume):
        if not any(map(mode.is_near, found)):
            found.append(mode)
    return found


def nearest(modes: list[Mode], points: np.ndarray) -> np.ndarray:
    """For each row, the mode whose normal distribution is densest there."""
    return np.argmin([np.square((points - x.mean) / x.sd).sum(axis=1) / 2 + x.log_volume for x in modes], axis=0)
