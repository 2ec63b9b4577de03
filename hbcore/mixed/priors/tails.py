"""Heavy-tailed and skewed distributions of a mixed model's errors or effects, with their parameters and priors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hbcore._checks import as_choice, hint, listing
from hbcore._native.families.mixture import Mixing, Mixture
from hbcore._native.terms.mendelian import Mendelian
from hbcore.families.shapes import DF, LAM, SHAPE, SKEW, ShapePrior, mixing_of
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.predictors import MEAN, predictor_of
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.standard import StandardForm, starts_with_intercept

_MIXTURES = {
    "student_t": ("Student-t", Mixing.STUDENT_T, (DF,)),
    "laplace": ("Laplace", Mixing.LAPLACE, ()),
    "nig": ("NIG", Mixing.NIG, (SHAPE, SKEW)),
    "gh": ("GH", Mixing.GH, (SHAPE, SKEW, LAM)),
}


class Tail:
    """The distribution of one grouping factor's effects or, without a group, of the errors."""

    def __init__(self, name: str, form: StandardForm, group: Group | None = None) -> None:
        self.name, self.group, self.owner = name, group, None if group is None else group.factor.name
        self.title, self.kind, self.parameters = _MIXTURES[name]
        self.skewed = SKEW in self.parameters
        if group:
            self.n, self.dimension = group.factor.n_levels, len(group.factor.columns)
        else:
            self.n, self.dimension = len(form.design.y), len(form.trait_names or [None])
        self.names = [each.name + (f"_{self.owner}" if group else "") for each in self.parameters]
        self.is_related = group is not None and isinstance(group.factor, RelatedFactor)
        self._check(form)
        # For a skewed distribution: the fixed effects, and the items, that add one to every row, if both can.
        self.constant, self.ones = form.constant if self.skewed and not self.is_related else None, None
        if self.constant is not None:
            if group is None:  # the items of a residual structure are not weighted
                self.ones = np.ones(self.n) if form.records else np.sqrt(form.weighted(np.ones(form.n)))
            elif starts_with_intercept(group.factor, group.terms[0]):
                self.ones = np.ones(self.n)

    def _check(self, form: StandardForm) -> None:
        factor, symmetric = self.group and self.group.factor, "use 'student_t' or 'laplace'"
        if factor is None and self.skewed and self.dimension > 1:
            raise ValueError(f"skewed errors need one trait, as one skew gives no direction among several; {symmetric}")
        if factor and self.skewed and self.dimension > 1:
            raise ValueError(
                f"a skewed distribution is for a factor with one effect a level, and {self.owner} has "
                f"{listing(factor.columns)}; {symmetric}"
            )
        if factor and any(own.rank for own in factor.structures.values()):
            raise ValueError(f"the effects of {self.owner} come from factors, so they must be Gaussian")
        if factor and factor.is_smooth:
            raise ValueError(f"the effects of {self.owner} are the coefficients of a basis, so they must be Gaussian")
        if factor and any(predictor_of(column) != MEAN for column in factor.columns):
            raise ValueError(f"{self.owner} is in dispersion= or zero_inflation=, so its effects must be Gaussian")
        if isinstance(factor, RelatedFactor) and not hasattr(factor.structure.relation, "_mendelian"):
            raise ValueError(
                f"the levels of {self.owner} are related by a matrix, which does not say which of their "
                "combinations are independent, so their effects must be Gaussian; or give a pedigree"
            )

    @property
    def mendelian(self) -> Mendelian | None:
        """A pedigree's independent terms."""
        if not (self.group and isinstance(factor := self.group.factor, RelatedFactor)):
            return None
        return Mendelian(factor.structure.root, factor.structure.precision, factor.structure.relation._order)  # type: ignore[attr-defined]

    def own_precision(self) -> Any:
        """Among the levels, as a Gram takes it, for local scales to change."""
        if self.group and isinstance(factor := self.group.factor, RelatedFactor):
            return factor.structure.precision.copy(), factor.structure.log_determinant
        return np.ones(self.n)

    def priors(self, stated: Mapping[str, Any]) -> dict[str, ShapePrior]:
        return {name: each.prior(name, stated) for name, each in zip(self.names, self.parameters, strict=True)}

    def mixture(self, n: int | None = None) -> Mixture:
        return Mixture(self.kind, n or self.n, self.dimension)

    def describe(self) -> str:
        subject = (
            f"{'Mendelian sampling terms' if self.is_related else 'Effects'} of {self.owner}"
            if self.group
            else "Errors"
        )
        scale = "" if self.kind == Mixing.LAPLACE else "; their Std.Dev. is a scale, below their sd"
        return f"{subject} are {self.title} with mean zero{scale}."

    def draw(self, values: Sequence[np.ndarray], normals: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Turn standard normals, shaped (..., level, column), into draws of unit scale. `values` are shaped (...)."""
        from hbcore.distributions import GIG

        size, own = (*normals.shape[:-1], 1), [value[..., None, None] for value in values]
        if self.kind == Mixing.STUDENT_T:
            return normals * np.sqrt(own[0] / generator.chisquare(own[0], size))
        if self.kind == Mixing.LAPLACE:
            return normals * np.sqrt(generator.exponential(size=size))
        w = GIG(*self._mixing(own)).rvs(size, rng=generator)
        return own[1] * (w - 1) + np.sqrt(w) * normals

    def log_mgf(self, values: Sequence[np.ndarray], t: np.ndarray) -> np.ndarray:
        """log E exp(t x) for an item x of unit scale, which is infinite beyond the decay of its tail."""
        from hbcore.distributions import log_kv

        if self.kind == Mixing.STUDENT_T:
            return np.where(t == 0, 0, np.inf)
        if self.kind == Mixing.LAPLACE:
            with np.errstate(divide="ignore"):
                return -np.log1p(-np.minimum(t**2 / 2, 1))
        (lam, chi, psi), skew = self._mixing(values), values[1]
        tilted = psi - 2 * skew * t - t**2  # exp(t x) tilts the GIG distribution of w to another
        safe = np.where(tilted > 0, tilted, psi)
        ratio = lam / 2 * np.log(psi / safe) + log_kv(lam, np.sqrt(chi * safe)) - log_kv(lam, np.sqrt(chi * psi))
        return np.where(tilted > 0, ratio - skew * t, np.inf)

    def _mixing(self, values: Sequence[np.ndarray]) -> tuple[Any, np.ndarray, np.ndarray]:
        """The lam, chi and psi of a skewed distribution's w, whose mean is one."""
        return mixing_of(values[0], *values[2:3])

    def log_density(self, values: Sequence[np.ndarray], z: np.ndarray) -> np.ndarray:
        """Of items of one dimension and unit scale. `values` broadcast against them."""
        from scipy.special import betaln

        from hbcore.distributions import GH

        if self.kind == Mixing.STUDENT_T:
            (df,) = values
            return -(df + 1) / 2 * np.log1p(z**2 / df) - betaln(df / 2, 0.5) - np.log(df) / 2
        if self.kind == Mixing.LAPLACE:
            return -np.sqrt(2) * np.abs(z) - np.log(2) / 2
        return np.asarray(GH(*self._mixing(values), mu=-values[1], beta=values[1]).logpdf(z))

    def log_spherical(self, values: Sequence[np.ndarray], squares: np.ndarray, k: Any) -> np.ndarray:
        """The log-density of a symmetric distribution of unit scale in k dimensions, at this squared length."""
        from scipy.special import gammaln

        from hbcore.distributions import log_kv

        if self.kind == Mixing.STUDENT_T:
            (df,) = values
            peak = gammaln((df + k) / 2) - gammaln(df / 2) - k / 2 * np.log(np.pi * df)
            return peak - (df + k) / 2 * np.log1p(squares / df)
        squares = np.maximum(squares, 1e-300)
        bessel = log_kv(1 - k / 2, np.sqrt(2 * squares))
        return np.log(2) - k / 2 * np.log(2 * np.pi) + (2 - k) / 4 * np.log(squares / 2) + bessel

    def log_kernel(self, values: Sequence[np.ndarray], z: np.ndarray) -> np.ndarray:
        """The log-density of items whose columns are the last axis of z."""
        if self.dimension == 1:
            return self.log_density(values, z[..., 0])
        return self.log_spherical(values, np.square(z).sum(axis=-1), self.dimension)

    def log_of_sum(self, values: Sequence[np.ndarray], squares: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The log-density of sqrt(a) x + sqrt(b) y for two symmetric items. Arrays are shaped (draw, row)."""
        k, low, high = self.dimension, np.maximum(np.minimum(a, b), 1e-12), np.maximum(a, b)

        def scaled(values: Sequence[np.ndarray], variance: np.ndarray) -> np.ndarray:
            return self.log_spherical(values, squares / variance, k) - k / 2 * np.log(variance)

        if self.kind == Mixing.LAPLACE:  # partial fractions of the characteristic function
            low, wider = np.minimum(low, high * (1 - 1e-6)), scaled((), high)
            return wider + np.log((high - low * np.exp(scaled((), low) - wider)) / (high - low))
        # Given the share s of the two chi-squares that belongs to x, which is Beta(df / 2, df / 2), the sum is t
        # on 2 df. The trapezium rule in logit(s) must reach the shares at which either item alone explains the sum.
        (df,) = values
        reach = np.log1p((squares / (df * high)).max(axis=1, keepdims=True)) + 20 / np.sqrt(df)
        count = int(np.ceil(reach * np.sqrt(df + 4) / 2.6).max())
        total, mass = np.full(squares.shape, -np.inf), np.full(reach.shape, -np.inf)
        for logit in np.linspace(-reach, reach, 2 * count + 1):
            weight = -df * np.logaddexp(logit / 2, -logit / 2)
            variance = (low * (1 + np.exp(logit)) + high * (1 + np.exp(-logit))) / 2
            total, mass = np.logaddexp(total, weight + scaled([2 * df], variance)), np.logaddexp(mass, weight)
        return total - mass

    def mode(self, values: Sequence[np.ndarray]) -> float:
        """Of one such distribution. A skewed one's lies between -skew and its mean."""
        from scipy.optimize import minimize_scalar

        if not self.skewed:
            return 0.0
        skew = values[1].item()
        found = minimize_scalar(
            lambda share: -self.log_density(values, np.array(-share * skew)).item(),
            bounds=(0, 1),
            options={"xatol": 1e-10},
        )
        return -found.x * skew


def read_tails(form: StandardForm, family: str, effects: Mapping[str, str] | None) -> list[Tail]:
    """That of the errors comes first. With a formula for their scale, the likelihood has it instead."""
    if effects is not None and not isinstance(effects, Mapping):
        raise TypeError(f"effects must be a dict such as {{'school': 'student_t'}}, not {type(effects).__name__}")
    tails = [Tail(family, form)] if family in _MIXTURES and not form.predictors else []
    groups = {group.factor.name: group for group in form.groups}
    for name, chosen in (effects or {}).items():
        if name not in groups:
            raise ValueError(
                f"effects names {name!r}, but the grouping factors are {listing(groups) or 'none'}{hint(name, groups)}"
            )
        if as_choice(f"the distribution of {name}", chosen, ["gaussian", *_MIXTURES]) == "gaussian":
            continue
        tails.append(Tail(chosen, form, groups[name]))
    return tails
