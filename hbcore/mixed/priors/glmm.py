"""The priors of a GLMM: with those of its family's shapes, and in the units of its linear predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hbcore.families.shapes import Shape
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.units import column_units
from hbcore.mixed.priors.stated import Priors, Units


class GlmmPriors(Priors):
    def __init__(
        self,
        form: StandardForm,
        units: Units,
        stated: Mapping[str, Any] | None,
        tails: Sequence[Any],
        shapes: Sequence[Shape],
    ) -> None:
        self._shapes = shapes
        super().__init__(form, units, stated, tails)
        for shape in shapes:
            self.tails[shape.name] = shape.prior(shape.name, self._stated)
            self.descriptions[shape.name] = self.tails[shape.name].description
        if (unit := self.learnt("unit", form.unit)) != 1 and "orthonormal" in self.descriptions["beta"]:
            self.descriptions["beta"] += f"; those of the mean are in units of {unit:.4g}"

    @property
    def spreads(self) -> np.ndarray:
        return super().spreads * self._form.unit

    def _own_names(self) -> list[str]:
        return super()._own_names() + [shape.name for shape in self._shapes]

    def _sizes(self, group: Group) -> tuple[Any, Any]:
        units = column_units(group, self._form.unit)
        own = units if np.ptp(units) else units.item(0)
        return self.units.spread * own, self.units.scale * own

    def _standardised(self, group: Group) -> np.ndarray:
        units = column_units(group, self._form.unit)[:, None]
        return super()._standardised(replace(group, to_user=group.to_user / units))
