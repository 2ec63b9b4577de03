"""All that a mixed model was given, and the choice of its engine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import as_choice
from hbcore._runtime import single_blas_thread
from hbcore.families.family import CATEGORIES
from hbcore.formula import Design
from hbcore.formula.design import FIRST_ROWS, HeldColumns
from hbcore.formula.sparse import is_sparse
from hbcore.mixed.chunks import ChunkSums
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import ContinuousRows
from hbcore.mixed.engines.response import ResponsePart
from hbcore.mixed.equations.probes import SOLVERS
from hbcore.mixed.families import Family
from hbcore.mixed.form.identifiability import check_groups
from hbcore.mixed.form.parent_groups import with_parent_groups
from hbcore.mixed.form.predictors import ZERO_INFLATION, JoinedDesign, StackedForm, join
from hbcore.mixed.form.related import Relations, relate
from hbcore.mixed.form.standard import StandardForm, blas_threads_for
from hbcore.mixed.parameters.given import Given, holds_beta
from hbcore.mixed.priors.shrinkage import has_mixture

if TYPE_CHECKING:
    from hbcore.mixed.engines.growing import DesignSums


@dataclass(frozen=True, eq=False)
class Statement:
    """The options are `MixedModel`'s. `titles` holds the names of the columns behind `variance_by` and `ar1`."""

    data: Design | ChunkSums
    family: Family
    relations: Relations | None
    effects: Mapping[str, str] | None
    titles: dict[str, str]
    priors: Mapping[str, Any] | None
    solver: str
    further: Mapping[str, Design] | None = None  # of the predictors other than the mean's
    sums: "DesignSums | None" = None  # of all the rows so far, if `data` has only their witnesses

    def engine(self) -> Engine:
        solver = as_choice("solver", self.solver, SOLVERS)
        if not isinstance(self.data, Design):
            engine = self.data._engine()
            engine.form.solver = solver
            return engine
        engine = self._from_rows(self.data)
        for each in engine.markers:
            each.check(engine.form, engine.shrunk is not None)
        if solver == "iterative" and engine.form.solver != solver:
            raise ValueError("solver='iterative' needs sparse relations; leave it out")
        return engine

    def holding(self, engine: Engine, given: Mapping[str, Any] | None, and_dropped: bool = False) -> "Statement":
        """With the coefficients of `given` in the offset; and if asked, those that `engine` dropped held at zero."""
        if not isinstance(self.data, Design):
            raise ValueError("holding beta needs the rows, and chunks keep only sums; put its part in an offset()")
        data, form, kept = with_parent_groups(self.data, self.relations), engine.form, engine.form.fixed.kept
        values = Given(given).of_beta(form.column_names, kept, len(form.of_mean.column_names))
        values[~kept & np.isnan(values) & and_dropped] = 0
        if form.trait_names:
            return replace(self, data=replace(data, held=HeldColumns(values, None)))
        own = {name: values[columns] for name, (_, columns) in zip(form.predictors, form.parts, strict=False)}
        further = self.further and {name: design.holding(own[name]) for name, design in self.further.items()}
        return replace(self, data=data.holding(values[: data.X.shape[1]]), further=further)

    def engine_for_fit(self, engine: Engine, given: Mapping[str, Any] | None) -> Engine:
        """From this statement's `engine`: one without priors, and with any held coefficients in its offset."""
        if holds_beta(given):
            engine = replace(self.holding(engine, given), priors=None).engine()
        return engine.for_fit()

    def _joined(self, design: Design) -> Design:
        if (ZERO_INFLATION in (self.further or ())) != self.family.is_inflated:
            raise ValueError("a zero-inflated family and the formula of its zero inflation go together")
        if self.further and not self.family.is_generalised:
            raise ValueError(f"dispersion= is not available for the {self.family.name} family; see variance_by=")
        categories = getattr(self.family, "predictors", ())
        if len(categories) > 1 and (has_mixture(self.priors) or any(len(names) > 1 for names in self.relations or ())):
            raise ValueError("a categorical model takes neither shrinkage priors nor one relation for several columns")
        return join(design, self.further, categories)

    def related(self, design: Design) -> Design:
        """With the factors and the columns of the equations."""
        constant_weights = self.family.is_gaussian and not self.effects and not _has_structured_residuals(design)
        design = with_parent_groups(design, self.relations)
        design = relate(_as_at_first(self._joined(design)), self.relations, constant_weights=constant_weights)
        reason = is_sparse(design.X) and self._needs_dense_X(design)
        return design.with_dense_X(reason) if reason else design

    def _from_rows(self, design: Design) -> Engine:
        with blas_threads_for(design) if self.sums is None else single_blas_thread():
            design = self.related(design)
            unshrunk = partial(
                _engine, family=self.family, titles=self.titles, effects=self.effects, solver=self.solver
            )
            if self.sums is not None:
                return unshrunk(design, sums=self.sums)
            if self.priors is None or not has_mixture(self.priors):
                return unshrunk(design)
            from hbcore.mixed.engines.shrunk import shrunk_engine

            n_traits = 1 if self.family.is_generalised else len(design.response_names)
            return shrunk_engine(design, self.priors, unshrunk, n_traits)

    def _needs_dense_X(self, design: Design) -> str | None:
        """The option that sparse fixed effects do not cover, if there is one."""
        options = {
            "a meta-analysis": "known_se" in design.row_values
            and [f.n_levels for f in design.factors] == [len(design.y)],
            "a shrinkage prior": has_mixture(self.priors),
            "rr()": self.family.is_generalised
            and any(
                own.name == "rr" and design.X.shape[1] <= 2 * factor.blocks[block]  # the term's columns are dense too
                for factor in design.factors
                for block, own in factor.structures.items()
            ),
            "a dense relation": any(getattr(factor, "loadings", None) is not None for factor in design.factors),
        }
        return next((name for name, is_used in options.items() if is_used), None)


