"""Grouping factors whose levels are related, as by a pedigree."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import hint, listing
from hbcore.formula import Design, GroupingFactor

if TYPE_CHECKING:
    from hbcore.relations import Structure


@dataclass(eq=False)
class RelatedFactor(GroupingFactor):
    """Its levels are all the relation's ids, with or without rows."""

    structure: "Structure"

    @cached_property
    def levels(self) -> Any:
        return self.structure.ids.rename(self.name)

    @cached_property
    def precision(self) -> tuple[Any, float]:
        """A CSR matrix and its log-determinant."""
        structure = self.structure
        if structure.precision is not None:
            assert structure.log_determinant is not None
            return structure.precision, structure.log_determinant
        raise ValueError(f"the relation of {self.name} must be given by its precision")


def relate(design: Design, relations: Mapping[str, Any] | None) -> Design:
    if relations is None:
        return design
    from hbcore.relations import resolve

    if not isinstance(relations, Mapping):
        raise TypeError(f"relations must be a dict by grouping factor, not {type(relations).__name__}")
    names = [factor.name for factor in design.factors]
    for name in relations:
        if name not in names:
            raise ValueError(
                f"relations names {name!r}, but the grouping factors are {listing(names)}{hint(name, names)}"
            )
    factors = list(design.factors)
    for place, f in enumerate(factors):
        if f.name in relations:
            structure = resolve(relations[f.name], f.levels, name=f.name)
            codes = np.take(structure.places, f.codes)
            factors[place] = RelatedFactor(
                f.name, codes, len(structure), f.Z, f.columns, f.blocks, f.variable_levels, f.combinations, structure
            )
    return replace(design, factors=factors)
