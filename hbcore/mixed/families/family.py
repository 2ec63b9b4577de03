"""The registry of families."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import as_choice

if TYPE_CHECKING:
    from hbcore._native.families.density import Density
    from hbcore.mixed.families.conditional import Conditional, Parameters
    from hbcore.mixed.families.links import Link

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
)


@cache
def _load(name: str, is_inflated: bool = False) -> tuple["Conditional", dict[str, "Density"]]:
    """A family's distribution, and its compiled log-density under each link."""
    from hbcore._native.families.density import Density
    from hbcore.mixed.families.zeros import Truncated, ZeroInflated

    if is_inflated or name.startswith("truncated_"):
        base, densities = _load(name if is_inflated else name.removeprefix("truncated_"))
        wrapped = {link: Density(own, not is_inflated, is_inflated) for link, own in densities.items()}
        return ZeroInflated(base) if is_inflated else Truncated(base), wrapped
    module = import_module(f"hbcore.mixed.families.{name}")
    return module.Distribution(), module.DENSITIES


@dataclass(frozen=True)
class Family:
    name: str
    link: str
    is_inflated: bool = False  # whether it has zero inflation

    @classmethod
    def named(cls, name: str, link: str | None, is_inflated: bool = False) -> "Family":
        name = as_choice("family", name, [*NORMAL_MIXTURES, *GENERALISED])
        links = list(_load(name)[1]) if name in GENERALISED else ["identity"]
        if is_inflated and not cls(name, links[0]).is_count:
            raise ValueError(f"zero_inflation is for counts, not for the {name} family")
        return cls(name, links[0] if link is None else as_choice(f"the link of {name}", link, links), bool(is_inflated))

    @property
    def title(self) -> str:
        name = self.name.replace("_", " ")
        if not self.is_inflated:
            return name
        return name.replace("truncated", "hurdle") if self.density.is_truncated else f"zero-inflated {name}"

    @property
    def is_gaussian(self) -> bool:
        return self.name == "gaussian"

    @property
    def is_generalised(self) -> bool:
        """Whether the model is a GLMM, with a link and a log-density of its own."""
        return self.name in GENERALISED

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
        return _load(self.name, self.is_inflated)[1][self.link]

    @property
    def link_function(self) -> "Link":
        from hbcore.mixed.families.links import LINKS

        return LINKS[self.link]

    @property
    def latent_variance(self) -> float | None:
        """Of the error on the scale of the link, if each trial is a threshold on that scale."""
        return self.link_function.latent_variance if self.is_count and self.has_linked_mean else None

    def at(self, eta: np.ndarray, values: Mapping[str, Any], trials: Any = 1.0) -> "Parameters":
        """`values` has the dispersion and the logit of the zero inflation, if the family has those."""
        from hbcore.mixed.families.conditional import Parameters

        own = {name: values[name] for name in ("dispersion", "zero_inflation") if name in values}
        return Parameters(self.link_function, eta, trials, **own)

    def response_mean(self, eta: np.ndarray, values: Mapping[str, Any]) -> np.ndarray:
        """Of one trial."""
        return self.mean(eta) if self.has_linked_mean else self.distribution.mean(self.at(eta, values))

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The inverse of the link; for the binomial, the chance of a success."""
        return eta if self.link == "identity" else self.link_function.inverse(eta)
