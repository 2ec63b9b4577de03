"""Mixed models in which some coefficients have a scale mixture of normals as their prior.

Those columns are kept out of the whitening. The equations see only what the other columns leave of them,
X0 b + S x = X0 (b + A x) + (S - X0 A) x, and x stays in the user's units. Each trait has its own x.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from hbcore._checks import listing
from hbcore._native.moves.shrinkage import CollapsedScales, ShrunkCoefficients
from hbcore._native.moves.shrunk_columns import GlmColumns, JointGaussian, ShrunkColumns, WideGaussian
from hbcore._native.moves.state import Move, Setup, State
from hbcore._runtime import require_memory, warn
from hbcore.distributions import HalfCauchy, Normal
from hbcore.formula import Design
from hbcore.mcmc import Variable
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.form.predictors import MEAN, JoinedDesign
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.units import count_in
from hbcore.mixed.priors.shrinkage import Shrinkage, cover
from hbcore.mixed.priors.stated import SCALES

MOST_JOINT = 200  # shrunk columns that join Henderson's equations, at a cost of their cube
MOST_ROWS = 256  # for joint draws of more columns than that, at a cost of their square for each column
_LARGE_COUNT = 10  # from this mean up, scans alone barely move, so twice as many rows are worth their cost
MOST_SWEEPS = 8  # for each draw
_DRAW_COST = 1e6  # nanoseconds that cheap sweeps may fill
_FLAT = Normal(0, 1e120)  # a placeholder for the intercept's mixture prior, which the sampler adds


def shrunk_engine(design: Design, priors: Mapping[str, Any], plain: Callable[[Design], Engine], t: int) -> Engine:
    """`plain` makes the engine of a design whose coefficients all have normal priors. `t` counts the traits."""
    shrunk = Shrunk(design, priors, plain, t)
    return replace(shrunk.base, shrunk=shrunk)


class Shrunk:
    """The shrunk columns, as a part of an engine. `base` is the engine of the other columns.

    `matrix` has a row for each coefficient, trait after trait, and a column for each record and trait.
    """

    def __init__(self, design: Design, priors: Mapping[str, Any], plain: Callable[[Design], Engine], t: int) -> None:
        self.recipe = shrunk_engine, design, dict(priors), plain, t
        require_memory(32 * t * t * design.X.size, "the shrunk columns", "use fewer columns or rows")
        self._read(design, priors["beta"], t)
        values = design.X.T[self.columns]
        if values.size and max(values.max(), -values.min()) > 1e50:
            raise ValueError("a shrunk predictor has values beyond 1e50; rescale it")
        others = np.setdiff1d(np.arange(design.X.shape[1]), self.columns)
        self.base = plain(_restricted(design, others, self.centres[: len(values)] @ values))
        self.units, self.joint = self.base.response.units(), 0 < t * len(values) <= MOST_JOINT
        self.form = self._widened(design, others, self._orthogonalise(design, values, t))
        self.priors = ShrunkPriors(self, priors)

    def _read(self, design: Design, stated: Any, t: int) -> None:
        """Find the `columns` that have a mixture prior, the intercept aside, and their `mixing` and `centres`."""
        by_column, self.singled = _split(design, stated, t)
        self.covered = cover(_of_mean(design), by_column)
        held = np.zeros((1, design.X.shape[1]), bool) if design.held is None else ~np.isnan(design.held.values)
        held = held.reshape(-1, design.X.shape[1])
        is_free = np.count_nonzero(held, axis=0) < len(held)
        for place, each in enumerate(self.covered):
            if each.learned:  # the density of a zero has no bound as the scale falls, so held values leave the prior
                self.covered[place] = replace(each, columns=each.columns[is_free[each.columns]])
                if not len(self.covered[place].columns):
                    raise ValueError(f"given holds every coefficient of {each.prior!r}; leave that prior out")
        mixtures = [each for each in self.covered if not isinstance(each.prior, Normal)]
        columns = np.concatenate([each.columns for each in mixtures])
        mixing, centres = np.hsplit(np.vstack([each.mixing() for each in mixtures])[is_free[columns]], [4])
        columns = columns[is_free[columns]]
        if partly := [design.fixed_names[j] for j in columns[held[:, columns].any(axis=0)]]:
            raise ValueError(f"{listing(partly)} is shrunk in every trait, so given must hold it in all or none")
        is_intercept = (columns == 0) & ("Intercept" in design.fixed_terms)
        if any(isinstance(each.prior, Shrinkage) and each.columns[0] == 0 for each in mixtures) and is_intercept.any():
            raise ValueError("the intercept cannot be shrunk; give it a Normal, StudentT, Cauchy or Laplace prior")
        self.intercept = (mixing[is_intercept][0], centres[is_intercept].item()) if is_intercept.any() else None
        self.columns = columns[~is_intercept]
        self.mixing, self.centres = np.tile(mixing[~is_intercept], (t, 1)), np.tile(centres[~is_intercept, 0], t)

    def _orthogonalise(self, design: Design, values: np.ndarray, t: int) -> np.ndarray:
        """S - X0 A in standard units, shaped (coefficient, record, trait). It sets `matrix`, and A' as `projection`."""
        form, projections = self.base.form, []
        has_constant = (form.parts[0][0] if form.parts else form).constant is not None
        self.variances = values.var(axis=1) if has_constant else np.square(values).mean(axis=1)
        standard = np.zeros((t, len(values), len(design.X), t))
        for a, scale in enumerate(getattr(form, "scales", [self.units.scale * form.unit])):
            own = standard[a, ..., a]
            np.multiply(values, (~np.isnan(design.y[:, a]) if t > 1 else 1) / scale, out=own)
            projections.append(form.weighted(own) @ form.fixed.columns / form.n * (form.trait_of_fixed == a))
            own -= projections[-1] @ form.fixed.columns.T
        self.projection, self.matrix = np.vstack(projections), standard.reshape(t * len(values), t * len(design.X))
        if form.predictors:  # the rows of the further predictors follow those of the mean
            self.matrix = np.pad(self.matrix, [(0, 0), (0, form.rows.n - form.n)])
        return standard.reshape(t * len(values), len(design.X), t)

    def _widened(self, design: Design, others: np.ndarray, standard: np.ndarray) -> StandardForm:
        """The form of all the columns. It sets the `places` in beta of the others' coefficients, and then of x."""
        form, fixed, firsts = self.base.form, self.base.form.fixed, np.arange(standard.shape[2]) * design.X.shape[1]
        others, shrunk = np.add.outer(firsts, others).ravel(), np.add.outer(firsts, self.columns).ravel()
        kept = np.ones(len(others) + len(shrunk), bool)
        kept[others] = fixed.kept
        self.places = (kept.cumsum() - 1)[np.r_[others[fixed.kept], shrunk]]
        if self.joint:
            to_user = block_diag(fixed.to_user, np.eye(len(shrunk)) / self.units.scale)
            fixed = replace(fixed, columns=np.hstack([fixed.columns, standard.sum(axis=2).T]), to_user=to_user)
        parts = [(part, others[own]) for part, own in form.parts] or [(form, others)]
        widened = form.with_fixed(design, replace(fixed, kept=kept), parts)
        count_in(widened, form.unit, with_fixed=False)
        return widened

    def without_priors(self) -> Engine:
        _, design, _, plain, _ = self.recipe
        try:
            engine = plain(design)
        except ValueError as error:
            raise ValueError(f"fit() ignores priors, and without them {error}; use sample()") from error
        if dropped := [name for name in engine.form.dropped if name not in self.form.dropped]:
            warn(f"fit() ignores priors, and dropped as collinear with earlier columns: {listing(dropped)}")
        return engine

    def variables(self) -> list[Variable]:
        labels = self.form._label([each.label or "all" for each in self.covered if each.learned])
        return [Variable("scale_beta", (len(labels),), [labels])] if labels else []

    def around(self, moves: list[Move], state: State, setup: Setup) -> list[Move]:
        """Add the moves of the coefficients to those of the other effects."""
        form, p, is_glm = self.form, len(self.matrix), self.base.family.is_generalised
        precise = is_glm and form.design.y.mean() > _LARGE_COUNT
        most_rows = min(MOST_ROWS * (2 if precise else 1), 2 * p * max(len(form.predictors), 1))
        few_rows = self.matrix.shape[1] <= most_rows and form.residual_units is None
        columns: ShrunkColumns
        if is_glm:
            columns = GlmColumns(state, self.matrix, self.joint, few_rows)
        else:
            columns = JointGaussian(state, p) if self.joint else WideGaussian(state, self.matrix, few_rows)
        rows = (p + 10) * (400 + form.n * (1 if self.base.constant_weights else 3))
        cost = rows + 8 * sum(layout.cost for layout, _, _ in setup.plan)
        n_sweeps = int(np.clip(_DRAW_COST / cost, 1, 2 if self.joint else MOST_SWEEPS))
        coefficients = ShrunkCoefficients(columns, self.priors, n_sweeps)
        collapsed = [CollapsedScales(coefficients)] if self.joint and self.priors.scales else []
        return [*collapsed, *moves, coefficients]


