"""Shrinkage priors, and which of a design's coefficients each of them covers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hbcore._checks import as_real, hint, listing
from hbcore.distributions import Cauchy, Laplace, Normal, StudentT
from hbcore.distributions.base import Continuous
from hbcore.formula import Design

_GAMMA, _INVERSE_GAMMA, _SQUARED_CAUCHY = range(3)  # as in _native/moves/coefficient_scales.pxd
_LEAST_SHAPE = 0.05  # below it, a mixing variable leaves the range of floating point
REST = "."


@dataclass(frozen=True, kw_only=True)
class Shrinkage(ABC):
    """Coefficients are N(0, scale^2 w), each with a w of its own.

    `scale` is a number, or the prior from which it is learned. By default that is half-Cauchy, with its median where
    coefficients of that size would explain all of the response's variance.
    """

    scale: Continuous | float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scale, Continuous):
            if self.scale.batch_shape or self.scale.support()[0] < 0:
                raise ValueError(
                    f"scale must be one positive distribution such as hb.HalfCauchy(1), not {self.scale!r}"
                )
        elif self.scale is not None:
            as_real("scale", self.scale, above=1e-100, below=1e100)

    @abstractmethod
    def _mixing(self) -> tuple[int, float, float]:
        """The distribution of w, with its shape and rate."""


class Lasso(Shrinkage):
    """The Bayesian lasso: coefficients are Laplace(0, scale). `scale` is a number, its prior, or None for a default."""

    def _mixing(self) -> tuple[int, float, float]:
        return _GAMMA, 1.0, 0.5


class Horseshoe(Shrinkage):
    """Coefficients are normal with sd scale x HalfCauchy(1). `scale` is a number, its prior, or None for a default."""

    def _mixing(self) -> tuple[int, float, float]:
        return _SQUARED_CAUCHY, 0.5, 1.0


@dataclass(frozen=True)
class NormalGamma(Shrinkage):
    """Coefficients are normal, with gamma variances of this shape and of mean scale^2 (Griffin and Brown, 2010).

    A shape of one is a lasso; smaller ones are sparser. `scale` is a number, its prior, or None for a default.
    """

    shape: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _LEAST_SHAPE <= as_real("shape", self.shape) <= 1e6:
            raise ValueError(f"shape must be from {_LEAST_SHAPE} to 1e6, not {self.shape!r}")

    def _mixing(self) -> tuple[int, float, float]:
        return _GAMMA, self.shape, self.shape


_MIXTURES = Shrinkage, StudentT, Cauchy, Laplace


@dataclass(frozen=True, eq=False)
class Covered:
    """One of the user's priors, and the columns of X to which it applies."""

    label: str
    prior: Any
    columns: np.ndarray

    def mixing(self) -> np.ndarray:
        """By column: the distribution of w, its shape and rate, the scale (one, if learned), and centre."""
        prior: Any = self.prior
        values: tuple[Any, ...]
        if isinstance(prior, Shrinkage):
            values = *prior._mixing(), 1.0 if self.learned else prior.scale, 0.0
        else:
            shape = getattr(prior, "df", 1.0) / 2
            if np.any(shape < _LEAST_SHAPE) or not np.all((prior.scale > 1e-100) & (prior.scale < 1e100)):
                raise ValueError(f"a prior of beta needs df of at least 0.1 and a scale within 1e±100, not {prior!r}")
            mixing = Lasso()._mixing() if isinstance(prior, Laplace) else (_INVERSE_GAMMA, shape, shape)
            values = *mixing, prior.scale, prior.mu
        return np.column_stack([np.full(len(self.columns), value, float) for value in values])

    @property
    def learned(self) -> bool:
        return isinstance(self.prior, Shrinkage) and isinstance(self.prior.scale, Continuous | None)


def has_mixture(priors: Any) -> bool:
    """Whether the user's `priors` give some coefficient a scale mixture of normals."""
    stated = priors.get("beta") if isinstance(priors, Mapping) else None
    return any(isinstance(prior, _MIXTURES) for prior in (stated.values() if isinstance(stated, Mapping) else [stated]))


def cover(design: Design, stated: Any) -> list[Covered]:
    """A key is a term, a column, a tuple of them, or "." for all else but the intercept. Columns come before terms."""
    names, slopes = design.fixed_names, np.arange("Intercept" in design.fixed_terms, len(design.fixed_names))
    if not isinstance(stated, Mapping):
        return [_checked("", stated, names, slopes if isinstance(stated, Shrinkage) else np.arange(len(names)))]
    spans = design.fixed_terms | {name: slice(j, j + 1) for j, name in enumerate(names)}
    keys = [key if isinstance(key, tuple) else (key,) for key in stated]
    owners, seen = np.full(len(names), -1), set()
    mentions = [(name, place) for place, key in enumerate(keys) for name in key]
    for name, _ in mentions:
        if name != REST and name not in spans:
            raise ValueError(f"the prior of beta names {name!r}, but beta is {listing(names)}{hint(name, list(spans))}")
        if name in seen:
            raise ValueError(f"the prior of beta names {name!r} twice; give it one prior")
        seen.add(name)
    single = set(names)
    for name, place in sorted(mentions, key=lambda mention: (mention[0] != REST, mention[0] in single)):
        owners[slopes if name == REST else spans[name]] = place
    return [
        _checked(", ".join(key), prior, names, np.flatnonzero(owners == place))
        for place, (key, prior) in enumerate(zip(keys, stated.values(), strict=True))
    ]


def _checked(label: str, prior: Any, names: list[str], columns: np.ndarray) -> Covered:
    subject = f"the prior of beta[{label}]" if label else "the prior of beta"
    if not isinstance(prior, (Normal, *_MIXTURES)):
        raise TypeError(f"{subject} must be Normal, StudentT, Cauchy, Laplace or a shrinkage prior, not {prior!r}")
    if not len(columns):
        raise ValueError(f"{subject}, {prior!r}, is left with no coefficient; remove it")
    if not isinstance(prior, Shrinkage) and prior.batch_shape not in ((), (1,), columns.shape):
        raise ValueError(f"{subject} has shape {prior.batch_shape}, but covers {len(columns):,} coefficients")
    prior = prior if isinstance(prior, Shrinkage) else prior._by_name([names[j] for j in columns], subject)
    return Covered(label, prior, columns)
