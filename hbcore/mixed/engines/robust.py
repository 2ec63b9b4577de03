"""The engines of models whose errors or random effects have heavy-tailed or skewed laws."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hbcore._native.families.mixture import Mixing
from hbcore._native.mme.gram import Gram
from hbcore._native.moves.gaussian import GaussianBlock, GaussianState, RowState
from hbcore._native.moves.leaps import Leaps
from hbcore._native.moves.local_scales import EffectScales, ErrorScales
from hbcore._native.moves.mixed_sampler import Move, Setup, State
from hbcore.mixed.engines.discrete import DiscreteEngine
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import GaussianEngine
from hbcore.mixed.families import Family
from hbcore.mixed.form.identifiability import check_groups
from hbcore.mixed.form.standard import Response, StandardForm
from hbcore.mixed.priors.stated import Units
from hbcore.mixed.priors.tails import Tail, TailPriors, describe_tails, read_tails

_TIED_SHARE, _FEWEST_TIED = 0.2, 5  # rows with one value, from which a law could collapse onto it
_FENCE = 10  # times the range of the central 80% of the response
_FARTHEST = 1e30  # typical residuals; four squares of it must have a finite product


class TailedEngine(Engine):
    """What the engines with mixtures share."""

    constant_weights = False

    def priors(self, stated: Mapping[str, Any] | None) -> TailPriors:
        return TailPriors(self.form, self.units(), stated, self.tails)

    def own_gram(self) -> Gram:
        """One whose values can change, and the precisions of the factors that have a mixture."""
        mixed = {tail.group.index: np.ones(tail.n) for tail in self.tails if tail.group}
        return self.form.gram.copy([mixed.get(f, relation) for f, relation in enumerate(self.form.gram.relations)])

    def effect_scales(self, state: State) -> list[Move]:
        return [EffectScales(state, tail, i, self.form.constant) for i, tail in enumerate(self.tails) if tail.group]


def robust_engine(form: StandardForm, family: Family, effects: Mapping[str, str] | None) -> Engine | None:
    """None if every law is Gaussian."""
    if not (tails := read_tails(form, family.name, effects)):
        return None
    if not family.is_discrete:
        check_groups(form, not form.known_scale)
        return RobustEngine(form, form.design.y, tails)
    engine = RobustDiscreteEngine(form, family, form.design.y, tails)
    check_groups(form, engine.counts.is_binary)
    return engine


def _clipped(y: np.ndarray, fence: float) -> np.ndarray:
    low, high = np.quantile(y, [0.1, 0.9])
    return np.clip(y, low - fence * (high - low), high + fence * (high - low))


class RobustEngine(TailedEngine, GaussianEngine):
    """A continuous response. `y` is in standard form, and `blur` is the variance of its rounding, times its weight."""

    def __init__(self, form: StandardForm, y: np.ndarray, tails: Sequence[Tail]) -> None:
        GaussianEngine.__init__(self, form, y)
        self.tails, self.blur = tails, np.zeros(form.n)
        self.tied: list[str] = []
        self.root_weights = np.sqrt(form.weighted(np.ones(form.n)))
        self.y = self._standard(self.response)
        if tails[0].group is None:
            self.family = Family(tails[0].law, "identity")
            self._resist_outliers()
            self._blur_ties()

    @cached_property
    def _offset(self) -> Any:
        return 0.0 if self.form.design.offset is None else self.form.design.offset

    def _standard(self, response: Response) -> np.ndarray:
        return (response.y - self._offset - self.form.fixed.columns @ response.origin) / response.scale

    def _resist_outliers(self) -> None:
        """Take the origin and the scale from a clipped response if that fits most rows better, to keep their digits."""
        centred = self.response.y - self._offset
        clipped = _clipped(centred, _FENCE)
        if (clipped == centred).all():
            return
        with suppress(ValueError):  # the clipped response may have no variance left
            response = replace(self.form.standardise(clipped + self._offset), y=self.response.y)
            y = self._standard(response)
            if np.median(np.abs(y)) * response.scale < np.median(np.abs(self.y)) * self.response.scale:
                self.response, self.y = response, y
        if np.abs(self.y).max() > _FARTHEST:
            value = self.response.y[np.abs(self.y).argmax()]
            raise ValueError(f"{self.form.design.response_name} has the value {value:g}; if it means missing, use NaN")

    def _blur_ties(self) -> None:
        """A value that many rows share counts as rounded, in an interval as wide as the other rows are near."""
        y = self.response.y
        values, counts = np.unique(y, return_counts=True)
        least = min(max(_TIED_SHARE * len(y), _FEWEST_TIED), max(len(y) / 2, 2))
        if self.tails[0].kind == Mixing.GH and len(counts) > 1:
            # Its density can have a pole, so far fewer rows suffice. If no value stands out, all are on a coarse grid.
            is_common = counts >= max(len(y) ** 0.5 / 2, 3)
            least = min(least, max(counts[is_common].min(initial=len(y)), 3 * np.partition(counts, -2)[-2]))
            if not self.form.groups and (is_common := is_common & (counts < least)).any():
                step = float(np.median(np.diff(values)))
                self.blur[np.isin(y, values[is_common])] = (step / self.response.scale) ** 2 / 12
                self.tied.append(f"the commonest (to {step:.3g})")
        for value in values[(counts >= least) & (counts < len(y))]:
            width = np.quantile(np.abs(y[y != value] - value), 0.25, method="lower")
            self.blur[y == value] = (width / self.response.scale) ** 2 / 12
            self.tied.append(f"{value:g} (to {width:.3g})")
        self.blur = self.form.weighted(self.blur)

    def units(self) -> Units:
        """Outlying rows do not widen the priors of the scales."""
        units, clipped = super().units(), _clipped(self.response.y - self._offset, 1)
        if self.tails[0].group or clipped.min() == clipped.max():
            return units
        spread = float(np.sqrt(np.mean(clipped**2)) if self.form.constant is None else clipped.std())
        share = min(spread / units.spread, 1)
        return replace(units, spread=share * units.spread, row_sd=share * units.row_sd)

    @property
    def title(self) -> str:
        return f"{super().title} with heavy tails"

    def notes(self) -> list[str]:
        ties = [f"Heavily tied values are taken as rounded: {', '.join(self.tied)}."] if self.tied else []
        return [*super().notes(), *describe_tails(self.tails, True), *ties]

    def chain(self, setup: Setup) -> tuple[State, list[Move]]:
        form, errors, gram = self.form, self.tails[0], self.own_gram()
        if errors.group:
            state = GaussianState(setup, gram, self.response.right_side, self.response.total_squares)
        else:
            state = RowState(setup, gram, form.rows, self.y, self.root_weights**2)
        moves: list[Move] = [GaussianBlock(state, planned) for planned in setup.plan]
        if not errors.group:
            scales = ErrorScales(state, errors, 0, form.constant, self.blur)
            skewed = [tail.group.index for tail in self.tails if tail.group and tail.skewed]
            leaping = [
                g
                for g in form.by_size
                if gram.is_block_diagonal(g.index) and g.loadings is None and g.index not in skewed
            ]
            moves += [*(Leaps(state, g.index) for g in leaping if errors.kind == Mixing.STUDENT_T), scales]
        return state, moves + self.effect_scales(state)


class RobustDiscreteEngine(TailedEngine, DiscreteEngine):
    def __init__(self, form: StandardForm, family: Family, y: np.ndarray, tails: Sequence[Tail]) -> None:
        DiscreteEngine.__init__(self, form, family, y)
        self.tails = tails

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.form, self.family, self.counts.y, self.tails)

    def notes(self) -> list[str]:
        return [*super().notes(), *describe_tails(self.tails, False)]

    def chain(self, setup: Setup, *_: Any) -> tuple[State, list[Move]]:
        state, moves = DiscreteEngine.chain(self, setup, gram=self.own_gram())
        return state, moves + self.effect_scales(state)