def _as_at_first(design: Design) -> Design:
    """If it has taken more rows, its fields and its sparse fixed effects keep the priors that the first gave them."""
    if (first := design.encoder.memos.get(FIRST_ROWS)) is None:
        return design
    sds = first["flat sds"] or [own.sd for own in design.flat]  # it has none if its prior made X dense
    if design.flat and len(design.flat) != len(sds):
        raise ValueError("the new rows make a further fixed term sparse, which changes its prior; sample them all anew")
    flat = [each._replace(sd=sd) for each, sd in zip(design.flat, sds, strict=False)]
    shares = first.get("shares", {})
    factors = [replace(own, n_first=first["count"], first_shares=shares.get(own.name)) for own in design.factors]
    return replace(design, factors=factors, flat=flat)


def _has_structured_residuals(design: Design) -> bool:
    """Whether there are several traits, `variance_by` or `ar1`."""
    return bool(design.row_labels) or design.y.ndim > 1


def _engine(
    design: Design,
    family: Family,
    titles: dict[str, str],
    effects: Mapping[str, str] | None,
    solver: str,
    sums: "DesignSums | None" = None,
) -> Engine:
    """Parts other than the Gaussian one are imported on first use, which keeps the first plain fit quick."""
    response = _response(design, family, titles) if sums is None else sums.response_part(design)
    if all(group.loadings is None for group in response.form.groups):
        response.form.solver = solver
    if effects is None and (family.is_generalised or family.is_gaussian):
        return Engine(response)
    from hbcore.mixed.priors.tails import read_tails

    return Engine(response, read_tails(response.form, family.name, effects))


def _response(design: Design, family: Family, titles: dict[str, str]) -> ResponsePart:
    if family.is_generalised:
        from hbcore.mixed.engines.glmm import GlmRows

        kind = GlmRows
        if family.name in CATEGORIES:
            from hbcore.mixed.engines.categories import kind_of_rows

            kind = kind_of_rows(family)
        rows = kind(StackedForm(design) if isinstance(design, JoinedDesign) else StandardForm(design), family, design.y)
        check_groups(rows.form, rows.observed.has_residual)
        return rows
    if _has_structured_residuals(design):
        from hbcore.mixed.engines.structured import StructuredRecords

        return StructuredRecords(design, family, titles)
    form = StandardForm(design)
    check_groups(form, not form.known_scale)
    return ContinuousRows(form, design.y, family)
