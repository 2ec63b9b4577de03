"""The registry of families."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import as_choice, listing

if TYPE_CHECKING:
    from hbcore._native.families.density import Density
    from hbcore.families.conditional import Conditional, Parameters
    from hbcore.families.links import Link
    from hbcore.families.shapes import Shape

NORMAL_MIXTURES = ("gaussian", "student_t", "laplace", "nig", "gh")  # errors that are added to the linear predictor

# The families of GLMMs. Each is the module of its name in this package, or the truncation of one.
GENERALISED = (
    "binomial",
    "poisson",
    "negative_binomial",
    "negative_binomial_1",
    "truncated_poisson",
    "truncated_negative_binomial",
    "gamma",
    "lognormal",
    "beta",
    "beta_binomial",
    "weibull",
    "tweedie",
)
CATEGORIES = ("ordinal", "categorical")  # GLMMs too, which are in mixed/families/categories.py
CENSORED = ("gaussian", "lognormal", "weibull", "gamma")  # those that take Surv()


@cache
def _load(
    name: str, is_inflated: bool = False, is_censored: bool = False
) -> tuple["Conditional", dict[str, "Density"]]:
    """A family's distribution, and its compiled log-density under each link."""
    from hbcore._native.families.density import Density
    from hbcore.families.zeros import Truncated, ZeroInflated

    if is_censored:
        base, densities = _load(name)
        return base, {link: Density(own, censor=True) for link, own in densities.items()}
    if is_inflated or name.startswith("truncated_"):
        base, densities = _load(name if is_inflated else name.removeprefix("truncated_"))
        wrapped = {link: Density(own, not is_inflated, is_inflated) for link, own in densities.items()}
        return ZeroInflated(base) if is_inflated else Truncated(base), wrapped
    module = import_module(f"hbcore.families.{name}")
    return module.Distribution(), module.DENSITIES


@dataclass(frozen=True)
class Family:
    name: str
    link: str
    is_inflated: bool = False  # whether it has zero inflation
    is_censored: bool = False
    has_scale_formula: bool = False  # whether errors that are added to the mean have `dispersion=`
    is_surveyed: bool = False  # whether they have sampling weights, which need each row's log-density

    @classmethod
    def named(
        cls,
        name: str,
        link: str | None,
        is_inflated: bool = False,
        is_censored: bool = False,
        has_scale_formula: bool = False,
        is_surveyed: bool = False,
    ) -> "Family":
        name = as_choice("family", name, [*NORMAL_MIXTURES, *GENERALISED, *CATEGORIES])
        is_plain = name in NORMAL_MIXTURES and link in (None, "identity")  # which needs no compiled density
        links = ["identity"] if is_plain else list(_load(name)[1])
        if is_inflated and not (cls(name, links[0]).is_count or name == "tweedie"):
            raise ValueError(f"zero_inflation is for counts, not for the {name} family; for amounts, use 'tweedie'")
        if is_censored and name not in CENSORED:
            raise ValueError(f"Surv() is for the families {listing(CENSORED)}, not for {name!r}")
        link = links[0] if link is None else as_choice(f"the link of {name}", link, links)
        of_errors = [flag and name in NORMAL_MIXTURES for flag in (has_scale_formula, is_surveyed)]
        return cls(name, link, bool(is_inflated), bool(is_censored), *of_errors)

    @property
    def title(self) -> str:
        name = self.name.replace("_", " ")
        if not self.is_inflated:
            return "censored " * self.is_censored + name
        return name.replace("truncated", "hurdle") if self.density.is_truncated else f"zero-inflated {name}"

    @property
    def is_gaussian(self) -> bool:
        return self.name == "gaussian" and not self.is_generalised

    @property
    def is_generalised(self) -> bool:
        """Whether the model is a GLMM, with a link and a log-density of its own."""
        needs_density = self.is_censored or self.has_scale_formula or self.is_surveyed
        return self.name in GENERALISED or self.link != "identity" or needs_density

    @property
    def is_exponential(self) -> bool:
        """Whether its score is a multiple of the response less the mean, as in a classical GLM."""
        names = "gaussian", "binomial", "poisson", "negative_binomial", "gamma", "tweedie"
        return self.name in names and not (self.is_inflated or self.is_censored)

    @property
    def is_linear(self) -> bool:
        """Whether the mean is the linear predictor."""
        return self.link == "identity" and self.name in NORMAL_MIXTURES

    @property
    def takes_precisions(self) -> bool:
        """Whether `weights` are precisions of errors. Otherwise they multiply each row's log-likelihood."""
        return self.name in NORMAL_MIXTURES and not self.is_censored

    @property
    def has_units(self) -> bool:
        """Whether it is a GLMM whose linear predictor has those of the response, or a power of them."""
        return self.is_generalised and self.link in ("identity", "inverse", "sqrt")

    @property
    def dispersion_name(self) -> str:
        """As a parameter. Gaussian errors have a sigma, whether or not they have a link or are censored."""
        return "sigma" if self.name == "gaussian" else "dispersion"

    @property
    def shapes(self) -> tuple["Shape", ...]:
        return self.distribution.shapes if self.is_generalised else ()

    @property
    def is_count(self) -> bool:
        """Binary outcomes are counts too."""
        return self.is_generalised and self.distribution.is_count

    @property
    def has_linked_mean(self) -> bool:
        """Whether the mean is the inverse link, which truncation and zero inflation change."""
        return not self.is_generalised or self.distribution.has_linked_mean

    @property
    def distribution(self) -> "Conditional":
        return _load(self.name, self.is_inflated)[0]

    @property
    def density(self) -> "Density":
        return _load(self.name, self.is_inflated, self.is_censored)[1][self.link]

    @property
    def link_function(self) -> "Link":
        from hbcore.families.links import LINKS

        if self.link in ("identity", "log") and self.name in GENERALISED and self.distribution.is_chance:
            return LINKS[f"{self.link} of a chance"]
        return LINKS["positive identity" if self.link == "identity" and not self.is_linear else self.link]

    @property
    def latent_variance(self) -> float | None:
        """Of the error on the scale of the link, if each trial is a threshold on that scale."""
        is_threshold = self.name in ("binomial", "beta_binomial") and self.has_linked_mean
        return self.link_function.latent_variance if is_threshold else None

    def at(self, eta: np.ndarray, values: Mapping[str, Any], trials: Any = 1.0) -> "Parameters":
        """`values` has the dispersion, the logit of the zero inflation and the shapes, if the family has those."""
        from hbcore.families.conditional import Parameters

        fields = {self.dispersion_name: "dispersion", "dispersion": "dispersion", "zero_inflation": "zero_inflation"}
        own = {field: values[name] for name, field in fields.items() if name in values}
        return Parameters(
            self.link_function, eta, trials, **own, shapes=tuple(values[each.name] for each in self.shapes)
        )

    def response_mean(self, eta: np.ndarray, values: Mapping[str, Any]) -> np.ndarray:
        """Of one trial."""
        return self.mean(eta) if self.has_linked_mean else self.distribution.mean(self.at(eta, values))

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The inverse of the link; for the binomial, the chance of a success."""
        return eta if self.is_linear else self.link_function.inverse(eta)
