"""The predictions of a posterior, from its draws."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import RngLike, as_generator
from hbcore._runtime import require_memory
from hbcore.formula import Encoded
from hbcore.mcmc.quantiles import ENOUGH_FOR_LIMITS, ENOUGH_FOR_MEANS
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import Draws, fill_all, has_unseen, some_rows, unseen_labels
from hbcore.mixed.analysis.methods import Predictive, shape_of, spread_of

if TYPE_CHECKING:
    from hbcore.mixed.analysis.carried import Carried
    from hbcore.mixed.analysis.categories import Sample
    from hbcore.mixed.analysis.observations import Observations, Scalars


class PosteriorPredictive(Predictive):
    _simulated_groups = True

    def _response(self) -> np.ndarray:
        return self._form.design.y

    @cached_property
    def _roots(self) -> dict[str, np.ndarray]:
        return {}

    def _draws(self, least: int = 0, *, lengthen: bool = False) -> Draws:
        post = self._with_draws(least, lengthen=lengthen)
        return Draws.of_posterior(post, self._engine, post._roots)

    def _one_draw(self, generator: np.random.Generator) -> Draws:
        draws = self._draws()
        return draws[generator.integers(len(draws), size=1)]

    def _category_sample(self, rows: Encoded, tail: float, generator: np.random.Generator) -> "Sample":
        draws = self._draws(ENOUGH_FOR_LIMITS, lengthen=True)
        return lambda part: draws.jointly(some_rows(rows, part), generator)

    def _centre(self, rows: Encoded) -> tuple[np.ndarray, "Scalars"]:
        draws = self._draws(ENOUGH_FOR_MEANS)
        scalars = {name: x.mean(axis=0)[None] for name, x in draws.scalars.items()}
        further = {name: self._mean_predictor(own)[None] for name, own in prediction.further_of(rows).items()}
        return self._mean_predictor(rows)[None], scalars | prediction.row_parameters(further)

    def _draws_for(self, rows: Encoded) -> Draws:
        if rows.factors or not self._engine.family.has_linked_mean or "beta_dense" in self:  # type: ignore[operator]
            return self._draws(ENOUGH_FOR_MEANS)
        beta = self["beta"]  # type: ignore[index]
        return Draws(self._engine, beta.reshape(math.prod(beta.shape[:2]), -1), {}, {}, {})

    def _limits(
        self,
        rows: Encoded,
        new: "Observations | None",
        link: bool,
        tails: np.ndarray,
        generator: np.random.Generator,
        carried: "Carried | None",
    ) -> np.ndarray:
        draws = self._draws(ENOUGH_FOR_LIMITS, lengthen=True)
        table, family = np.empty((4, *shape_of(rows))), self._engine.family
        linear = link or family.is_linear
        table[0] = self._mean_predictor(rows) if linear else self._mean_response(rows)
        table[0] += carried.mean(self._draws(ENOUGH_FOR_MEANS)) if carried else 0

        def fill(part: slice) -> None:
            own, out = some_rows(rows, part), table[..., part]
            eta, values = draws.jointly(own, generator)
            if carried:
                near = carried[part]
                out[1:] = spread_of(
                    eta + near.means(draws) if new is None else near.draw(eta, draws, generator), tails, True
                )
            elif new is None:
                out[1:] = spread_of(eta if linear else family.response_mean(eta, values), tails, linear)
            else:
                out[0] *= new.trials[part]
                out[1:] = spread_of(new[part].draw(eta, values, generator), tails, linear)

        width = len(draws) * math.prod(table.shape[1:-1])
        fill_all(fill, rows.n, width, new is not None or bool(carried) or has_unseen(rows))
        return table

    def overall_effects(self, data: Any = None, *, groups: bool = True, rng: RngLike = None) -> np.ndarray:
        """Draws of the linear predictor, X beta + Z u, for the draws at which u was kept.

        Each unseen level gets new effects from that factor's distribution, drawn with `rng`.

        Parameters
        ----------
        data : table, optional
            The rows; by default the training table.
        groups : bool, default True
            Whether to include Z u.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        ndarray
            Shaped (chain, draw, row) and then by trait.
        """
        generator, rows, draws = as_generator(rng), prediction.encode(self._form, data, groups), self._draws()
        if self._engine.response.ordinal:
            from hbcore.mixed.analysis.categories import without_intercept

            rows = without_intercept(self._form, rows)
        elif self._engine.response.categories and self._form.predictors:
            raise ValueError(
                "a categorical model has a predictor for each category; use predict_interval(scale='link')"
            )
        shape, labels = shape_of(rows), unseen_labels(self._form, data, rows)
        size = 16 * len(draws) * rows.n_input * math.prod(shape[:-1])
        require_memory(size, f"{len(draws):,} draws of {rows.n_input:,} rows", "pass fewer rows")
        result = np.empty((len(draws), *shape))

        def fill(part: slice) -> None:
            result[part] = draws[part].predictor(rows, generator, labels)

        fill_all(fill, len(draws), math.prod(shape), has_unseen(rows))
        return self._by_chain(prediction.align(rows, result))

    def _by_chain(self, values: np.ndarray) -> np.ndarray:
        chains = self._shape()[0]
        return values.reshape(chains, len(values) // chains, *values.shape[1:])

    def log_likelihood(self) -> np.ndarray:
        """Of each row that was used, given the effects: (chain, draw, row), for the draws at which they were kept.

        A row's traits count together, and under `ar1` or `residual` it is given the other rows.
        """
        fitted, draws = self._observations(), self._draws()
        rows = prediction.encode(self._form, None, True)
        require_memory(8 * len(draws) * rows.n, "the pointwise log-likelihood", "sample fewer draws")
        result = np.empty((len(draws), rows.n))

        def fill(part: slice) -> None:
            result[part] = fitted.log_density((own := draws[part]).predictor(rows), own.parameters(rows))

        fill_all(fill, len(draws), fitted.y.size, is_random=False)
        return self._by_chain(result)

    def loo(self) -> Any:
        """The Pareto-smoothed estimate of how well each row is predicted from the others, as ArviZ holds one."""
        return self._loo()

    def _counts_for_loo(self) -> np.ndarray | float:
        return 1.0 if (counts := self._engine.response.frequencies) is None else np.maximum(counts, 1)

    def _steady_for_loo(self, log_likelihood: np.ndarray) -> np.ndarray:
        from hbcore.mixed.analysis.leave_one_out import integrate_own_effects

        rows = prediction.encode(self._form, None, True)
        return integrate_own_effects(log_likelihood.reshape(-1, rows.n), self._draws(), rows, self._observations())

    def _pointwise(self) -> tuple[str, Any, np.ndarray, np.ndarray]:
        design = self._form.design
        used = np.arange(design.n_input) if design.rows is None else design.rows
        labels = used if design.index is None or not design.index.is_unique else design.index.to_flat_index()[used]
        axes = {"row": labels} | ({"trait": traits} if (traits := self._form.trait_names) else {})
        return design.response_name, axes, self._observations().y.T, self.log_likelihood()

    def _dimensions(self) -> dict[str, list[str]]:
        named = {"beta": ["coefficient"]}
        for name in [group.factor.name for group in self._form.groups]:
            effect = f"{name}_effect"
            named |= {f"sd_{name}": [effect], f"corr_{name}": [effect, f"{effect}_2"], f"u_{name}": [name, effect]}
        return named

    if TYPE_CHECKING:

        def _shape(self) -> tuple[int, int]: ...

        def _with_draws(self, least: int, *, lengthen: bool = False) -> Any: ...

        def _loo(self) -> Any: ...
