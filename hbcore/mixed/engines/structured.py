"""A continuous response with several traits, variances that differ by group, or correlated errors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import listing
from hbcore._native.mme.gram import Gram
from hbcore._native.moves.gaussian import GaussianBlock
from hbcore._native.moves.state import Move, Setup, State
from hbcore._native.moves.structured import ResidualCovariance, StructuredState
from hbcore._native.moves.visit_covariance import VisitCovariance
from hbcore._runtime import warn
from hbcore.formula import Design
from hbcore.mcmc import Variable
from hbcore.mixed.engines.response import ResponsePart
from hbcore.mixed.families import Family
from hbcore.mixed.form.correlated import CorrelatedRecords, VisitRecords
from hbcore.mixed.form.identifiability import check_groups
from hbcore.mixed.form.outliers import describe_ties
from hbcore.mixed.form.related import RelatedFactor, group_alike
from hbcore.mixed.form.residual_formula import GROUP, OWNER, PLOTS, RESIDUAL, SUBJECT, TIME
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.traits import TraitForm
from hbcore.mixed.parameters.table import Scalar
from hbcore.mixed.priors.residuals import StructuredPriors
from hbcore.mixed.priors.stated import Units, gaussian_units, wide_sd

if TYPE_CHECKING:
    from hbcore.mixed.engines.thresholds import ThresholdTraits
    from hbcore.mixed.priors.tails import Tail

_MOST_JOINT = 24  # parameters of R that can move together with a block's variances
_ENTANGLED = 0.2  # effects for each value, from which a block's effects pin R down
_LEAST_SHARE = 0.1  # of the subjects with two given visits, below which filling in the rest mixes slowly
_FEW_EFFECTS = 0.05  # for each value, below which they hardly bear on R
_MOST_STEP_CORRELATION = 1 - 1e-6


class StructuredRecords(ResponsePart):
    """`titles` names the columns behind the residual structure, by their key in `Design.row_labels`."""

    form: TraitForm
    has_sigma = True
    thresholds: "ThresholdTraits | None" = None

    def __init__(self, design: Design, family: Family, titles: dict[str, str], rotates: bool = True) -> None:
        if "known_se" in design.row_values:
            raise ValueError("known_se fixes the residuals, so it cannot go with traits, variance_by, ar1 or residual")
        is_stated = RESIDUAL in design.encoder.memos
        if (design.y.ndim > 1 or is_stated) and any(factor.name == "residual" for factor in design.factors):
            raise ValueError("a grouping column cannot be named 'residual' in this model; rename it in the data")
        if is_stated and not family.is_gaussian:
            raise ValueError(f"of the residual structures, {family.name} errors take only ar1(time | id)")
        self.form = TraitForm(design, not family.is_gaussian, rotates, has_pole=family.name == "gh")
        self.family, self.titles = family, titles
        check_groups(self.form, self.form.records.name != PLOTS)  # there, an effect for each plot is the nugget
        _check_against_visits(self.form)
        if any(self.form.categories):
            from hbcore.mixed.engines.thresholds import ThresholdTraits  # it imports the GLMM's parts

            self.thresholds = ThresholdTraits(self.form)
            self.family = self.thresholds.family

    @property
    def title(self) -> str:
        title = f"{'threshold' if self.thresholds else 'linear'} {'mixed ' * bool(self.form.groups)}model"
        return f"multi-trait {title}" if len(self.form.names) > 1 else title

    def notes(self) -> list[str]:
        form, titles, lines = self.form, self.titles, []
        if len(form.names) > 1:
            counts = [f"{name} {trait.form.n:,}" for name, trait in zip(form.names, form.traits, strict=True)]
            lines.append(f"Traits: {', '.join(counts)}; in {len(form.observed):,} rows")
        if form.records.levels is not None:
            lines.append(f"Residual {'co' * bool(form.records.name)}variances differ by {titles.get(GROUP, 'group')}.")
        if form.records.serial:
            within = f" within {titles.get(SUBJECT, 'each subject')}" * (SUBJECT in form.design.row_labels)
            lines.append(f"Residuals are AR(1) in {titles.get(TIME, 'time')}{within}.")
        if isinstance(form.records, CorrelatedRecords):
            within = f" within {titles[OWNER]}" if OWNER in titles else ""
            lines.append(f"Residuals are {form.records.name} over {' and '.join(form.records.axes)}{within}.")
        if pairs := {(a, b) for _, a, b in np.argwhere(np.triu(form.records.unseen))}:
            names = listing(f"{form.records.labels[a]} with {form.records.labels[b]}" for a, b in sorted(pairs))
            where = " in some groups" * (form.records.n_groups > 1)
            owner = "subject" if form.records.name else "row"
            lines.append(f"No {owner} has {names}{where}, so the data say nothing of that residual correlation.")
        return lines + describe_ties(form.tied) + (self.thresholds.notes() if self.thresholds else [])

    def held(self, given: Any) -> Any:
        return self.thresholds.held(given) if self.thresholds else given

    def before_sampling(self) -> None:
        if self.thresholds:
            self.thresholds.before_sampling()

    def scalars(self) -> list[Scalar]:
        if self.thresholds:
            return self.thresholds.scalars()
        records = self.form.records
        if not records.serial:
            return []
        to_point = partial(_decay_coordinate, records.least_gap, records.may_alternate)
        phi = Scalar("phi", {"above": -1, "below": 1}, to_point)
        if self.form.p < np.count_nonzero(records.previous < 0):
            return [phi]
        # Fixed effects may span each subject's level. REML then does not see it, and may be highest at a random walk.
        most = _decay_coordinate(1, records.may_alternate, _MOST_STEP_CORRELATION)
        ridge = partial(_innovations_ridge, records.may_alternate)
        return [replace(phi, limits=(-most * records.may_alternate, most), ridge=ridge)]

    def units(self) -> Units:
        return Units(0.0, 1.0, 1.0, self.form.origin, 1.0, None)

    def level_sd(self, trait: int, n_levels: int) -> float:
        if self.thresholds and trait in self.thresholds.alone:
            return self.thresholds.alone[trait].level_sd(0, n_levels)
        return wide_sd(gaussian_units(*self.form.traits[trait], self.form.resistant), n_levels)

    def priors(self, stated: Mapping[str, Any] | None, tails: Sequence["Tail"] = ()) -> StructuredPriors:
        return StructuredPriors(self.form, self.units(), stated, tails, self.thresholds)

    def variables(self) -> list[Variable]:
        records = self.form.records
        groups = [] if records.levels is None else [records.levels]
        axes = groups + [records.labels] * (records.n_sds > 1)
        variables = [self.thresholds.variable()] if self.thresholds else []
        variables.append(Variable("sigma", tuple(map(len, axes)), axes))
        if len(records.labels) > 1:
            axes = [*groups, records.labels, records.labels]
            variables.append(Variable("corr_residual", tuple(map(len, axes)), axes, matrix="correlation"))
        return variables + [Variable("phi")] * records.serial

    def chain(self, setup: Setup, form: StandardForm, gram: Gram | None) -> tuple[State, list[Move]]:
        assert isinstance(form, TraitForm)
        is_skewed = self.family.name in ("nig", "gh")  # so that the errors' means depend on R
        gram, joint = gram or form.gram.copy(), -1 if is_skewed else _joint_block(form, setup.plan)
        # Local scales reweigh the records, liabilities are part of y, and shrunk coefficients may be taken from it.
        is_changed = not self.family.is_gaussian or bool(self.thresholds) or form.p < len(form.fixed_names)
        pieces = form.new_pieces(gram) if is_changed else form.pieces
        state = StructuredState(setup, gram, form.rows, pieces, form.records, is_changed)
        blocks = [GaussianBlock(state, planned, place == joint) for place, planned in enumerate(setup.plan)]
        if joint < 0 and _suits_filling_in(form, setup.priors):
            return state, [*blocks, VisitCovariance(state, form.records), ResidualCovariance(state, form.records, True)]
        liabilities = self.thresholds.moves(state, setup) if self.thresholds else []
        return state, [*liabilities, *blocks, ResidualCovariance(state, form.records, joint >= 0)]

    def error_moves(self, state: State, tails: Sequence["Tail"]) -> list[Move]:
        from hbcore._native.moves.local_scales import RecordScales

        return [RecordScales(state, tails[0], 0, self.form.blur)]


def _check_against_visits(form: TraitForm) -> None:
    """A subject's intercept adds a constant to S, which some structures can take up."""
    records = form.records
    if (
        not isinstance(records, VisitRecords)
        or records.name not in ("us", "homcs", "homtoep")
        or form.weights is not None
    ):
        return
    for factor in form.design.factors:
        if (
            not isinstance(factor, RelatedFactor)
            and "Intercept" in factor.columns
            and group_alike(factor.codes, records.own.owners)
        ):
            warn(
                f"The residual covariance already holds the variance of {factor.name}, so only their sum is identified"
            )


