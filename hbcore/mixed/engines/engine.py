"""A model in standard form, as the fits and the sampler use it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from hbcore._native.base.rng import Stream
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.layout import Layout
from hbcore._native.moves.interweaving import interweavings
from hbcore._native.moves.loadings import loading_moves
from hbcore._native.moves.mixed_sampler import MixedSampler
from hbcore._native.moves.state import Setup
from hbcore.mcmc import Variable
from hbcore.mixed.engines.markers import Markers, markers_of
from hbcore.mixed.engines.response import ResponsePart
from hbcore.mixed.families import Family
from hbcore.mixed.form.standard import StandardForm, rebuild
from hbcore.mixed.parameters.table import ParameterTable, Scalar
from hbcore.mixed.priors.stated import Priors

if TYPE_CHECKING:
    from hbcore.mixed.priors.tails import Tail

Part = TypeVar("Part", bound=ResponsePart)


class ShrunkPart(Protocol):
    """Coefficients with shrinkage priors. `Shrunk` is built from an engine of the other columns."""

    form: StandardForm
    priors: Any
    recipe: Any  # a function that builds the whole engine again, and its arguments

    def without_priors(self) -> "Engine": ...
    def variables(self) -> list[Variable]: ...
    def around(self, moves: list[Any], state: Any, setup: Setup) -> list[Any]: ...


@dataclass(frozen=True, eq=False)
class Engine(Generic[Part]):
    """A response part; the distributions of errors and effects that are not normal, the errors' first; and any
    coefficients with shrinkage priors. Each goes with the others.
    """

    response: Part
    tails: Sequence["Tail"] = ()
    shrunk: ShrunkPart | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (rebuild, self.shrunk.recipe) if self.shrunk else (Engine, (self.response, self.tails))

    @property
    def form(self) -> StandardForm:
        return (self.shrunk or self.response).form

    @cached_property
    def markers(self) -> list[Markers]:
        return markers_of(self.form)

    @property
    def family(self) -> Family:
        return self.response.family

    @property
    def has_sigma(self) -> bool:
        return self.response.has_sigma

    @property
    def constant_weights(self) -> bool:
        """Whether the sampler leaves the cross-products and the precisions as they are."""
        varies = self.tails or (self.form.groups and self.form.gram.n_hyperparameters)
        return self.response.constant_weights and not varies

    @property
    def title(self) -> str:
        return self.response.title + " with heavy tails" * (bool(self.tails) and not self.family.is_generalised)

    def notes(self) -> list[str]:
        """Lines for a summary."""
        lines = [*self.response.notes(), *(tail.describe() for tail in self.tails)]
        lines += [each.describe() for each in self.markers]
        if self.tails:
            what = "the mean linear predictor" if self.family.is_generalised else "the mean"
            centre = ", not the median or mode" * any(tail.skewed for tail in self.tails)
            lines.append(f"The intercept and the other fixed effects describe {what}{centre}.")
        return lines

    def for_fit(self) -> "Engine[Part]":
        """The engine of the same model without its priors."""
        if self.markers:
            raise ValueError("BayesC and BayesR need sample(); for GBLUP, use the GenomicRelationship itself")
        return self.shrunk.without_priors() if self.shrunk else self

    def with_response(self, response: Part) -> "Engine[Part]":
        return replace(self, response=response)

    def scalars(self) -> list[Scalar]:
        """The parameters other than beta, sigma and the covariance matrices."""
        return self.response.scalars() + [
            Scalar(name, {"above": each.least})
            for tail in self.tails
            for name, each in zip(tail.names, tail.parameters, strict=True)
        ]

    def parameters(self, given: Mapping[str, Any] | None = None) -> ParameterTable:
        return self._all_free if given is None else ParameterTable(self.form, self.has_sigma, self.scalars(), given)

    @cached_property
    def _all_free(self) -> ParameterTable:
        return ParameterTable(self.form, self.has_sigma, self.scalars())

    def priors(self, stated: Mapping[str, Any] | None) -> Priors:
        return self.shrunk.priors.of_equations if self.shrunk else self.response.priors(stated, self.tails)

    def variables(self) -> list[Variable]:
        """What the sampler records after beta and the scalar, and before the groups."""
        return self.response.variables() + (self.shrunk.variables() if self.shrunk else [])

    def own_relations(self) -> list[Any]:
        """The precisions among each factor's levels. Those with local scales are new, so that they can change."""
        own = {tail.group.index: tail.own_precision() for tail in self.tails if tail.group}
        return [own.get(f, relation) for f, relation in enumerate(self.form.gram.relations)]

    def own_gram(self) -> Gram:
        """One with those precisions, whose values can change too."""
        return self.form.gram.copy(self.own_relations())

    def sampler(self, setup: Setup, stream: Stream) -> MixedSampler:
        is_changed = self.tails or self.form.gram.n_hyperparameters
        state, moves = self.response.chain(setup, self.form, self.own_gram() if is_changed else None)
        if self.shrunk:
            moves = self.shrunk.around(moves, state, setup)
        if self.tails:
            from hbcore._native.moves.local_scales import EffectScales

            if self.tails[0].group is None:
                moves += self.response.error_moves(state, self.tails)
            moves += [EffectScales(state, tail, i) for i, tail in enumerate(self.tails) if tail.group]
        moves += [each.move(state) for each in self.markers]
        return MixedSampler(state, [*interweavings(state), *loading_moves(state), *moves], stream)


def make_setup(form: StandardForm, priors: Priors, plan: list[tuple[Layout, int, int]], recoding: Any = None) -> Setup:
    units = priors.units
    to_user = [units.scale * part for part in [*(group.to_user for group in form.by_size), form.fixed.to_user]]
    order, roots = [group.index for group in form.groups], [each.sd / units.scale for each in form.flat]
    return Setup(plan, priors, to_user, form.fixed.to_user @ units.origin, order, roots, recoding)
