"""The predictive methods of fits and posteriors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import RngLike, as_choice, as_flag, as_generator, as_integer, as_real
from hbcore._runtime import require_memory
from hbcore._saveable import Saveable
from hbcore.formula import Encoded
from hbcore.mcmc.quantiles import ENOUGH_FOR_MEANS, MANY_DRAWS, sorted_quantiles
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import Draws, batches, fill_all, has_unseen, some_rows, unseen_labels
from hbcore.mixed.analysis.groups import Groups, GroupsLike, factors_with, new_as, read_groups
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import refuse_survey

if TYPE_CHECKING:
    import pandas as pd

    from hbcore.mixed.analysis.carried import Carried
    from hbcore.mixed.analysis.categories import Sample
    from hbcore.mixed.analysis.observations import Observations, Scalars


def on_link_scale(scale: str) -> bool:
    return as_choice("scale", scale, ["response", "link"]) == "link"


class Predictive(ABC):
    """`groups` is True for the fitted effects, with new ones for unseen levels; "new" for new effects throughout; or
    False for none. It may be a dict of those by factor, in which any other factor is True, or a list of the factors
    to keep.

    A new observation takes `weights`, `known_se` or `trials` if the fitted rows had them. Its
    `variance_by` and `ar1` are by default the columns that the model named.

    With `groups=True` and correlated residuals, a fitted subject's residuals are carried to its rows at other times.
    """

    _engine: Engine
    _form: StandardForm
    _simulated_groups: bool | str

    @abstractmethod
    def _draws(self, least: int = 0) -> Draws:
        """A posterior whose effects were thinned to under `least` draws makes more."""

    @abstractmethod
    def _one_draw(self, generator: np.random.Generator) -> Draws:
        """Of the effects given the data: at a fit's variances, or with a posterior's."""

    @abstractmethod
    def _response(self) -> np.ndarray: ...

    @abstractmethod
    def _limits(
        self,
        rows: Encoded,
        new: "Observations | None",
        link: bool,
        tails: np.ndarray,
        generator: np.random.Generator,
        carried: "Carried | None",
    ) -> np.ndarray:
        """The mean, its error and the two limits, along the first axis. `new` is None for an interval of the mean."""

    @abstractmethod
    def _category_sample(self, rows: Encoded, tail: float, generator: np.random.Generator) -> "Sample":
        """What the intervals of categories' probabilities come from."""

    @abstractmethod
    def _centre(self, rows: Encoded) -> tuple[np.ndarray, "Scalars"]:
        """A point estimate of the linear predictor and of the scalars, as one draw."""

    @abstractmethod
    def _mean_predictor(self, rows: Encoded) -> np.ndarray: ...

    def predict(
        self, data: Any = None, *, groups: GroupsLike = True, scale: str = "response", ar1: Any = None
    ) -> np.ndarray:
        """The mean of each row; of a posterior, its posterior mean.

        Parameters
        ----------
        data : table, optional
            The rows; by default the training table.
        groups : bool, "new", dict or list, default True
            True uses the fitted effects, and for an unseen level the mean over its effect. "new" treats every level as
            unseen, and False sets the effects to zero. A dict gives those by factor, and a list names the factors to
            keep.
        scale : {"response", "link", "dispersion", "zero_inflation"}, default "response"
            "link" gives the mean's linear predictor, and the last two the value of that formula.
        ar1 : tuple, optional
            The new rows' (time, subject); by default the columns that the model named.

        Returns
        -------
        ndarray
            A value for each row, with a column for each trait or for the probability of each of the `categories`. NaN
            marks a missing predictor, or a mean that cannot be estimated.
        """
        groups = read_groups(self._form, groups)
        if scale in list(self._form.predictors)[1:]:
            from hbcore.mixed.analysis.marginal import further_mean

            rows = prediction.encode_for(self._form, data, groups)
            return prediction.align(rows, self._mean_over_draws(partial(further_mean, scale), rows))
        if self._engine.response.categories:
            is_link = on_link_scale(scale)
            rows = prediction.encode_for(self._form, data, new_as(False, groups) if is_link else groups)
            return prediction.spread(rows, self._of_categories(rows, is_link)).T
        if on_link_scale(scale) or self._engine.family.is_linear:
            rows = prediction.encode_for(self._form, data, new_as(False, groups))
            means, carried = self._mean_predictor(rows), self._carried(data, rows, groups, {"ar1": ar1}, None)
            return prediction.align(rows, means + carried.mean(self._draws(ENOUGH_FOR_MEANS)) if carried else means)
        rows = prediction.encode_for(self._form, data, groups)
        return prediction.align(rows, self._mean_response(rows))

    @property
    def categories(self) -> list[Any]:
        """Those of an ordinal or a categorical response, in the order of the columns of `predict`; otherwise none."""
        return list(self._form.design.response_labels or ()) if self._engine.response.categories else []

    def _of_categories(self, rows: Encoded, link: bool) -> np.ndarray:
        """Shaped (category, row): the probabilities, or the log odds. An ordinal model has one linear predictor."""
        from hbcore.mixed.analysis import categories

        if not link:
            return categories.mean_probabilities(self._draws(ENOUGH_FOR_MEANS), rows)
        if self._engine.response.ordinal:
            return self._mean_predictor(categories.without_intercept(self._form, rows))
        return np.array([self._mean_predictor(own) for own in categories.by_predictor(rows).values()])

    def _category_limits(
        self, rows: Encoded, is_new: bool, link: bool, tails: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, list[Any] | None]:
        """As `_limits`; and the categories along its second axis, if it has one."""
        from hbcore.mixed.analysis import categories

        ordinal = self._engine.response.ordinal
        if ordinal and link:
            return self._limits(
                categories.without_intercept(self._form, rows), None, True, tails, generator, None
            ), None
        if is_new and not ordinal:
            raise ValueError("unordered categories have no interval; predict() gives a new observation's probabilities")
        means = self._of_categories(rows, link)
        if is_new and ordinal:
            return categories.observation_limits(ordinal, means, tails), None
        table, sample = np.array([means] * 4), self._category_sample(rows, tails[1], generator)

        def fill(part: slice) -> None:
            table[1:, :, part] = spread_of(categories.interval_draws(self._engine.family, sample, part, link), tails)

        fill_all(fill, rows.n, categories.NODES * len(self.categories), has_unseen(rows))
        return table, self.categories[link:]

    def _mean_response(self, rows: Encoded) -> np.ndarray:
        """Of a model with a link."""
        from hbcore.mixed.analysis.marginal import marginal_mean, warn_if_infinite

        if self._form.trait_names:
            from hbcore.mixed.analysis.thresholds import mean_scores

            return self._mean_over_draws(mean_scores, rows)
        warn_if_infinite(means := self._mean_over_draws(marginal_mean, rows))
        return means

    def _mean_over_draws(self, function: Callable[[Draws, Encoded], np.ndarray], rows: Encoded) -> np.ndarray:
        draws, means = self._draws_for(rows), np.empty(shape_of(rows))
        width = math.prod(means.shape[:-1]) * max([1, *(factor.Z.shape[1] for factor in rows.factors)])
        for part in batches(rows.n, len(draws) * width):
            means[..., part] = function(draws, some_rows(rows, part)).mean(axis=0)
        return means

    def _draws_for(self, rows: Encoded) -> Draws:
        """As many as there are of what these rows need."""
        return self._draws()

    def _observations(self) -> "Observations":
        from hbcore.mixed.analysis.observed_rows import fitted_observations

        return fitted_observations(self._engine, self._response())

    def _new_observations(self, data: Any, rows: Encoded, stated: dict[str, Any]) -> "Observations":
        from hbcore.mixed.analysis.observed_rows import new_observations

        return new_observations(self._engine, self._observations, data, rows, stated)

    def _carried(
        self, data: Any, rows: Encoded, groups: Groups, stated: dict[str, Any], new: "Observations | None"
    ) -> "Carried | None":
        records = self._form.records
        if stated["ar1"] is not None and (data is None or not (records and records.serial)):
            raise ValueError("ar1 describes new rows of a model with ar1, so it needs such a model and data")
        if data is None or groups is not True or not (records and (records.serial or records.name)):
            return None
        from hbcore.mixed.analysis.observed_rows import carried_to

        return carried_to(self._engine, self._observations(), data, rows, stated, new)

    def predict_interval(
        self,
        data: Any = None,
        *,
        kind: str = "mean",
        groups: GroupsLike = True,
        scale: str = "response",
        level: float = 0.95,
        weights: Any = None,
        known_se: Any = None,
        trials: Any = None,
        variance_by: Any = None,
        ar1: Any = None,
        rng: RngLike = None,
    ) -> "pd.DataFrame":
        """Each row's prediction, with an interval.

        Parameters
        ----------
        data : table, optional
            The rows; by default the training table.
        kind : {"mean", "observation"}, default "mean"
            Whether the interval is for the row's mean or for a new observation.
        groups : bool, "new", dict or list, default True
            As in `predict`.
        scale : {"response", "link"}, default "response"
            The scale of the results.
        level : float, default 0.95
            The probability of each interval.
        weights, known_se, trials : float, str or array_like, optional
            Those of the new observations, which are needed if the fitted rows had them.
        variance_by, ar1 : as in `MixedModel`, optional
            Those of the new rows; by default the columns that the model named.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        DataFrame
            `estimate`, `se`, `lower` and `upper`. With several traits or `categories`, each has a column for each.
        """
        import pandas as pd

        groups = read_groups(self._form, groups)
        kind, link = as_choice("kind", kind, ["mean", "observation"]), on_link_scale(scale)
        level, generator = as_real("level", level, above=0, below=1), as_generator(rng)
        stated = {"weights": weights, "known_se": known_se, "trials": trials, "variance_by": variance_by}
        if kind == "mean" and (extra := [name for name, value in stated.items() if value is not None]):
            raise ValueError(f"{extra[0]} describes a new observation, so it needs kind='observation'")
        if kind == "observation" and link and not self._engine.family.is_linear:
            raise ValueError("a new observation has no link scale; use scale='response'")
        rows = prediction.encode_for(self._form, data, groups)
        new = self._new_observations(data, rows, stated) if kind == "observation" else None
        carried = self._carried(data, rows, groups, stated | {"ar1": ar1}, new)
        tails, traits = np.array([1 - level, 1 + level]) / 2, self._form.trait_names
        if self._engine.response.categories:
            table, traits = self._category_limits(rows, new is not None, link, tails, generator)
        else:
            table = self._limits(rows, new, link, tails, generator, carried)
        columns: Any = ["estimate", "se", "lower", "upper"]
        if traits:
            columns = pd.MultiIndex.from_product([columns, traits])
        return pd.DataFrame(prediction.spread(rows, table).reshape(len(columns), rows.n_input).T, rows.index, columns)

    def simulate(
        self,
        n: int = 1,
        data: Any = None,
        *,
        groups: GroupsLike | None = None,
        weights: Any = None,
        known_se: Any = None,
        trials: Any = None,
        variance_by: Any = None,
        ar1: Any = None,
        rng: RngLike = None,
    ) -> np.ndarray:
        """Draw new responses.

        A fit uses its estimates and by default new effects. A posterior uses n of its draws, evenly spaced, and by
        default their effects: these are draws from the posterior predictive distribution.

        Parameters
        ----------
        n : int, default 1
            The number of simulations.
        data : table, optional
            The rows; by default the training table.
        groups : bool, "new", dict or list, optional
            As in `predict`.
        weights, known_se, trials, variance_by, ar1 : as in `predict_interval`, optional
            Those of the new observations.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        ndarray
            Shaped (n, row) and then by trait. Binomial ones count the successes.
        """
        generator = as_generator(rng)
        n = as_integer("n", n, minimum=1)
        groups = read_groups(self._form, self._simulated_groups if groups is None else groups)
        rows, draws = (
            prediction.encode_for(self._form, data, new_as(True, groups)),
            self._draws(min(n, ENOUGH_FOR_MEANS)),
        )
        stated = {"weights": weights, "known_se": known_se, "trials": trials, "variance_by": variance_by, "ar1": ar1}
        new, shape = self._new_observations(data, rows, stated), shape_of(rows)
        carried = self._carried(data, rows, groups, stated, new)
        size = 16 * n * (rows.n_input + 1) * math.prod(shape[:-1])
        require_memory(size, f"{n:,} simulations of {rows.n_input:,} rows", "ask for fewer")
        labels = unseen_labels(self._form, data, rows, factors_with(False, self._form, groups))
        places, renewed = np.arange(n) * len(draws) // n, factors_with("new", self._form, groups)
        result = np.empty((n, *shape))
        for part in batches(n, (rows.n * carried.width if carried else math.prod(shape)) + draws.width):
            own = draws[places[part]].redrawn(generator, renewed)
            eta, values = own.jointly(rows, generator, labels)
            result[part] = carried.draw(eta, own, generator) if carried else new.draw(eta, values, generator)
        return prediction.align(rows, result)

    def residuals(self, kind: str = "response", *, groups: bool = True, rng: RngLike = None) -> np.ndarray:
        """The residual of each row.

        Pearson and deviance residuals are in units of the row's own standard deviation, and the latter are also free
        of the correlation across traits and times. A posterior uses its mean parameters.

        Quantile residuals are independent and standard normal if the model is right, whatever its family. They are at
        one draw of the effects given the data, so they vary with `rng`.

        Parameters
        ----------
        kind : {"response", "pearson", "deviance", "quantile"}, default "response"
            The first is the observed value less the fitted one.
        groups : bool, default True
            Whether the fitted values have the random effects.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        ndarray
            A value for each row of the table; NaN if it was not used.
        """
        from hbcore.mixed.analysis.observations import RESIDUALS

        if as_choice("kind", kind, RESIDUALS) == "quantile":
            if not as_flag("groups", groups):
                raise ValueError("quantile residuals are given the effects, so leave groups out")
            return self._quantile_residuals(rng)[1]
        rows = prediction.encode_for(self._form, None, as_flag("groups", groups))
        fitted = self._new_observations(None, rows, {})
        return prediction.spread(rows, fitted.residuals(kind, *self._centre(rows))[0]).T

    def _quantile_residuals(self, rng: RngLike) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean at the draw, and its residual, which is independent of that."""
        from hbcore.mixed.analysis.observed_rows import fitted_observations

        draw = self._one_draw(generator := as_generator(rng))
        fitted = fitted_observations(draw.engine, self._response())
        rows = prediction.encode(draw.engine.form, None, True)  # which has the columns of held coefficients too
        eta, values = draw.predictor(rows), draw.parameters(rows)
        means, scores = fitted.mean(eta, values), fitted.quantile_residuals(eta, values, generator)
        return prediction.spread(rows, means[0] / np.maximum(fitted.trials, 1)).T, prediction.spread(rows, scores[0]).T

    def check_counts(self, *, rng: RngLike = None) -> "pd.DataFrame":
        """Two-sided tests of a count model's dispersion and of its number of zeros.

        The dispersion is the mean squared Pearson residual. Both are at one draw of the effects given the data, which
        keeps the tests' level however few rows a group has, so they vary with `rng`.

        Parameters
        ----------
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        DataFrame
            For "dispersion" and "zeros": `observed`, `expected`, their `ratio`, and `p`.
        """
        from hbcore.mixed.analysis.count_checks import count_checks, require_counts

        refuse_survey(self._form.design, "check_counts", "check the model without them")
        fitted, generator = self._observations(), as_generator(rng)
        require_counts(fitted)
        draw = self._one_draw(generator)
        return count_checks(fitted, draw, prediction.encode(draw.engine.form, None, True), generator)

    def save(self, path: str | PathLike, *, rows: bool = True) -> None:
        """Write one file that `hb.load` reads, and replace any file whole.

        Parameters
        ----------
        path : str or path
            The file.
        rows : bool, default True
            Whether it holds the data that the model used. If not, what is loaded can only `predict`.
        """
        from hbcore.mixed.analysis.predictor import MixedPredictor

        result: Any = self if as_flag("rows", rows) else MixedPredictor._of(self._draws(ENOUGH_FOR_MEANS))
        Saveable.save(result, path)

    def predictive_check(
        self,
        statistics: Mapping[str, Callable[[np.ndarray], float]] | None = None,
        *,
        n: int = 1000,
        groups: GroupsLike | None = None,
        rng: RngLike = None,
    ) -> "pd.DataFrame":
        """Compare statistics of the response with their values in simulations from the model.

        Ties count as half. A `p` near 0 or 1 marks a feature of the data that the model does not reproduce.
        Several traits are checked one by one, each on the rows that have it.

        Parameters
        ----------
        statistics : dict of callable, optional
            By name; by default the mean, the sd and the extremes, and for counts the zeros.
        n : int, default 1000
            The number of simulations.
        groups : bool, "new", dict or list, optional
            As in `predict`.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        DataFrame
            `observed`; the simulations' `mean`, and their 95% range from `lower` to `upper`; and `p`, their share above
            the observed value.
        """
        import pandas as pd

        refuse_survey(self._form.design, "predictive_check", "check the model without them")
        fitted, generator = self._observations(), as_generator(rng)
        if statistics is None:
            statistics = {"mean": np.mean, "sd": np.std, "min": np.min, "max": np.max}
            if own := self._engine.response.categories:
                statistics = {name: partial(_share, score) for name, score in zip(own.names, own.scores, strict=True)}
            elif self._engine.family.is_count:
                statistics["zeros"] = lambda values: np.mean(values == 0)
        if not isinstance(statistics, Mapping) or not statistics or not all(map(callable, statistics.values())):
            raise TypeError("statistics must be a dict of functions, such as {'median': np.median}")
        functions, used = list(statistics.values()), self._form.design.rows
        if (counts := self._engine.response.frequencies) is None:
            simulated = self.simulate(n, groups=groups, rng=generator)[:, slice(None) if used is None else used]
        else:
            fitted, simulated = self._simulate_copies(counts, n, groups, generator)
        if self._engine.family.is_censored and fitted.limits:
            simulated = fitted.limits.censor(simulated, generator).recorded
        y = fitted.y
        samples, found = np.concatenate([y.T[None], simulated]).reshape(n + 1, y.shape[-1], -1), []
        for trait in np.moveaxis(samples, -1, 0):
            found.append([[float(f(each)) for f in functions] for each in trait[:, ~np.isnan(trait[0])]])
        observed, others = np.split(np.hstack(found), [1])
        p = np.mean(1 + np.sign(others - observed), axis=0) / 2
        table = np.vstack([observed, others.mean(axis=0), np.quantile(others, [0.025, 0.975], axis=0), p])
        index: Any = list(statistics)
        if traits := self._form.trait_names:
            index = pd.MultiIndex.from_product([traits, index])
        return pd.DataFrame(table.T, index, ["observed", "mean", "lower", "upper", "p"])

    def _simulate_copies(
        self, counts: np.ndarray, n: int, stated: GroupsLike | None, generator: np.random.Generator
    ) -> tuple["Observations", np.ndarray]:
        """The training rows, each repeated `counts` times, and n simulations of them."""
        form, n = self._form, as_integer("n", n, minimum=1)
        groups = read_groups(form, self._simulated_groups if stated is None else stated)
        if (counts % 1).any():
            raise ValueError("weights on a likelihood can be simulated only if they are whole numbers of rows")
        require_memory(32 * n * int(counts.sum()), f"{n:,} simulations of {counts.sum():,.0f} rows", "ask for fewer")
        copies, draws = np.arange(len(counts)).repeat(counts.astype(int)), self._draws(min(n, ENOUGH_FOR_MEANS))
        rows = some_rows(prediction.encode_for(form, None, new_as(True, groups)), copies)
        fitted, places = self._observations()[copies], np.arange(n) * len(draws) // n  # type: ignore[index]
        parts = (
            draws[places[part]].redrawn(generator, factors_with("new", form, groups))
            for part in batches(n, len(copies) + draws.width)
        )
        return fitted, np.concatenate([fitted.draw(*own.jointly(rows, generator), generator) for own in parts])


def spread_of(draws: np.ndarray, tails: np.ndarray, unbounded: bool = False) -> np.ndarray:
    """Each column's sd and limits. Unless it is `unbounded` they are values that occur, so a count's are whole."""
    ordered, n = np.moveaxis(draws, 0, -1).copy(), len(draws)
    if n < MANY_DRAWS and unbounded:
        ordered.sort()
        limits = list(sorted_quantiles(ordered, tails.tolist(), unbounded=True))
    else:
        outside = max(int(tails[0] * (n + 1)), 1)
        places = [math.ceil(tail * n) - 1 for tail in tails] if n >= MANY_DRAWS else [outside - 1, -outside]
        ordered.partition(places)
        limits = [ordered[..., place] for place in places]
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array([np.where(np.isinf(ordered.max(axis=-1)), np.inf, ordered.std(axis=-1)), *limits])


def _share(score: float, values: np.ndarray) -> float:
    return float(np.mean(values == score))


def shape_of(rows: Encoded) -> tuple[int, ...]:
    """Of one draw of their predictor."""
    return (len(rows.form.names), rows.n) if isinstance(rows, prediction.TraitRows) else (rows.n,)