def _decay_coordinate(least_gap: float, may_alternate: bool, phi: float) -> float:
    """As `StructuredLikelihood` takes it."""
    step = abs(phi) ** least_gap
    if may_alternate:
        return math.atanh(math.copysign(step, phi))
    if phi < 0:
        raise ValueError("given['phi'] can be negative only if the times are whole steps apart")
    return step / (1 - step)


def _innovations_ridge(may_alternate: bool, x: float) -> tuple[float, float]:
    """-log(1 - u^2) and its slope, for the correlation u over a step that has this coordinate."""
    if may_alternate:
        return 2 * math.log(math.cosh(x)), 2 * math.tanh(x)
    return 2 * math.log1p(x) - math.log1p(2 * x), 2 / (1 + x) - 2 / (1 + 2 * x)


def _suits_filling_in(form: TraitForm, priors: Any) -> bool:
    """Whether the posterior of each covariance of visits is near an inverse Wishart, given the missed ones."""
    records = form.records
    if not isinstance(records, VisitRecords) or any(own.held for own in priors.residuals):
        return False
    has_enough = records.group_sizes.min() >= 4 * len(records.labels) and records.least_share >= _LEAST_SHARE
    return priors.residuals_are_default and has_enough


def _joint_block(form: TraitForm, plan: list) -> int:
    """The block whose variances R should move with, or -1 for none."""
    records, k = form.records, len(form.records.labels)
    size = records.structure.n_sds + records.structure.n_correlations if records.structure else k * (k + 1) // 2
    if (records.n_groups > 1 or records.name) and records.n_groups * size > _MOST_JOINT:
        return -1
    if records.name and form.gram.size < _FEW_EFFECTS * form.n:  # a joint evaluation would pass over the rows
        return -1
    sizes = [sum(math.prod(form.gram.shapes[f]) for f in layout.members) for layout, *_ in plan]
    return int(np.argmax(sizes)) if len(plan) == 1 or max(sizes) > _ENTANGLED * form.n else -1
