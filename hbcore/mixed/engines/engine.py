"""What `MixedModel` needs from the part that knows its family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hbcore._native.base.rng import Stream
from hbcore._native.mme.layout import Layout
from hbcore._native.moves.mixed_sampler import MixedSampler, Move, Setup, State
from hbcore.mcmc import Variable
from hbcore.mixed.families import Family
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.parameters.table import ParameterTable, Scalar
from hbcore.mixed.priors.stated import Priors, Units

if TYPE_CHECKING:
    from hbcore.mixed.priors.tails import Tail


class Engine(ABC):
    """A design in standard form, with a response and its family."""

    form: StandardForm
    family: Family
    tails: Sequence["Tail"] = ()  # the laws of the errors and effects that are not Gaussian
    has_sigma = False
    constant_weights = False  # whether the sampler leaves the cross-products as they are

    @property
    @abstractmethod
    def title(self) -> str:
        """Such as "linear mixed model"."""

    def notes(self) -> list[str]:
        """Lines for a summary, on how the response was read."""
        return []

    def for_fit(self) -> "Engine":
        """The engine of the same model without its priors."""
        return self

    def scalars(self) -> list[Scalar]:
        """The parameters other than beta, sigma and the covariance matrices."""
        return [
            Scalar(name, {"above": each.least})
            for tail in self.tails
            for name, each in zip(tail.names, tail.parameters, strict=True)
        ]

    def parameters(self, given: Mapping[str, Any] | None = None) -> ParameterTable:
        return ParameterTable(self.form, self.has_sigma, self.scalars(), given)

    @abstractmethod
    def units(self) -> Units:
        """What default priors scale with."""

    def level_width(self) -> float:
        """The default prior sd of the effect of one of many fixed levels."""
        return self.units().fixed_width

    def priors(self, stated: Mapping[str, Any] | None) -> Priors:
        return Priors(self.form, self.units(), stated)

    @abstractmethod
    def chain(self, setup: Setup) -> tuple[State, list[Move]]:
        """One chain's state, and its moves in their order."""

    def sampler(self, setup: Setup, stream: Stream) -> MixedSampler:
        return MixedSampler(*self.chain(setup), stream)

    def variables(self) -> list[Variable]:
        """What the sampler records after beta and the scalar, and before the groups."""
        return []

    def before_sampling(self) -> None:
        """A place to warn."""


def make_setup(form: StandardForm, priors: Priors, plan: list[tuple[Layout, int, int]], recoding: Any = None) -> Setup:
    units = priors.units
    to_user = [units.scale * part for part in [*(group.to_user for group in form.by_size), form.fixed.to_user]]
    order, roots = [group.index for group in form.groups], [each.sd / units.scale for each in form.flat]
    return Setup(plan, priors, to_user, form.fixed.to_user @ units.origin, order, roots, recoding)
