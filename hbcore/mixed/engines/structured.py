"""A continuous response with several traits, variances that differ by group, or AR(1) errors."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import listing
from hbcore._native.mme.gram import Gram
from hbcore._native.moves.gaussian import GaussianBlock
from hbcore._native.moves.state import Move, Setup, State
from hbcore._native.moves.structured import ResidualCovariance, StructuredState
from hbcore.formula import Design
from hbcore.mcmc import Variable
from hbcore.mixed.engines.response import ResponsePart
from hbcore.mixed.families import Family
from hbcore.mixed.form.identifiability import check_groups
from hbcore.mixed.form.outliers import describe_ties
from hbcore.mixed.form.records import GROUP, SUBJECT, TIME
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.traits import TraitForm
from hbcore.mixed.parameters.table import Scalar
from hbcore.mixed.priors.residuals import StructuredPriors
from hbcore.mixed.priors.stated import Units

if TYPE_CHECKING:
    from hbcore.mixed.priors.tails import Tail

_MOST_JOINT = 24  # parameters of R that can move together with a block's variances
_ENTANGLED = 0.2  # effects for each value, from which a block's effects pin R down


class StructuredRecords(ResponsePart):
    """`titles` names the columns behind the residual structure, by their key in `Design.row_labels`."""

    form: TraitForm
    has_sigma = True

    def __init__(self, design: Design, family: Family, titles: dict[str, str]) -> None:
        if "known_se" in design.row_values:
            raise ValueError("known_se fixes the residuals, so it cannot go with several traits, variance_by or ar1")
        if design.y.ndim > 1 and any(factor.name == "residual" for factor in design.factors):
            raise ValueError("a grouping column cannot be named 'residual' with several traits; rename it in the data")
        self.form, self.family, self.titles = TraitForm(design, not family.is_gaussian), family, titles
        check_groups(self.form, True)

    @property
    def title(self) -> str:
        title = "linear mixed model" if self.form.groups else "linear model"
        return f"multi-trait {title}" if len(self.form.names) > 1 else title

    def notes(self) -> list[str]:
        form, titles, lines = self.form, self.titles, []
        if len(form.names) > 1:
            counts = [f"{name} {trait.form.n:,}" for name, trait in zip(form.names, form.traits, strict=True)]
            lines.append(f"Traits: {', '.join(counts)}; in {len(form.observed):,} rows")
        if form.records.levels is not None:
            lines.append(f"Residual variances differ by {titles.get(GROUP, 'group')}.")
        if form.records.serial:
            within = f" within {titles.get(SUBJECT, 'each subject')}" * (SUBJECT in form.design.row_labels)
            lines.append(f"Residuals are AR(1) in {titles.get(TIME, 'time')}{within}.")
        if pairs := {(a, b) for _, a, b in np.argwhere(np.triu(form.records.together == 0))}:
            names = listing(f"{form.names[a]} with {form.names[b]}" for a, b in sorted(pairs))
            where = " in some groups" * (form.records.n_groups > 1)
            lines.append(f"No row has {names}{where}, so the data say nothing of that residual correlation.")
        return lines + describe_ties(form.tied)

    def scalars(self) -> list[Scalar]:
        records = self.form.records
        to_point = partial(_decay_coordinate, records.least_gap, records.may_alternate) if records.serial else None
        return [Scalar("phi", {"above": -1, "below": 1}, to_point)] * records.serial

    def units(self) -> Units:
        return Units(0.0, 1.0, 1.0, self.form.origin, 1.0, None)

    def priors(self, stated: Mapping[str, Any] | None, tails: Sequence["Tail"] = ()) -> StructuredPriors:
        return StructuredPriors(self.form, self.units(), stated, tails)

    def variables(self) -> list[Variable]:
        form, t = self.form, len(self.form.names)
        groups = [] if form.records.levels is None else [form.records.levels]
        axes = groups + [form.names] * (t > 1)
        variables = [Variable("sigma", tuple(map(len, axes)), axes)]
        if t > 1:
            axes = [*axes, form.names]
            variables.append(Variable("corr_residual", tuple(map(len, axes)), axes, matrix="correlation"))
        return variables + [Variable("phi")] * form.records.serial

    def chain(self, setup: Setup, form: StandardForm, gram: Gram | None) -> tuple[State, list[Move]]:
        assert isinstance(form, TraitForm)
        gram, joint = gram or form.gram.copy(), _joint_block(form, setup.plan)
        # Local scales reweigh the records, and shrunk coefficients outside the equations are taken from y.
        is_changed = not self.family.is_gaussian or form.p < len(form.fixed_names)
        pieces = form.new_pieces(gram) if is_changed else form.pieces
        state = StructuredState(setup, gram, form.rows, pieces, form.records, is_changed)
        blocks = [GaussianBlock(state, planned, place == joint) for place, planned in enumerate(setup.plan)]
        return state, [*blocks, ResidualCovariance(state, form.records, joint >= 0)]

    def error_moves(self, state: State, tails: Sequence["Tail"]) -> list[Move]:
        from hbcore._native.moves.local_scales import RecordScales

        return [RecordScales(state, tails[0], 0, self.form.blur)]


def _decay_coordinate(least_gap: float, may_alternate: bool, phi: float) -> float:
    """As `StructuredLikelihood` takes it."""
    step = abs(phi) ** least_gap
    if may_alternate:
        return math.atanh(math.copysign(step, phi))
    if phi < 0:
        raise ValueError("given['phi'] can be negative only if the times are whole steps apart")
    return step / (1 - step)


def _joint_block(form: TraitForm, plan: list) -> int:
    """The block whose variances R should move with, or -1 for none."""
    t, n_groups = len(form.names), form.records.n_groups
    if n_groups > 1 and n_groups * t * (t + 1) // 2 > _MOST_JOINT:
        return -1
    sizes = [sum(math.prod(form.gram.shapes[f]) for f in layout.members) for layout, *_ in plan]
    return int(np.argmax(sizes)) if len(plan) == 1 or max(sizes) > _ENTANGLED * form.n else -1
