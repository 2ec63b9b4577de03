"""A joint density with the known values put in, and with what has a closed form integrated out."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from hbcore.hierarchy import conjugacy, gaussian, recursions
from hbcore.hierarchy.conjugacy import Elimination
from hbcore.hierarchy.nodes import Known, Part, fixing
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Support

_MOST_JOINT_VALUES = 1024  # of the discrete nodes that one sum ties together


class Reduction:
    """The product of the `counted` parts' densities, as a function of those that are `left`.

    The entries of `terms` add up to its logarithm. Integration goes from the data upwards, and stops below any
    continuous node that is left: taking away that node's scale would leave a funnel that no coordinates can undo.

    `largest` gives the largest value seen of some unbounded counts, which are then summed out too. The parts that
    are `kept` are left in any case.
    """

    def __init__(
        self,
        counted: Sequence[Part],
        known: Known,
        collapse: bool = True,
        largest: Mapping[Part, int] | None = None,
        kept: Collection[Part] = (),
    ) -> None:
        self.known, self.fix = known, fixing(known)
        self.left = [part for part in counted if part not in known]
        for part in self.left:
            if part.recipe.never_latent:
                raise ValueError(
                    f"{part.name} has unknown values that other data depend on; {part.recipe.never_latent}"
                )
        kept = {*kept, *(part for part in self.left if part.recipe.is_ordered)}
        self.priors = {part: self.fix(part.recipe.density) for part in counted}
        self.terms = [*self.priors.values(), *(self.fix(part.recipe.inside) for part in counted if part in known)]
        self.eliminations: list[Elimination] = []
        if not collapse:
            return
        summed = [part for part in self.left if self._can_be_summed(part)]
        self._each(partial(self._sum_if_cheap, largest=largest or {}), summed)
        normal = [part for part in self.left if part.recipe.support is Support.REAL and part not in kept]
        size = sum(part.variable.size for part in normal)
        others = [
            part for part in self.left if part.recipe.support not in (Support.REAL, Support.COUNT) and part not in kept
        ]
        # Integrating out one node may leave another non-conjugate, so the larger is taken first.
        self._each(self._integrate_if_lowest, [part for part in others if part.variable.size > size])
        if normal:
            if not self._integrate_states(normal):
                self._integrate_block(normal)
            self._each(self._integrate_if_lowest, [part for part in others if part in self.left])

    def _integrate_block(self, normal: Sequence[Part]) -> None:
        self._accept(gaussian.integrate_block(normal, self.terms, set(self.left).difference(normal)))

    def _integrate_states(self, normal: Sequence[Part]) -> bool:
        """With the states of scans in place of their innovations. It is undone unless all those are integrated out."""
        before = self.terms, self.left, [*self.eliminations]
        lowest = [part for part in normal if not any(part in other.parents for other in self.left)]
        self._each(recursions.in_states, [part for part in lowest if part.variable.size > 1])
        if states := [part for part in self.left if part not in before[1]]:
            self._integrate_block([part for part in self.left if part in normal] + states)
            if not any(part in self.left for part in states):
                return True
        self.terms, self.left, self.eliminations = before
        return False

    def _can_be_summed(self, part: Part) -> bool:
        ends = (
            end
            for other in self.left
            if other.recipe.support is Support.INTERVAL
            for end in (other.recipe.lower, other.recipe.upper)
        )
        return part.recipe.support is Support.COUNT and not any(end and part.variable in end.variables for end in ends)

    def _sum_if_cheap(self, part: Part, terms: Sequence[Op], largest: Mapping[Part, int]) -> Elimination | None:
        """A sum ties together all the nodes in its terms, and summing those too costs the product of their counts."""
        variables = set().union(*(term.variables for term in terms)) - {part.variable}
        tied = [other for other in self.left if other.variable in variables and other.recipe.support is Support.COUNT]
        counts = [count for count in map(conjugacy.count_values, tied) if count <= conjugacy.FEW_VALUES]
        if math.prod(counts) > _MOST_JOINT_VALUES:
            return None
        if not (chain := part.recipe.chain):
            return conjugacy.sum_out(part, terms, largest, None)
        if self.priors[part] not in terms:
            return None
        chain = chain._replace(log_initial=self.fix(chain.log_initial), log_moves=self.fix(chain.log_moves))
        return conjugacy.sum_out(part, [term for term in terms if term is not self.priors[part]], largest, chain)

    def _integrate_if_lowest(self, part: Part, terms: Sequence[Op]) -> Elimination | None:
        return None if any(part in other.parents for other in self.left) else conjugacy.integrate_out(part, terms)

    def _each(self, eliminate: Callable[[Part, Sequence[Op]], Elimination | None], parts: Sequence[Part]) -> None:
        for part in reversed(parts):
            if terms := [term for term in self.terms if part.variable in term.variables]:
                self._accept(eliminate(part, terms))

    def _accept(self, elimination: Elimination | None) -> None:
        if elimination:
            gone = {part.variable for part in elimination.parts}
            self.terms = [term for term in self.terms if gone.isdisjoint(term.variables)] + elimination.terms
            self.left = [part for part in self.left if part.variable not in gone] + elimination.added
            self.eliminations.append(elimination)