class ShrunkPriors:
    """The priors as `ShrunkCoefficients` reads them. `of_equations` has those of all else."""

    def __init__(self, shrunk: Shrunk, stated: Mapping[str, Any]) -> None:
        base, names, units = shrunk.base, shrunk.form.design.fixed_names, shrunk.units
        form, to_user = base.form, base.form.fixed.to_user
        normals = {
            name: Normal(mu, sd)
            for each in shrunk.covered
            if isinstance(each.prior, Normal)
            for column, mu, sd in np.broadcast(each.columns, each.prior.mu, each.prior.sd)
            for name in form._label([names[column]])
            if name in form.fixed_names
        }
        if clash := set(shrunk.singled) - set(form.column_names):
            raise ValueError(f"{listing(sorted(clash))} is shrunk in every trait, so it cannot have a prior of its own")
        self.intercepts = []
        if shrunk.intercept is not None:
            (kind, *rest), centre = shrunk.intercept
            for name in [name for name in form._label(["Intercept"]) if name not in shrunk.singled]:
                normals[name], row = _FLAT, to_user[form.fixed_names.index(name)]
                self.intercepts.append(((int(kind), *rest), np.r_[units.scale * row, row @ units.origin - centre]))
        normals |= {name: prior for name, prior in shrunk.singled.items() if name not in form.held_beta}
        self.others = base.priors({**stated, "beta": normals or None})
        self.mixing, self.centres, self.places = shrunk.mixing, shrunk.centres, shrunk.places

        # A stated prior is on the formula's coefficient. A default one is on b + A x, so that it ignores where S lies.
        self.loadings = units.scale * shrunk.projection @ to_user.T
        at_first = self._first_loadings(shrunk.form._label([names[j] for j in shrunk.columns]), form.fixed_names)
        self.coupling = (self.loadings - at_first * [name not in normals for name in form.fixed_names]) / units.scale
        if self.coupling.size:
            self.coupling = solve_triangular(to_user, self.coupling.T).T

        self.scales: list[tuple[Any, ...]] = []
        words = []
        for a, (trait, spread) in enumerate(zip(form.trait_names or [""], self.others.spreads.tolist(), strict=True)):
            for each in shrunk.covered:
                prior = each.prior
                if each.learned:
                    first, count = int(np.argmax(shrunk.columns == each.columns[0])), len(each.columns)
                    whole = spread / (float(np.sqrt(shrunk.variances[first : first + count].sum())) or 1.0)
                    default = self.others.learnt(f"scale {len(self.scales)}", HalfCauchy(whole))
                    prior = prior if prior.scale is not None else replace(prior, scale=default)
                    self.scales.append(
                        (a * len(shrunk.columns) + first, count, prior.scale, _starts(prior.scale, whole))
                    )
                words.append(" ".join(filter(None, [trait, each.label, repr(prior)])))
        words += [f"{name} {prior!r}" for name, prior in shrunk.singled.items()]
        if any(name not in normals for name in form.fixed_names):
            defaults = base.response.priors({key: value for key, value in stated.items() if key == SCALES})
            words.append(f"others {defaults.descriptions['beta']}")

        self.of_equations = own = copy.copy(self.others)
        own.units = replace(own.units, origin=np.pad(units.origin, (0, shrunk.form.p - form.p)))
        own.descriptions = own.descriptions | {"beta": "; ".join(words)}
        own.fixed_precision, own.fixed_side = np.zeros((shrunk.form.p,) * 2), np.zeros(shrunk.form.p)

    def _first_loadings(self, shrunk: list[str], others: list[str]) -> np.ndarray:
        """A stays as it was in the prior of an update, where a new shrunk column adds nothing to the earlier b."""
        first = self.others.learnt("loadings", self.loadings)
        rows, columns = self.others.learnt("names of loadings", [list(shrunk), list(others)])
        if first.shape != self.loadings.shape:
            earlier, first, known = first, self.loadings.copy(), np.isin(others, columns)
            first[:, known] = 0
            first[np.ix_(np.isin(shrunk, rows), known)] = earlier
            self.others._learnt |= {"loadings": first, "names of loadings": [list(shrunk), list(others)]}
        return first


