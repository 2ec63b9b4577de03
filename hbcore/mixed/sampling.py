"""From a model and its priors to the chain loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hbcore.formula import Design
from hbcore.mcmc import Run, Source, Variable
from hbcore.mcmc.source import MakeSampler
from hbcore.mixed.engines.engine import Engine, make_setup
from hbcore.mixed.form.blocks import plan_blocks
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.loadings import expand_draws, fingerprint
from hbcore.mixed.form.related import FieldFactor, n_shown
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.parameters.given import Given, holds_beta
from hbcore.mixed.parameters.table import ParameterTable, hyperparameters_of
from hbcore.mixed.priors.held import conditioned, given_coefficients
from hbcore.mixed.priors.stated import SCALES, Priors
from hbcore.mixed.stated_model import StatedModel
from hbcore.mixed.statement import Statement

if TYPE_CHECKING:
    from hbcore.formula.appending import Piece

_BETAS = "beta", "beta_dense"
_MOST_COEFFICIENTS = 5000  # that are parameters, with diagnostics and a row of the summary each


@dataclass(frozen=True, eq=False)
class MixedChains(Source):
    """All of a source but its `posterior`, which reads it."""

    model: StatedModel
    given: Mapping[str, Any] | None = None
    pieces: Sequence["Piece"] = ()  # all the rows, if the model has their sums

    @cached_property
    def statement(self) -> Statement:
        """The model's, with any such rows in place of its sums."""
        if not self.pieces:
            return self.model._statement
        from hbcore.formula.appending import joined
        from hbcore.mixed.updating import with_priors_of

        return with_priors_of(self.model, replace(self.model._statement, data=joined(self.pieces), sums=None))

    @cached_property
    def whole(self) -> Self:
        """The source of that statement."""
        if not self.pieces:
            return self
        model = self.model._stated(self.statement)
        if model._form.fixed_names != self.model._form.fixed_names:
            raise ValueError("a fixed effect is so nearly collinear that the rows and their sums disagree; remove it")
        return type(self)(model, self.given)

    @cached_property
    def sampled(self) -> StatedModel:
        form, sampled = self.model._form, self.model._sampled
        if sampled._form.flat and holds_beta(self.given):
            from hbcore.mixed.engines.levels import are_covariates

            if not are_covariates(form, sampled._form, compress(form.fixed_names, ~np.isnan(self._held))):
                return self.model._with_dense_X("holding the intercept or a level in sample()")
        return sampled

    @cached_property
    def _held(self) -> np.ndarray:
        """For each of the model's coefficients, its given value or NaN."""
        form, kept = self.model._form, self.model._form.fixed.kept
        return Given(self.given).of_beta(form.column_names, kept, len(form.of_mean.column_names))[kept]

    @cached_property
    def _chosen(self) -> np.ndarray:
        """The coefficients that are kept at every draw. Very many are latent, as a random factor's effects are."""
        form = self.model._form
        if form.p <= _MOST_COEFFICIENTS or not self.engine.form.flat:
            return np.arange(form.p)
        return form.dense_coefficients

    @cached_property
    def engine(self) -> Engine:
        """The sampled model's own, unless some of beta is held."""
        statement, whole = self.sampled._statement, self.sampled._engine
        if not holds_beta(self.given):
            return whole
        engine = statement.holding(whole, self.given, and_dropped=True).engine()
        return engine if engine.form.held_beta else whole

    @cached_property
    def table(self) -> ParameterTable:
        return self.engine.parameters(self.given)

    def priors(self) -> Priors:
        priors = whole = self.sampled._priors
        if self.engine.shrunk:
            priors = self.engine.priors(None)
        elif self.engine is not self.sampled._engine:
            priors = self.engine.priors({SCALES: whole.scales(), **(self.model._statement.priors or {}), "beta": None})
            given_coefficients(whole, self.sampled._form, priors, self.engine.form)
        return conditioned(priors, self.table, bool(self.engine.tails)) if self.table.is_constrained else priors

    @property
    def _named(self) -> Engine:
        """The engine whose coefficients are recorded."""
        return self.model._engine if self.engine.form.flat else self.engine

    def variables(self) -> list[Variable]:
        return self._variables(self._named, by_id=False)

    def shown(self) -> list[Variable]:
        """Summaries leave out what is held, and the entries of a structure that follow from its parameters."""
        variables = self._variables(self.model._engine, by_id=True)
        if self.engine.response.ordinal:
            variables = [_without_intercept(each) if each.name in _BETAS else each for each in variables]
        if not (self.given or self.table.is_constrained):
            return variables
        free = {row.name for row in self.table.rows_as_stated if not row.is_held}
        names = compress(self.model._form.fixed_names, np.isnan(self._held))
        free |= {f"{beta}[{name}]" for name in names for beta in _BETAS}
        if (ordinal := self.engine.response.ordinal) and not free.isdisjoint(["beta[Intercept]", *ordinal.gap_names]):
            free |= {f"thresholds[{name}]" for name in ordinal.threshold_names}
        never_held = ["scale_beta", *(each.shares_name for each in self.engine.markers)]
        return [each if each.latent or each.name in never_held else _with_free(each, free) for each in variables]

    def _variables(self, engine: Engine, by_id: bool) -> list[Variable]:
        scalar = self.model._priors.units.scalar
        names = engine.form.fixed_names
        is_latent = len(self._chosen) < self.model._form.p
        beta = Variable("beta", (len(names),), [names], latent=is_latent)
        return [
            Variable("beta_dense", self._chosen.shape, [[names[j] for j in self._chosen]]) if is_latent else beta,
            *([] if scalar is None else [Variable(scalar.name)]),
            *engine.variables(),
            *(variable for group in engine.form.groups for variable in _group_variables(engine.form, group, by_id)),
            *(Variable(name) for tail in engine.tails for name in tail.names),
            *[beta] * is_latent,
            *(variable for each in engine.markers for variable in each.variables()),
        ]

    def prepare(self) -> MakeSampler:
        engine = self.engine
        plan = plan_blocks(engine.form, engine.constant_weights)
        priors, recoded = self.priors(), None
        if engine.form.flat:
            from hbcore.mixed.engines.levels import recoding

            recoded = recoding(self.model._form, engine.form, priors.units, self._chosen, np.nan_to_num(self._held))
        return partial(engine.sampler, make_setup(engine.form, priors, plan, recoded))

    @property
    def update_warmup(self) -> int:
        return 100 if self.engine.markers or self.engine.shrunk else 40  # those coefficients start afresh

    @property
    def n_data(self) -> int:
        return self.model._sampled._form.n

    def with_data(self, new_data: Any, **more: Any) -> Self:
        from hbcore.mixed.updating import with_rows

        model, pieces = with_rows(self.model, self.pieces, self.sampled is self.model._sampled, new_data, **more)
        later = type(self)(model, self.given, pieces)
        later.engine.response.before_sampling()
        return later

    def responses(self) -> list[np.ndarray]:
        designs: list[Any] = [piece.design for piece in self.pieces] or [self.model._statement.data]
        return [own.y for own in designs if isinstance(own, Design)]

    def basis(self) -> np.ndarray:
        loadings = [group.loadings for group in self.model._form.groups if group.loadings is not None]
        return np.concatenate([np.empty(0), *map(fingerprint, loadings)])

    def present(self, run: Run) -> Run:
        for group in self.model._form.groups:
            if group.loadings is not None:
                run = expand_draws(run, f"u_{group.factor.name}", group.loadings)
        run = replace(run, variables=self.shown(), draws=self._with_held(run.draws) if self.given else run.draws)
        return _with_thresholds(run) if self.engine.response.ordinal else run

    def _with_held(self, draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The held values as they were stated, which the sampler's units would have rounded."""
        draws, shape = dict(draws), draws.get("beta_dense", draws["beta"]).shape[:2]
        for name, held in zip(_BETAS, (self._held, self._held[self._chosen]), strict=True):
            if name in draws and self.engine.form.held_beta:
                own, draws[name] = draws[name], np.tile(held, (*draws[name].shape[:2], 1))
                draws[name][..., np.isnan(held)] = own[..., np.isnan(held)] if self.engine.form.flat else own
        draws |= {name: np.full(shape, value) for name, value in self.table.held.items() if name in draws}
        for row in self.table.rows_as_stated:
            if row.is_held and (matrix := row.matrix) and matrix.held:
                name, (a, b) = row.name.partition("[")[0], np.add(row.columns, matrix.span.start)
                k = len(matrix.group.to_user if matrix.group else matrix.columns)
                k = matrix.held.covariance.n_sds if row.is_sd and not matrix.group else k
                draws[name] = draws[name].copy()
                own = draws[name].reshape(*shape, -1, *[k] * (2 - row.is_sd))[:, :, 0 if matrix.group else matrix.index]
                if row.is_sd:
                    own[..., a : matrix.span.stop : matrix.held.covariance.n_sds] = row.value
                else:
                    own[..., a, b] = own[..., b, a] = row.value
        return draws


def _without_intercept(beta: Variable) -> Variable:
    return replace(beta, shape=(beta.size - 1,), labels=[beta.axis_labels()[0][1:]])


def _with_thresholds(run: Run) -> Run:
    """They take up an ordinal model's intercept."""
    draws, moments = {each.name: run.draws[each.name] for each in run.variables}, dict(run.moments)
    draws["thresholds"] = draws["thresholds"] - draws.get("beta_dense", draws["beta"])[..., :1]
    draws |= {name: draws[name][..., 1:] for name in _BETAS if name in draws}
    if "beta" in moments:
        moments["beta"] = replace(moments["beta"], by_chain=[own[:, 1:] for own in moments["beta"].by_chain])
    return replace(run, draws=draws, moments=moments)


def _with_free(variable: Variable, free: set[str]) -> Variable:
    labels = variable.row_labels(np.arange(variable.size))
    return replace(variable, constant=np.reshape([label not in free for label in labels], variable.shape))


def _group_variables(form: StandardForm, group: Group, by_id: bool) -> list[Variable]:
    """A relation's ids may be more than the effects in the equations."""
    factor, k = group.factor, len(group.factor.columns)
    n_levels = len(group.loadings) if by_id and group.loadings is not None else n_shown(factor) or factor.n_levels
    names = ["u", factor.structure.hidden] if isinstance(factor, FieldFactor) and factor.structure.hidden else ["u"]
    term = np.repeat(np.arange(len(factor.blocks)), factor.blocks)
    independent = term[:, None] != term
    return [
        Variable(f"sd_{factor.name}", (k,), [factor.columns]),
        Variable(f"corr_{factor.name}", (k, k), [factor.columns] * 2, matrix="correlation", constant=independent),
        *map(Variable, hyperparameters_of(form, group)),
        *(
            Variable(f"{name}_{factor.name}", (n_levels, k), lambda: [factor.levels, factor.columns], latent=True)
            for name in names
        ),
    ]
