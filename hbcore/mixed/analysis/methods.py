"""The predictive methods of fits and posteriors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import RngLike, as_choice, as_generator, as_integer, as_real
from hbcore._runtime import require_memory
from hbcore.formula import Encoded
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import Draws, batches, read_groups, some_rows, unseen_labels
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.estimate import Estimate
from hbcore.mixed.families import Counts
from hbcore.mixed.form.standard import StandardForm

if TYPE_CHECKING:
    import pandas as pd

    from hbcore.mixed.analysis.observations import Observations

_QUANTILE_DRAWS = 4000  # for a new count from a fit


def on_link_scale(scale: str) -> bool:
    return as_choice("scale", scale, ["response", "link"]) == "link"


class Predictive(ABC):
    """`groups` is True for the fitted effects, with new ones for unseen levels; "new" for new effects throughout; or
    False for none. A new observation takes `weights`, `known_se` or `trials` if the fitted rows had them.
    """

    _engine: Engine
    _form: StandardForm
    _simulated_groups: bool | str

    @abstractmethod
    def _draws(self) -> Draws: ...

    @abstractmethod
    def _response(self) -> np.ndarray: ...

    @abstractmethod
    def _limits(
        self, rows: Encoded, new: "Observations | None", link: bool, tails: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        """The mean, its error and the two limits, as four rows. `new` is None for an interval of the mean."""

    @abstractmethod
    def _centre(self, rows: Encoded) -> tuple[np.ndarray, dict[str, Any]]:
        """A point estimate of the linear predictor and of the scalars."""

    def _observations(self, what: str) -> "Observations":
        from hbcore.mixed.analysis.observations import Observations, require_one_response

        require_one_response(self._engine, what)
        return Observations.fitted(self._engine, self._response())

    def predict_interval(
        self,
        data: Any = None,
        *,
        kind: str = "mean",
        groups: bool | str = True,
        scale: str = "response",
        level: float = 0.95,
        weights: Any = None,
        known_se: Any = None,
        trials: Any = None,
        rng: RngLike = None,
    ) -> "pd.DataFrame":
        """For each row, the `estimate`, `se`, `lower` and `upper` of its "mean" or of a new "observation"."""
        import pandas as pd

        fitted, groups = self._observations("predict_interval"), read_groups(groups)
        kind, link = as_choice("kind", kind, ["mean", "observation"]), on_link_scale(scale)
        level, generator = as_real("level", level, above=0, below=1), as_generator(rng)
        stated = {"weights": weights, "known_se": known_se, "trials": trials}
        if kind == "mean" and (extra := [name for name, value in stated.items() if value is not None]):
            raise ValueError(f"{extra[0]} describes a new observation, so it needs kind='observation'")
        if kind == "observation" and link and self._engine.family.link != "identity":
            raise ValueError("a new observation has no link scale; use scale='response'")
        rows = prediction.encode(self._form, data, bool(groups))
        if groups == "new":
            rows.factors = [replace(factor, codes=np.full_like(factor.codes, -1)) for factor in rows.factors]
        new = fitted.for_rows(self._engine, data, rows, stated) if kind == "observation" else None
        table = self._limits(rows, new, link, np.array([1 - level, 1 + level]) / 2, generator)
        return pd.DataFrame(prediction.spread(rows, table).T, rows.index, ["estimate", "se", "lower", "upper"])

    def simulate(
        self,
        n: int = 1,
        data: Any = None,
        *,
        groups: bool | str | None = None,
        weights: Any = None,
        known_se: Any = None,
        trials: Any = None,
        rng: RngLike = None,
    ) -> np.ndarray:
        """New responses, shaped (n, row); binomial ones count the successes.

        A fit uses its estimates and by default new effects. A posterior uses n of its draws, evenly spaced, and by
        default their effects: these are draws from the posterior predictive distribution.
        """
        fitted, generator = self._observations("simulate"), as_generator(rng)
        n, groups = as_integer("n", n, minimum=1), read_groups(self._simulated_groups if groups is None else groups)
        rows, draws = prediction.encode(self._form, data, bool(groups)), self._draws()
        new = fitted.for_rows(self._engine, data, rows, {"weights": weights, "known_se": known_se, "trials": trials})
        require_memory(16 * n * (rows.n_input + 1), f"{n:,} simulations of {rows.n_input:,} rows", "ask for fewer")
        labels, places = unseen_labels(self._form, data, rows), np.arange(n) * len(draws) // n
        result = np.empty((n, len(rows.X)))
        for part in batches(n, len(rows.X) + draws.width):
            own = draws[places[part]].redrawn(generator) if groups == "new" else draws[places[part]]
            result[part] = new.draw(own.predictor(rows, generator, labels), own.scalars, generator)
        return prediction.spread(rows, result)

    def residuals(self, kind: str = "response", *, groups: bool = True) -> np.ndarray:
        """For each row of the table: "response" (observed less fitted), "pearson" or "deviance"; NaN if unused.

        The last two are in units of the row's own standard deviation. A posterior uses its mean parameters.
        """
        fitted, rows = self._observations("residuals"), prediction.encode(self._form, None, groups)
        return prediction.spread(rows, fitted.residuals(kind, *self._centre(rows)))

    def predictive_check(
        self,
        statistics: Mapping[str, Callable[[np.ndarray], float]] | None = None,
        *,
        n: int = 1000,
        groups: bool | str | None = None,
        rng: RngLike = None,
    ) -> "pd.DataFrame":
        """Each statistic of the response, its mean and 95% range in `n` simulations, and `p`, the share above it.

        Ties count as half. A `p` near 0 or 1 marks a feature of the data that the model does not reproduce.
        """
        import pandas as pd

        y, generator = self._observations("predictive_check").y, as_generator(rng)
        if statistics is None:
            statistics = {"mean": np.mean, "sd": np.std, "min": np.min, "max": np.max}
            if self._engine.family.kind is not None:
                statistics["zeros"] = lambda values: np.mean(values == 0)
        if not isinstance(statistics, Mapping) or not statistics or not all(map(callable, statistics.values())):
            raise TypeError("statistics must be a dict of functions, such as {'median': np.median}")
        functions, used = list(statistics.values()), self._form.design.rows
        simulated = self.simulate(n, groups=groups, rng=generator)[:, slice(None) if used is None else used]
        observed, *others = np.array([[float(f(each)) for f in functions] for each in [y.copy(), *simulated]])
        found = np.array(others)
        p = np.mean(1 + np.sign(found - observed), axis=0) / 2
        table = np.column_stack([observed, found.mean(axis=0), *np.quantile(found, [0.025, 0.975], axis=0), p])
        return pd.DataFrame(table, list(statistics), ["observed", "mean", "lower", "upper", "p"])


class FitPredictive(Predictive):
    _estimate: Estimate
    _simulated_groups = "new"

    @property
    @abstractmethod
    def _y(self) -> np.ndarray: ...

    def _response(self) -> np.ndarray:
        return self._y

    def _draws(self) -> Draws:
        if self._engine.tails:
            raise ValueError("a fit with heavy-tailed laws has no intervals or simulations; use sample()")
        return Draws.of_estimate(self._estimate)

    def _centre(self, rows: Encoded) -> tuple[np.ndarray, dict[str, Any]]:
        point = Draws.of_estimate(self._estimate)
        return point.predictor(rows)[0], {name: value.item() for name, value in point.scalars.items()}

    def _limits(
        self, rows: Encoded, new: "Observations | None", link: bool, tails: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        from scipy import special

        from hbcore.mixed.analysis.errors import predictor_errors

        point, family, fitted = self._draws(), self._engine.family, self._observations("predict_interval")
        eta, curvature, noise = point.predictor(rows)[0], None, None
        if family.kind is not None:
            mode, scalars = self._centre(prediction.encode(self._form, None, True))
            curvature = Counts(family, self._form.design, self._y).outcomes().expand(mode, *scalars.values())[2]
        elif new is not None:
            noise = 1 / new.weights
        variances, df = predictor_errors(self._estimate, rows, curvature, noise)
        se = np.sqrt(variances)
        limits = eta + se * special.stdtrit(np.minimum(df, 1e12), tails[1]) * np.array([[-1], [1]])
        if link or family.kind is None:
            return np.vstack([eta, se, limits])
        if new is None:
            return np.vstack([family.mean(eta), se * fitted.slope(eta), family.mean(limits)])
        normals = special.ndtri((np.arange(_QUANTILE_DRAWS)[:, None] + 0.5) / _QUANTILE_DRAWS)
        table = np.empty((4, len(eta)))
        table[0] = new.mean(eta)
        for part in batches(len(eta), _QUANTILE_DRAWS):
            table[1:, part] = _spread_of(
                new[part].draw(eta[part] + se[part] * normals, point.scalars, generator), tails
            )
        return table


class PosteriorPredictive(Predictive):
    _simulated_groups = True

    def _response(self) -> np.ndarray:
        return self._form.design.y

    def _draws(self) -> Draws:
        return Draws.of_posterior(self, self._engine)  # type: ignore[arg-type]

    def _centre(self, rows: Encoded) -> tuple[np.ndarray, dict[str, Any]]:
        draws = self._draws()
        return self._mean_predictor(rows), {name: value.mean() for name, value in draws.scalars.items()}

    @abstractmethod
    def _mean_predictor(self, rows: Encoded) -> np.ndarray: ...

    def _limits(
        self, rows: Encoded, new: "Observations | None", link: bool, tails: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        draws, table, family = self._draws(), np.empty((4, len(rows.X))), self._engine.family
        linear = link or family.kind is None
        for part in batches(len(rows.X), len(draws)):
            own = some_rows(rows, part)
            eta = draws.predictor(own, generator)
            table[0, part] = self._mean_predictor(own) if linear else family.mean(draws.predictor(own)).mean(axis=0)
            if new is None:
                table[1:, part] = _spread_of(eta if linear else family.mean(eta), tails)
            else:
                table[0, part] *= new.trials[part]
                table[1:, part] = _spread_of(new[part].draw(eta, draws.scalars, generator), tails)
        return table

    def log_likelihood(self) -> np.ndarray:
        """Of each row that was used, given the effects: (chain, draw, row), for the draws at which they were kept."""
        fitted, draws = self._observations("the pointwise log-likelihood"), self._draws()
        rows = prediction.encode(self._form, None, True)
        require_memory(8 * len(draws) * len(rows.X), "the pointwise log-likelihood", "sample fewer draws")
        result = np.empty((len(draws), len(rows.X)))
        for part in batches(len(rows.X), len(draws)):
            result[:, part] = fitted[part].log_density(draws.predictor(some_rows(rows, part)), draws.scalars)
        return result.reshape(self._shape()[0], -1, len(rows.X))

    def loo(self) -> Any:
        """ArviZ's Pareto-smoothed estimate of how well each row is predicted from the others."""
        from hbcore._extras import optional

        arviz = optional("arviz", "loo")
        require_memory(48 * len(self._draws()) * self._form.n, "leave-one-out", "sample fewer draws")
        return arviz.loo(self.to_arviz(log_likelihood=True), pointwise=True)

    def _pointwise(self) -> tuple[str, Any, np.ndarray, np.ndarray]:
        design = self._form.design
        used = np.arange(design.n_input) if design.rows is None else design.rows
        labels = used if design.index is None or not design.index.is_unique else design.index.to_flat_index()[used]
        return design.response_name, labels, self._observations("the pointwise log-likelihood").y, self.log_likelihood()

    def _dimensions(self) -> dict[str, list[str]]:
        named = {"beta": ["coefficient"]}
        for name in [group.factor.name for group in self._form.groups]:
            effect = f"{name}_effect"
            named |= {f"sd_{name}": [effect], f"corr_{name}": [effect, f"{effect}_2"], f"u_{name}": [name, effect]}
        return named

    if TYPE_CHECKING:

        def _shape(self) -> tuple[int, int]: ...

        def to_arviz(self, names: str | Iterable[str] | None = None, *, log_likelihood: bool = False) -> Any: ...


def _spread_of(draws: np.ndarray, tails: np.ndarray) -> np.ndarray:
    """Each column's sd and quantiles, which are values that occur, so that those of counts are whole."""
    ordered = np.sort(np.ascontiguousarray(draws.T))
    return np.vstack([ordered.std(axis=1), ordered[:, np.ceil(tails * len(draws)).astype(int) - 1].T])
