"""The registry of families."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from hbcore._checks import as_choice

if TYPE_CHECKING:
    from hbcore._native.families.density import Density
    from hbcore.mixed.families.conditional import Conditional
    from hbcore.mixed.families.links import Link

NORMAL_MIXTURES = ("gaussian", "student_t", "laplace", "nig", "gh")  # errors that are added to the linear predictor

# The families of GLMMs. Each is the module of its name in this package, or the truncation of one.
GENERALISED = (
    "binomial",
    "poisson",
    "negative_binomial",
)


@cache
def _load(name: str) -> tuple["Conditional", dict[str, "Density"]]:
    """A family's distribution, and its compiled log-density under each link."""
    module = import_module(f"hbcore.mixed.families.{name}")
    return module.Distribution(), module.DENSITIES


@dataclass(frozen=True)
class Family:
    name: str
    link: str

    @classmethod
    def named(cls, name: str, link: str | None) -> "Family":
        name = as_choice("family", name, [*NORMAL_MIXTURES, *GENERALISED])
        links = list(_load(name)[1]) if name in GENERALISED else ["identity"]
        return cls(name, links[0] if link is None else as_choice(f"the link of {name}", link, links))

    @property
    def is_gaussian(self) -> bool:
        return self.name == "gaussian"

    @property
    def is_discrete(self) -> bool:
        """Whether the response is binary or a count."""
        return self.name in GENERALISED

    @property
    def distribution(self) -> "Conditional":
        return _load(self.name)[0]

    @property
    def density(self) -> "Density":
        return _load(self.name)[1][self.link]

    @property
    def link_function(self) -> "Link":
        from hbcore.mixed.families.links import LINKS

        return LINKS[self.link]

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The inverse of the link; for the binomial, the chance of a success."""
        return eta if self.link == "identity" else self.link_function.inverse(eta)
