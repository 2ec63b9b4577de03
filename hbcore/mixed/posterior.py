"""The result of `MixedModel.sample`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import scipy

from hbcore._checks import RngLike, as_generator, as_real, listing
from hbcore._native.families.mixture import Mixing
from hbcore._protected import protected
from hbcore._report import Report
from hbcore.formula import Encoded
from hbcore.mcmc import Posterior, Run
from hbcore.mcmc.evidence import LogJoint
from hbcore.mcmc.quantiles import ENOUGH_FOR_LIMITS, ENOUGH_FOR_MEANS
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.breeding import BreedingResults, OfVariances
from hbcore.mixed.analysis.draws import batches, some_rows
from hbcore.mixed.analysis.indexes import Index
from hbcore.mixed.analysis.levels import rank_limits, rank_limits_from_moments
from hbcore.mixed.analysis.posterior_methods import PosteriorPredictive
from hbcore.mixed.analysis.summaries import describe_data
from hbcore.mixed.analysis.weights import Weighted
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.parent_groups import GroupedEncoder
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.inference.curves import Curves
from hbcore.mixed.inference.derived import summarise
from hbcore.mixed.inference.effects import Effects
from hbcore.mixed.inference.loadings import Loadings
from hbcore.mixed.sampling import MixedChains
from hbcore.mixed.stated_model import StatedModel

if TYPE_CHECKING:
    import pandas as pd

    from hbcore.mixed.analysis.smooths import Curve
    from hbcore.mixed.inference.averages import Scenario
    from hbcore.mixed.inference.estimands import Estimands
    from hbcore.mixed.inference.grid import Linear
    from hbcore.mixed.inference.means import Means

Method = TypeVar("Method", bound=Callable[..., Any])
_WELL_DETERMINED = 0.1  # the relative error of an sd up to which its effects' posteriors are as good as normal


def _from_sums(method: Method) -> Method:
    """Predictions for a table need none of the earlier rows."""

    @wraps(method)
    def call(self: "MixedPosterior", data: Any = None, **options: Any) -> Any:
        return method(self if data is None or self._of_sums is None else self._of_sums, data, **options)

    return cast(Method, call)


@protected("priors solver")
class MixedPosterior(Weighted, PosteriorPredictive, Curves, Loadings, Effects, Posterior, BreedingResults):
    """Holds `beta`, `sigma` or `dispersion`, and for each factor `sd_<group>`, `corr_<group>` and `u_<group>`."""

    def __init__(self, run: Run, source: MixedChains) -> None:
        super().__init__(run, source)
        self._chains = source
        self._given = source.given
        self._table = source.table
        self._held_beta = source.engine.form.held_beta
        self.priors = dict(source.priors().descriptions) if source.engine.shrunk else source.sampled.priors
        self.solver = "iterative" if run.total("iterative") else "direct"
        # The chains sum the weights as they go, because their draws would be as large as the data times the run.
        self._weights = {
            tail.owner: (run.total(f"sums_{i}") / run.total("recorded")) ** (-1 if tail.kind == Mixing.LAPLACE else 1)
            for i, tail in enumerate(source.model._engine.tails)
        }

    # After an update from cross-products, these four join the rows when they are first read.
    @cached_property
    def _model(self) -> StatedModel:
        return self._chains.whole.model

    @cached_property
    def _sampled(self) -> StatedModel:
        return self._chains.whole.sampled

    @cached_property
    def _engine(self) -> Engine:  # type: ignore[override]
        return self._model._engine

    @cached_property
    def _form(self) -> StandardForm:  # type: ignore[override]
        return self._model._form

    @cached_property
    def _of_sums(self) -> "MixedPosterior | None":
        """The same draws, for whatever needs no rows, if those have yet to be joined."""
        if not self._chains.pieces or isinstance(self._chains.model._form.design.encoder, GroupedEncoder):
            return None  # an animal of unknown groups gets their mean shares over all the rows
        return MixedPosterior(self._run, replace(self._chains, pieces=()))

    predict = _from_sums(PosteriorPredictive.predict)
    predict_interval = _from_sums(PosteriorPredictive.predict_interval)

    @property
    def n_obs(self) -> int:
        """The observations used: rows with a missing value or no weight are left out."""
        return self._chains.n_data

    def sd(self, name: str) -> np.ndarray:
        """The posterior standard deviation over every draw, kept or not; for a dense relation, over those kept."""
        is_dense = any(name == f"u_{g.factor.name}" and g.loadings is not None for g in self._chains.model._form.groups)
        return Posterior.sd(self._with_draws(ENOUGH_FOR_LIMITS if is_dense else 0), name)

    def _linear(self, rows: "Linear", df: str | None, cluster: Any) -> "Estimands":
        from hbcore.mixed.inference.estimands import Drawn

        _refuse_options_of_fits(df, cluster)
        beta, curves = self._population_draws()
        return Drawn.linear(self._form, beta, curves.values(), rows)

    def _averages(self, scenarios: Sequence["Scenario"], df: str | None, cluster: Any) -> "Estimands":
        from hbcore.mixed.inference.averages import of_posterior

        _refuse_options_of_fits(df, cluster)
        return of_posterior(self._draws(ENOUGH_FOR_LIMITS), self._shape()[0], scenarios)

    def poststratify(
        self, census: Any, counts: Any, by: str | Sequence[str] = (), *, level: float = 0.95, rng: RngLike = None
    ) -> "Means":
        """The mean response of a population, from its census.

        Cells and levels that the data lacked are predicted too: in each draw such a level gets a new effect.

        Parameters
        ----------
        census : table
            A row for each cell, with the model's predictors.
        counts : str or array_like
            The cells' sizes.
        by : str or list of str, optional
            Columns that divide the population into parts, each with its own mean.
        level : float, default 0.95
            The probability of each interval.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        Means
            It has a `table`, and compares its rows by `pairs` and `contrast`.
        """
        from hbcore.mixed.inference.averages import poststratified
        from hbcore.mixed.inference.means import Means

        draws = self._draws(ENOUGH_FOR_LIMITS)
        estimands, index, notes = poststratified(draws, self._shape()[0], census, counts, by, as_generator(rng))
        return Means("Post-stratified means", estimands, index, level, notes, kind="difference")

    def tidy(
        self, names: str | Sequence[str] | None = None, *, level: float = 0.95, exponentiate: bool = False
    ) -> "pd.DataFrame":
        """One table of every parameter, with the same rows and columns as a fit's.

        Parameters
        ----------
        names : str or list of str, optional
            The rows, as "beta" or "beta[x]"; by default all.
        level : float, default 0.95
            The probability of each interval.
        exponentiate : bool, default False
            Whether to turn beta into odds ratios or rate ratios.

        Returns
        -------
        DataFrame
            The mean as `estimate`, the sd as `se`, the quantiles `lower` and `upper`, and `p`, which is twice beta's
            lesser tail about zero.
        """
        import pandas as pd

        from hbcore.mixed.inference import tidy

        tail, to_ratio = (
            (1 - as_real("level", level, above=0, below=1)) / 2,
            tidy.ratio_function(self._chains.model._engine, exponentiate),
        )
        rows = tidy.tidy_rows(self._chains._named, self._table, names)
        table = pd.DataFrame(np.nan, rows, tidy.COLUMNS)
        for variable in self._chosen(list(dict.fromkeys(row.partition("[")[0] for row in rows))):
            entries, p = variable.free_entries(), np.full(variable.size, np.nan)
            if variable.name == "beta":
                draws = self["beta"]
                fewer = np.minimum((draws >= 0).sum(axis=(0, 1)), (draws <= 0).sum(axis=(0, 1)))
                p = np.minimum(2 * (fewer + 1) / (math.prod(draws.shape[:2]) + 1), 1)
            values = np.column_stack([self._describe(variable, [tail, 1 - tail]), p[entries]])
            table.update(pd.DataFrame(values, variable.row_labels(entries), tidy.COLUMNS))
        note = "Posterior means, sds and quantiles. p is twice the probability of the less likely sign."
        return tidy.finished(table, to_ratio, note)

    def heterogeneity(self) -> "pd.DataFrame":
        """A summary of the posterior of `tau2` and `I2`, as in `MixedFit.heterogeneity`."""
        from hbcore.mixed.inference.heterogeneity import Heterogeneity

        heterogeneity = Heterogeneity(self._form, self._response())
        if not self._form.groups:
            raise ValueError("the model has no random term, so its studies do not differ; use fit() for Q")
        covariances = [self._covariance(group.factor.name) for group in self._form.groups]
        return summarise(heterogeneity.between(covariances), ["tau2", "I2"])

    def _population_draws(self, least: int = ENOUGH_FOR_MEANS) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Of beta, and of the effects of each smooth at the same draws."""
        if not (names := [group.factor.name for group in self._form.groups if group.factor.is_smooth]):
            return self._beta_draws(), {}
        draws = self._draws(least)
        return self._by_chain(draws.beta), {name: self._by_chain(draws.effects[name]) for name in names}

    def _band(self, curve: "Curve", columns: np.ndarray, tail: float) -> list[np.ndarray]:
        beta, effects = self._population_draws(ENOUGH_FOR_LIMITS)
        draws = np.concatenate(curve.coefficients(self._form, beta, effects[curve.group.factor.name]))
        parts = []
        for part in batches(len(columns), len(draws)):
            values = draws @ columns[part].T
            parts.append([values.mean(axis=0), values.std(axis=0), *np.quantile(values, [tail, 1 - tail], axis=0)])
        return list(np.hstack([np.empty((4, 0)), *parts]))

    def _loadings_table(self, draws: np.ndarray, effects: list[str], factors: list[str]) -> "pd.DataFrame":
        import pandas as pd

        return summarise(self._by_chain(draws.reshape(len(draws), -1)), pd.MultiIndex.from_product([effects, factors]))

    def _beta_draws(self) -> np.ndarray:
        return (self if self.thinning("beta") == 1 else self._with_draws(ENOUGH_FOR_MEANS))._whole("beta")

    def _whole(self, name: str) -> np.ndarray:
        """The draws; for an ordinal model's beta, with the intercept of the equations."""
        if name != "beta" or not (ordinal := self._engine.response.ordinal):
            return self[name]
        return ordinal.with_intercept(self["beta"], self["thresholds"][:, :: self.thinning("beta")])

    def icc(self) -> "pd.DataFrame":
        """A summary of the posterior of `MixedFit.icc`."""
        return self._summarise_shares("icc")

    def r2(self) -> "pd.DataFrame":
        """A summary of the posterior of `MixedFit.r2`."""
        return self._summarise_shares("r2")

    def _summarise_shares(self, which: str) -> "pd.DataFrame":
        from hbcore.mixed.inference.shares import variance_shares

        smooths = [f"u_{group.factor.name}" for group in self._form.groups if group.factor.is_smooth]
        step = max(map(self.thinning, ["beta", *smooths]))
        kept, (beta, *curves) = (
            np.s_[:, ::step],
            (self._whole(x)[:, :: step // self.thinning(x)] for x in ["beta", *smooths]),
        )
        covariances = [self._covariance(group.factor.name)[kept] for group in self._form.groups]
        variance = self["sigma"][kept] ** 2 if "sigma" in self else 1.0
        dispersion = self["dispersion"][kept] if "dispersion" in self else 0.0
        shapes = {shape.name: self[shape.name][kept] for shape in self._engine.family.shapes}
        shapes |= {name: self[name][kept] for name in self._engine.parameters().hyperparameters}
        shares = variance_shares(self._engine, beta, curves, covariances, variance, dispersion, shapes)[which]
        return summarise(np.stack(list(shares.values()), axis=-1) if shares else self["beta"][..., :0], list(shares))

    def _mean_predictor(self, rows: Encoded) -> np.ndarray:
        if any(factor.unseen for factor in rows.factors):  # the weights of kriging vary from draw to draw
            draws = self._draws(ENOUGH_FOR_MEANS)
            parts = batches(rows.n, len(draws))
            return np.concatenate([draws.predictor(some_rows(rows, part)).mean(axis=0) for part in parts], axis=-1)
        effects = [self.mean(f"u_{factor.name}") for factor in rows.factors]
        beta = self.mean("beta")
        if ordinal := self._engine.response.ordinal:
            beta = ordinal.with_intercept(beta, self.mean("thresholds"))
        return prediction.linear_predictor(rows, beta, effects)

    def _unconstrained(self) -> tuple[np.ndarray, LogJoint]:
        from hbcore.mixed.analysis.evidence import unconstrained

        if self._given:
            raise ValueError("the evidence does not cover given parameters; compare by loo()")
        post = self if self._engine.constant_weights else self._with_draws(ENOUGH_FOR_LIMITS)
        return unconstrained(post, post._mean_predictor, self._sampled._engine, self._sampled._priors)

    def _covariance(self, name: str) -> np.ndarray:
        sd = self[f"sd_{name}"]
        return sd[..., None] * self[f"corr_{name}"] * sd[..., None, :]

    def _tabulate(self, function: OfVariances, labels: Any) -> Any:
        covariances = [self._covariance(group.factor.name) for group in self._form.by_size]
        sigma = self["sigma"] if "sigma" in self else np.ones(self._shape())
        draws = function(covariances, sigma.reshape(*sigma.shape[:2], -1, len(self._form.trait_names or [None])) ** 2)
        return summarise(draws, labels)

    def _predicted(self, group: Group) -> np.ndarray:
        return self.mean(f"u_{group.factor.name}")

    def _errors(self, group: Group) -> tuple[np.ndarray, np.ndarray]:
        name = group.factor.name
        return self.sd(f"u_{name}") ** 2, np.square(self[f"sd_{name}"]).mean(axis=(0, 1))

    def _index_values(self, index: Index) -> np.ndarray:
        return index.values(self._predicted(index.group), self.mean("beta"))

    def _index_errors(self, index: Index) -> np.ndarray:
        if index.column is not None and index.pedigree is None:
            return self._errors(index.group)[0][:, index.column]
        draws = self._draws(ENOUGH_FOR_LIMITS)
        return index.values(draws.effects[index.group.factor.name], draws.beta).var(axis=0, ddof=1)

    def _index_limits(
        self, index: Index, values: np.ndarray, variances: np.ndarray, tail: float
    ) -> dict[str, np.ndarray]:
        kept = self._draws(ENOUGH_FOR_LIMITS, lengthen=True)
        draws = index.values(kept.effects[index.group.factor.name], kept.beta)
        (lower, upper), (best, worst) = np.quantile(draws, [tail, 1 - tail], axis=0), rank_limits(draws, tail)
        return {"lower": lower, "upper": upper, "rank_lower": best, "rank_upper": worst}

    def _errors_given_variances(self, index: Index, centred: bool) -> tuple[np.ndarray, float]:
        """At their posterior means. The draws of an extreme effect also vary with its sd, by enough to hide all that
        the data say of it. Where variances cannot be given, that part is removed by regression on the sd.
        """
        name, weights = index.group.factor.name, index.weights
        if self._engine.tails or "scale_beta" in self or self._form.p >= self._form.n or self._has_liabilities:
            post = self._with_draws(ENOUGH_FOR_LIMITS)
            sds = np.sqrt(post._covariance(name)[:, :: post.thinning(f"u_{name}")] @ weights @ weights)
            shifts, draws = sds - sds.mean(), post[f"u_{name}"] @ weights
            if centred:
                draws = draws - draws.mean(axis=2, keepdims=True)
            slopes = np.einsum("cdl,cd->l", draws, shifts) / max(np.square(shifts).sum(), 1e-300)
            errors = draws.var(axis=(0, 1), ddof=1) - slopes**2 * shifts.var()
            return errors, float(self._covariance(name).mean(axis=(0, 1)) @ weights @ weights)
        given: dict[str, Any] = {}
        for factor in self._form.design.factors:
            G = self._covariance(factor.name).mean(axis=(0, 1))
            if not factor.structures or any(own.rank for own in factor.structures.values()):
                given[f"var_{factor.name}"] = G
                continue
            for row in self._table.rows_as_stated:  # a mean of structured matrices need not have the structure
                if row.matrix and row.matrix.group and row.matrix.group.factor.name == factor.name:
                    given[row.name] = np.nan_to_num(self._table.entry(row, G, {row.matrix.index: G})[1])
        given |= {name: self.mean(name) for name in ("corr_residual", "phi", "dispersion") if name in self}
        given |= {shape.name: self.mean(shape.name) for shape in self._engine.family.shapes}
        given |= {name: float(self.mean(name)) for name in self._table.hyperplaces}
        if self._form.records and self._form.records.structure:
            R = given.pop("corr_residual").reshape(-1, *[len(self._form.records.labels)] * 2)
            rows = [row for row in self._table.rows_as_stated if row.name.startswith("corr_residual[")]
            given |= {row.name: self._table.entry(row, R, [])[1] for row in rows}
        if "sigma" in self:
            given["sigma"] = np.sqrt(np.square(self["sigma"]).mean(axis=(0, 1)))
        blup = self._model.fit(given=given)
        return blup._errors_given_variances(Index(blup._form, blup._group(name), index.weights), centred)

    def _level_limits(self, group: Group, column: int, tail: float) -> dict[str, np.ndarray]:
        name = f"u_{group.factor.name}"
        from_moments = self._moments_suffice(name)
        post = self if from_moments else self._with_draws(ENOUGH_FOR_LIMITS, lengthen=True)
        draws, entries = np.concatenate(post[name][..., column]), np.arange(post.mean(name).size)
        lower, upper = post._quantiles(name, [tail, 1 - tail], entries[column :: len(group.factor.columns)]).T
        if from_moments or len(draws) * tail < 1:
            means, sds = post.mean(name)[:, column], np.nan_to_num(post.sd(name)[:, column])
            best, worst = rank_limits_from_moments(means, sds, draws, post._standard_quantiles([1 - tail])[0])
        else:
            best, worst = rank_limits(draws, tail)
        return {"lower": lower, "upper": upper, "rank_lower": best, "rank_upper": worst}

    def _quantiles(self, name: str, probabilities: Sequence[float], entries: np.ndarray | None = None) -> np.ndarray:
        if not self._moments_suffice(name):
            return super()._quantiles(name, probabilities, entries)
        found = self.mean(name).reshape(-1, 1) + self.sd(name).reshape(-1, 1) * self._standard_quantiles(probabilities)
        return found if entries is None else found[entries]

    def _standard_quantiles(self, probabilities: Sequence[float]) -> np.ndarray:
        """Of a further normal draw, in sds from the mean, where both come from all the draws so far."""
        n = max(math.prod(self._shape()), 2)
        return scipy.special.stdtrit(n - 1, probabilities) * math.sqrt(1 + 1 / n)

    def _moments_suffice(self, name: str) -> bool:
        """Whether thinned effects are best described as normal, by their mean and sd over every draw."""
        group = next((own for own in self._chains.model._form.groups if name == f"u_{own.factor.name}"), None)
        total = math.prod(self._shape())
        if group is None or self.thinning(name) == 1 or self._n_kept() >= ENOUGH_FOR_LIMITS:
            return False
        sd = f"sd_{group.factor.name}"
        is_normal = (
            not (self._engine.family.is_generalised or self._engine.tails or self._has_liabilities)
            and group.loadings is None
        )
        if is_normal and total >= ENOUGH_FOR_LIMITS and (self.sd(sd) < _WELL_DETERMINED * self.mean(sd)).all():
            return True
        return group.loadings is None and self._with_draws(ENOUGH_FOR_LIMITS)._n_kept() < ENOUGH_FOR_MEANS

    @property
    def _has_liabilities(self) -> bool:
        return self._engine.family.is_gaussian and not self._engine.family.is_linear

    def _is_unbounded(self, name: str) -> bool:
        return name in ("beta", "thresholds") or name.startswith("u_")

    def _header(self) -> Report:
        engine = self._chains.model._engine
        report = describe_data(engine, f"Posterior of a {engine.title}", self._chains.sampled._form)
        if self.solver == "iterative":
            report.line("The effects were drawn by conjugate gradients, to a relative residual of 1e-8.")
        report.heading("Priors")
        width = max(map(len, self.priors))
        for name, description in self.priors.items():
            report.line(f" {name:{width}} ~ {description}")
        held = [f"beta[{name}]" for name in self._held_beta if name in engine.form.fixed_names]
        if held := held + [row.name for row in self._table.rows_as_stated if row.is_held]:
            report.line(f"Held at given values: {listing(held)}")
        return report


def _refuse_options_of_fits(df: str | None, cluster: Any) -> None:
    if df is not None or cluster is not None:
        raise ValueError("df and cluster are for the tests of a fit; a posterior's limits are quantiles of its draws")


class MixedSource(MixedChains):
    def posterior(self, run: Run) -> MixedPosterior:
        return MixedPosterior(run, self)
