"""Mixed models in which some coefficients have a scale mixture of normals as their prior.

Those columns are kept out of the whitening. The equations see only what the other columns leave of them,
X0 b + S x = X0 (b + A x) + (S - X0 A) x, and x stays in the user's units.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from hbcore._checks import listing
from hbcore._native.mme.iterative import IterativeLayout
from hbcore._native.moves.gaussian import GaussianBlock, RowState
from hbcore._native.moves.mixed_sampler import Move, Setup, State
from hbcore._native.moves.shrinkage import CollapsedScales, ShrunkCoefficients
from hbcore._native.moves.shrunk_columns import GlmColumns, JointGaussian, ShrunkColumns, WideGaussian
from hbcore._runtime import require_memory, warn
from hbcore.distributions import HalfCauchy, Normal
from hbcore.formula import Design
from hbcore.mcmc import Variable
from hbcore.mixed.engines.discrete import DiscreteEngine
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import GaussianEngine
from hbcore.mixed.equations.whitening import Whitened
from hbcore.mixed.form.standard import StandardForm, rebuild
from hbcore.mixed.priors.shrinkage import Shrinkage, cover
from hbcore.mixed.priors.stated import Priors, Units

MOST_JOINT = 200  # shrunk columns that join Henderson's equations, at a cost of their cube
MOST_ROWS = 256  # for joint draws of more columns than that, at a cost of their square for each column
_LARGE_COUNT = 10  # from this mean up, scans alone barely move, so twice as many rows are worth their cost
MOST_SWEEPS = 8  # for each draw
_DRAW_COST = 1e6  # nanoseconds that cheap sweeps may fill
_FLAT = Normal(0, 1e120)  # stands in for the intercept's mixture prior, which the sampler adds


class ShrunkForm(StandardForm):
    """It names all the coefficients, but `p` and `fixed` cover only those in the equations."""

    def __init__(self, design: Design, fixed: Whitened, parts: list[tuple[StandardForm, np.ndarray]]) -> None:
        self.fixed, self.parts = fixed, parts
        super().__init__(design)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (type(self), self.design, self.fixed, self.parts)

    def _whiten_fixed(self) -> tuple[Whitened, list[str]]:
        return self.fixed, self.design.fixed_names


class ShrunkEngine(Engine):
    """`plain` makes the engine of a design whose coefficients all have normal priors."""

    def __init__(self, design: Design, priors: Mapping[str, Any], plain: Callable[[Design], Engine]) -> None:
        self._arguments = design, dict(priors), plain
        require_memory(32 * design.X.size, "the shrunk columns", "use fewer columns or rows")
        self.covered = cover(design, priors["beta"])
        mixtures = [each for each in self.covered if not isinstance(each.law, Normal)]
        columns = np.concatenate([each.columns for each in mixtures])
        mixing = np.vstack([each.mixing() for each in mixtures])
        is_intercept = (columns == 0) & ("Intercept" in design.fixed_terms)
        if any(isinstance(each.law, Shrinkage) and each.columns[0] == 0 for each in mixtures) and is_intercept.any():
            raise ValueError("the intercept cannot be shrunk; give it a Normal, StudentT, Cauchy or Laplace prior")
        self.intercept = mixing[is_intercept][0] if is_intercept.any() else None
        self.shrunk, self.mixing = columns[~is_intercept], mixing[~is_intercept]

        matrix, kept = design.X.T[self.shrunk], np.ones(design.X.shape[1], bool)
        if matrix.size and max(matrix.max(), -matrix.min()) > 1e50:
            raise ValueError("a shrunk predictor has values beyond 1e50; rescale it")
        kept[self.shrunk] = False
        others = np.flatnonzero(kept)
        base = plain(_restricted(design, others, self.mixing[:, 4] @ matrix))
        if type(base) not in (GaussianEngine, DiscreteEngine):
            raise ValueError(f"in a {base.title} the priors of beta must be normal")
        self.base, self.family, self.has_sigma = base, base.family, base.has_sigma
        self.constant_weights, self.base_units = base.constant_weights, base.units()

        fixed = base.form.fixed
        self.variances = matrix.var(axis=1) if base.form.constant is not None else np.square(matrix).mean(axis=1)
        self.projection = matrix @ base.form.weighted(fixed.columns.T).T / base.form.n
        matrix -= self.projection @ fixed.columns.T
        matrix /= self.base_units.scale
        kept[others], kept[self.shrunk] = fixed.kept, True
        self.places = (kept.cumsum() - 1)[np.r_[others[fixed.kept], self.shrunk]]
        self.matrix, self.joint = matrix, 0 < len(matrix) <= MOST_JOINT
        if self.joint:
            to_user = block_diag(fixed.to_user, np.eye(len(matrix)) / self.base_units.scale)
            fixed = replace(fixed, columns=np.hstack([fixed.columns, matrix.T]), to_user=to_user)
        self.form = ShrunkForm(design, replace(fixed, kept=kept), [(base.form, others)])
        self._priors = ShrunkPriors(self, priors)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (type(self), *self._arguments)

    @property
    def title(self) -> str:
        return self.base.title

    def notes(self) -> list[str]:
        return self.base.notes()

    def for_fit(self) -> Engine:
        design, _, plain = self._arguments
        try:
            engine = plain(design)
        except ValueError as error:
            raise ValueError(f"fit() ignores priors, and without them {error}; use sample()") from error
        if dropped := [name for name in engine.form.dropped if name not in self.form.dropped]:
            warn(f"fit() ignores priors, and dropped as collinear with earlier columns: {listing(dropped)}")
        return engine

    def units(self) -> Units:
        return replace(self.base_units, origin=np.pad(self.base_units.origin, (0, self.form.p - self.base.form.p)))

    def priors(self, stated: Mapping[str, Any] | None) -> Priors:
        return self._priors.of_equations

    def before_sampling(self) -> None:
        self.base.before_sampling()

    def variables(self) -> list[Variable]:
        labels = [each.label or "all" for each in self.covered if each.learned]
        return [Variable("scale_beta", (len(labels),), [labels])] if labels else []

    def chain(self, setup: Setup) -> tuple[State, list[Move]]:
        base, form, p = self.base, self.form, len(self.matrix)
        if isinstance(setup.plan[0][0], IterativeLayout):
            raise ValueError("priors of beta that are not normal need the direct solver")
        columns: ShrunkColumns
        precise = isinstance(base, DiscreteEngine) and base.counts.y.mean() > _LARGE_COUNT
        few_rows = form.n <= min(MOST_ROWS * (2 if precise else 1), 2 * p)
        if isinstance(base, DiscreteEngine):
            state, moves = base.chain(setup, form)
            columns = GlmColumns(state, self.matrix, self.joint, few_rows)
        else:
            y = form.design.y - base.form.design.offset - base.form.fixed.columns @ self.base_units.origin
            state = RowState(setup, form.gram, form.rows, y / self.base_units.scale, form.weighted(np.ones(form.n)))
            moves = [GaussianBlock(state, planned) for planned in setup.plan]
            columns = JointGaussian(state, p) if self.joint else WideGaussian(state, self.matrix, few_rows)
        rows = (p + 10) * (400 + form.n * (1 if self.constant_weights else 3))
        cost = rows + 8 * sum(layout.cost for layout, _, _ in setup.plan)
        n_sweeps = int(np.clip(_DRAW_COST / cost, 1, 2 if self.joint else MOST_SWEEPS))
        coefficients = ShrunkCoefficients(columns, self._priors, n_sweeps)
        collapsed = [CollapsedScales(coefficients)] if self.joint and self._priors.scales else []
        return state, [*collapsed, *moves, coefficients]


class ShrunkPriors:
    """The priors as `ShrunkCoefficients` reads them."""

    def __init__(self, engine: ShrunkEngine, stated: Mapping[str, Any]) -> None:
        form, names, units = engine.base.form, engine.form.design.fixed_names, engine.base_units
        normals = {
            names[column]: Normal(mu, sd)
            for each in engine.covered
            if isinstance(each.law, Normal)
            for column, mu, sd in np.broadcast(each.columns, each.law.mu, each.law.sd)
            if names[column] not in form.dropped
        }
        self.intercept = None
        if engine.intercept is not None:
            normals["Intercept"], row = _FLAT, form.fixed.to_user[0]
            kind, *rest, centre = engine.intercept.tolist()
            self.intercept = (int(kind), *rest), np.r_[units.scale * row, row @ units.origin - centre]
        self.others = Priors(form, units, {**stated, "beta": normals or None})
        self.mixing, self.centres, self.places = engine.mixing[:, :4], engine.mixing[:, 4], engine.places

        # A stated prior is on the formula's coefficient. A default one is on b + A x, so that it ignores where S lies.
        self.loadings = engine.projection @ form.fixed.to_user.T
        self.coupling = self.loadings * [name in normals for name in form.fixed_names] / units.scale
        if self.coupling.size:
            self.coupling = solve_triangular(form.fixed.to_user, self.coupling.T).T

        self.scales, words = [], []
        for each in engine.covered:
            law = each.law
            if each.learned:
                first, count = int(np.argmax(engine.shrunk == each.columns[0])), len(each.columns)
                whole = self.others.units.spread / (
                    float(np.sqrt(engine.variances[first : first + count].sum())) or 1.0
                )
                law = law if law.scale is not None else replace(law, scale=HalfCauchy(whole))
                self.scales.append((first, count, law.scale, _starts(law.scale, whole)))
            words.append(f"{each.label} {law!r}".lstrip())
        if any(name not in normals for name in form.fixed_names):
            words.append(f"others {Priors(form, self.others.units, None).descriptions['beta']}")

        self.of_equations = own = copy.copy(self.others)
        own.units, own.descriptions = engine.units(), own.descriptions | {"beta": "; ".join(words)}
        own.fixed_precision, own.fixed_side = np.zeros((engine.form.p,) * 2), np.zeros(engine.form.p)


def _starts(law: Any, whole: float) -> tuple[float, float]:
    """The range in which chains start a scale: plausible for the data, and for its prior."""
    low, high = np.clip(np.clip([whole / 4, whole], *law.interval(0.99)), 1e-99, 1e99)
    return low, high


def _restricted(design: Design, columns: np.ndarray, offset: np.ndarray) -> Design:
    return replace(design.with_columns(columns), offset=offset if design.offset is None else design.offset + offset)