def _of_mean(design: Design) -> Design:
    return design.parts[MEAN] if isinstance(design, JoinedDesign) else design


def _split(design: Design, stated: Any, t: int) -> tuple[Any, dict[str, Normal]]:
    """The priors of the mean's columns, which hold for every trait; and those that single out another coefficient."""
    if not isinstance(stated, Mapping):
        return stated, {}
    names = {f"{trait}:{column}" for trait in design.response_names for column in design.fixed_names if t > 1}
    names |= set(design.fixed_names[len(_of_mean(design).fixed_names) :])
    singled = {key: prior for key, prior in stated.items() if key in names}
    if others := [key for key, prior in singled.items() if not isinstance(prior, Normal)]:
        raise ValueError(
            f"the prior of beta[{others[0]}] must be normal; others cover a column of the mean, in every trait"
        )
    return {key: prior for key, prior in stated.items() if key not in singled}, singled


def _starts(prior: Any, whole: float) -> tuple[float, float]:
    """The range in which chains start a scale: plausible for the data, and for its prior."""
    low, high = np.clip(np.clip([whole / 4, whole], *prior.interval(0.99)), 1e-99, 1e99)
    return low, high


def _restricted(design: Design, columns: np.ndarray, offset: np.ndarray) -> Design:
    own = replace(design.with_columns(columns), offset=offset if design.offset is None else design.offset + offset)
    if isinstance(own, JoinedDesign):
        mean = own.parts[MEAN]
        own.parts = own.parts | {MEAN: _restricted(mean, columns[columns < mean.X.shape[1]], offset)}
    return own
