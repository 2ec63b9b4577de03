"""Heavy-tailed and skewed laws for a mixed model's errors or effects: their names, parameters and priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hbcore._checks import as_choice, hint, listing
from hbcore._native.families.mixture import Mixing, Mixture
from hbcore.distributions import Gamma, LogNormal, Normal
from hbcore.distributions.base import Continuous
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.standard import Group, StandardForm, starts_with_intercept
from hbcore.mixed.priors.stated import Priors, Units


@dataclass(frozen=True)
class Parameter:
    name: str
    least: float
    start: float
    default: Continuous


_DF = Parameter("df", 1.0, 5.0, Gamma(2.0, 0.1))  # above one, so that the law has a mean
_SHAPE = Parameter("shape", 0.0, 1.0, LogNormal(0.5, 1.5))
_SKEW = Parameter("skew", -np.inf, 0.0, Normal(0.0, 2.0))
_LAM = Parameter("lam", -np.inf, -0.5, Normal(0.0, 2.0))
_LAWS = {
    "student_t": ("Student-t", Mixing.STUDENT_T, (_DF,)),
    "laplace": ("Laplace", Mixing.LAPLACE, ()),
    "nig": ("NIG", Mixing.NIG, (_SHAPE, _SKEW)),
    "gh": ("GH", Mixing.GH, (_SHAPE, _SKEW, _LAM)),
}


class Tail:
    """The law of one grouping factor's effects or, without a group, of the errors."""

    def __init__(self, law: str, form: StandardForm, group: Group | None = None) -> None:
        self.law, self.group, self.owner = law, group, None if group is None else group.factor.name
        self.title, self.kind, self.parameters = _LAWS[law]
        self.skewed = _SKEW in self.parameters
        self.n, self.dimension = (form.n, 1) if group is None else (group.factor.n_levels, len(group.factor.columns))
        self.names = [each.name + (f"_{self.owner}" if group else "") for each in self.parameters]
        self.contrasts = None
        self.ones = None  # for a skewed law: the items that add one to every row, if the fixed effects can as well
        if self.skewed and form.constant is not None:
            if group is None:
                self.ones = np.sqrt(form.weighted(np.ones(form.n)))
            elif starts_with_intercept(group.factor, group.terms[0]):
                self.ones = np.ones(self.n)

    def mixture(self, n: int | None = None) -> Mixture:
        return Mixture(self.kind, n or self.n, self.dimension)

    def describe(self) -> str:
        subject = "Errors" if self.group is None else f"Effects of {self.owner}"
        scale = "" if self.kind == Mixing.LAPLACE else "; their Std.Dev. is a scale, below the law's own sd"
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
        """The lam, chi and psi of a skewed law's w, whose mean is one."""
        from hbcore.distributions import log_kv

        shape, lam = values[0], values[2] if self.kind == Mixing.GH else -0.5
        mean = np.exp(log_kv(lam + 1, shape) - log_kv(lam, shape))
        return lam, shape / mean, shape * mean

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

    def log_kernel(self, values: Sequence[np.ndarray], z: np.ndarray) -> np.ndarray:
        """The log-density up to a constant, of items whose columns are the last axis of z."""
        from hbcore.distributions import log_kv

        if (k := self.dimension) == 1:
            return self.log_density(values, z[..., 0])
        squares = np.square(z).sum(axis=-1)
        if self.kind == Mixing.STUDENT_T:
            return -(values[0] + k) / 2 * np.log1p(squares / values[0])
        return (2 - k) / 4 * np.log(squares) + log_kv(1 - k / 2, np.sqrt(2 * squares))

    def mode(self, values: Sequence[np.ndarray]) -> float:
        """Of one such law. A skewed one's lies between -skew and its mean."""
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
    """That of the errors comes first."""
    if effects is not None and not isinstance(effects, Mapping):
        raise TypeError(f"effects must be a dict such as {{'school': 'student_t'}}, not {type(effects).__name__}")
    tails, groups = [Tail(family, form)] if family in _LAWS else [], {g.factor.name: g for g in form.groups}
    for name, law in (effects or {}).items():
        if name not in groups:
            raise ValueError(
                f"effects names {name!r}, but the grouping factors are {listing(groups) or 'none'}{hint(name, groups)}"
            )
        if as_choice(f"the law of {name}", law, ["gaussian", *_LAWS]) == "gaussian":
            continue
        tails.append(Tail(law, form, groups[name]))
        if isinstance(groups[name].factor, RelatedFactor):
            raise ValueError(f"the levels of {name} are related, so their effects must be Gaussian")
        if tails[-1].skewed and tails[-1].dimension > 1:
            raise ValueError(
                f"a skewed law is for a factor with one effect a level, and {name} has "
                f"{listing(groups[name].factor.columns)}; use 'student_t' or 'laplace'"
            )
    return tails


def describe_tails(tails: Sequence[Tail], identity_link: bool) -> list[str]:
    what = "the mean" if identity_link else "the mean linear predictor"
    centre = ", not the median or mode." if any(tail.skewed for tail in tails) else "."
    return [*(tail.describe() for tail in tails), f"The intercept and the other fixed effects describe {what}{centre}"]


class TailPriors(Priors):
    """`laws` and `starts` hold the tails' parameters by name."""

    def __init__(
        self, form: StandardForm, units: Units, stated: Mapping[str, Any] | None, tails: Sequence[Tail]
    ) -> None:
        self._parameters = {name: each for t in tails for name, each in zip(t.names, t.parameters, strict=True)}
        super().__init__(form, units, stated)
        self.laws: dict[str, Continuous] = {}
        self.starts: dict[str, float] = {}
        for name, parameter in self._parameters.items():
            law = self.laws[name] = self._stated.get(name, parameter.default)
            if not isinstance(law, Continuous) or law.batch_shape:
                raise TypeError(f"the prior of {name} must be one continuous law, not {law!r}")
            cut = law.support()[0] < parameter.least
            self.descriptions[name] = f"{law!r}, above {parameter.least:g}" if cut else repr(law)
            self.starts[name] = parameter.start
            if name in self._stated:
                if not (mass := law.sf(parameter.least)) > 1e-12:
                    raise ValueError(f"the prior of {name} must allow values above {parameter.least:g}, unlike {law!r}")
                self.starts[name] = float(np.clip(parameter.start, *law.isf(mass * np.array([0.9, 0.1]))))

    def _own_names(self) -> list[str]:
        return [*super()._own_names(), *self._parameters]
