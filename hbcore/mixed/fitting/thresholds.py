"""The likelihood of several traits of which some are threshold traits."""

from functools import cached_property
from typing import Any

import numpy as np

from hbcore._checks import as_choice
from hbcore._native.fitting.liability_propagation import LiabilityLikelihood, SiteResiduals
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.mme.iterative import IterativeLayout
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.structured import StructuredRecords
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.fixed_information import with_moves_of_beta
from hbcore.mixed.fitting.likelihood import Fields, takes_reml
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.fitting.structured import StructuredResiduals, unpaired
from hbcore.mixed.form.records import Apart
from hbcore.mixed.parameters.table import ParameterTable

_PASSES = 10  # of expectation propagation, for a typical value
_LEAST_GAIN = 1e-9
_MOST_VARIANCE = 100  # of a liability's effects; beyond it only their sign matters, and the likelihood is flat


class ThresholdLikelihood(StructuredResiduals):
    """See `LiabilityLikelihood`. "reml" integrates over beta too, and is the default if its coefficients are many."""

    def __init__(self, engine: Engine[StructuredRecords], options: Fields, table: ParameterTable) -> None:
        if options["quadrature"] is not None:
            raise ValueError("threshold traits are fitted by expectation propagation; leave quadrature out")
        method = options["method"] and as_choice("method", options["method"], ["ep", "ml", "reml"])
        is_restricted = takes_reml(engine.form, method)
        if any(getattr(group.factor, "rotated", False) for group in engine.form.groups):
            own = engine.response
            engine = Engine(StructuredRecords(own.form.design, own.family, own.titles, rotates=False))
            table = engine.parameters(table.stated)
        zeros: dict[str, dict] = {}
        for group, a, b in unpaired(engine.response.form, table):  # differences would move these by rounding alone
            zeros.setdefault(f"corr_{group.factor.name}", {})[group.factor.columns[a], group.factor.columns[b]] = 0
        table = engine.parameters(zeros | dict(table.stated or {})) if zeros else table
        super().__init__(engine, options | {"method": "reml" if is_restricted else "ml"}, table)
        assert engine.response.thresholds
        self.traits = engine.response.thresholds
        if separation := self.traits.separation():
            raise ValueError(
                f"there is {separation}, so its estimate is infinite; make that term random, or use sample()"
            )
        self.method = "reml" if is_restricted else "ep"
        self.method_in_words += " (expectation propagation)"
        self.point = np.r_[self.point, self.traits.first_thresholds()]

    @cached_property
    def cost(self) -> float:  # type: ignore[override]
        return _PASSES * (self.form.layout.cost + 10 * self.form.n * (self.form.n_dense + 10) ** 2)

    def new_objective(self, layout: Layout) -> MixedObjective:  # type: ignore[override]
        form, gram, records = self.form, self.engine.own_gram(), Apart(self.form.records, SiteResiduals)
        model = layout, gram, form.blocks, form.rows, form.new_pieces(gram, records), records
        options = self.point, self._unseen, self.floor, self.method == "reml"
        objective = LiabilityLikelihood(*model, *options, *self.traits.sites())
        objective.is_probed = isinstance(layout, IterativeLayout)
        return objective

    def search(self, objective: MixedObjective, tolerance: float, start: np.ndarray | None = None) -> End:
        return super().search(objective, max(tolerance, _LEAST_GAIN), start)

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
        return {name: float(point[place]) for name, place in self.table.places.items()}

    def other_steps(self) -> dict[int, float]:
        return dict.fromkeys(self.table.places.values(), 0.1)

    def parameters(self, variance: float) -> Fields:
        extras = self.extras_at(self.point)
        return super().parameters(variance) | extras | {"thresholds": self.traits.vector(extras)}

    def fault(self, estimate: Estimate) -> str | None:
        form = self.form
        for group in [group for group in form.groups if not group.factor.is_smooth]:
            traits, root = form.trait_of_column(group.factor.name), estimate.roots[group.index]
            variances = np.bincount(traits, np.square(root).sum(axis=1), len(form.names)) * form.boosts**2
            for a in self.traits.family.ordinals:
                if variances[a] > _MOST_VARIANCE and not estimate.given:
                    return (
                        f"{group.factor.name} all but decides {form.names[a]}, so that variance may be infinite; "
                        "use sample()"
                    )
        return super().fault(estimate)

    def beta_covariance(self, estimate: Estimate) -> Any:
        """A liability's beta moves with its variances and thresholds, so their errors add to its own."""
        return with_moves_of_beta(estimate, super().beta_covariance(estimate))
