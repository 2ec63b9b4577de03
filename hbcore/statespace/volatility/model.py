"""The stochastic volatility model."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from hbcore._checks import as_flag, as_generator, as_integer, listing
from hbcore._executors import ExecutorLike, map_tasks
from hbcore._report import Report, Reportable
from hbcore._runtime import available_cores
from hbcore.distributions.priors import as_priors
from hbcore.statespace.alignment import Span
from hbcore.statespace.data import ONE_ARRAY, is_pandas
from hbcore.statespace.volatility.problem import Problem, read_design, read_returns

if TYPE_CHECKING:
    from hbcore.mcmc import ChainOptions


class StochasticVolatility(Reportable):
    """Returns whose log variance h is a stationary AR(1):

        returns[t] = regressors[t] beta + exp(h[t] / 2) e[t]
        h[t + 1] = mu + phi (h[t] - mu) + sigma eta[t]

    Parameters
    ----------
    returns : array_like or table
        NaN is a missing day. A table has a model for each column, and `fit` and `sample` then give a dict.
    errors : {"normal", "student_t", "skew_t", "nig", "gh"}, default "normal"
        The distribution of e, which has mean zero and variance one.
    leverage : bool, default False
        Whether the normal part of e[t] has a correlation rho with eta[t].
    priors : dict, optional
        Distributions by parameter, such as "mu", "phi" and "sigma". Only `sample` uses them.
    intercept : bool, default False
        Whether the returns have a constant mean to estimate.
    regressors : array_like or table, optional
        Columns for the mean, with a row for each day.
    """

    def __init__(
        self,
        returns: Any,
        errors: str = "normal",
        leverage: bool = False,
        priors: Mapping[str, Any] | None = None,
        *,
        intercept: bool = False,
        regressors: Any = None,
    ) -> None:
        def problem(series: Any) -> Problem:
            values, labels = read_returns(series, ONE_ARRAY)
            names = _column_names(regressors, "x")
            span = Span(0, len(values), labels, y=values[None, :, None])
            design = read_design(regressors, len(names), as_flag("intercept", intercept), span)
            columns = ["Intercept"] * intercept + list(map(str, names))
            stated = Problem(values, labels, design, columns, intercept, errors, leverage, as_priors(priors))
            stated.warn_if_misread()
            return stated

        if isinstance(returns, Mapping):
            import pandas as pd

            returns = pd.DataFrame(returns)
        self._many = np.ndim(returns) == 2 and np.shape(returns)[1] > 1
        self._problems: dict[Any, Problem] = {} if self._many else {None: problem(returns)}
        if self._many:
            table = returns if is_pandas(returns) else np.asanyarray(returns)
            for place, name in enumerate(getattr(returns, "columns", range(table.shape[1]))):
                if name in self._problems:
                    raise ValueError(f"more than one column of returns is named {name!r}; rename one")
                try:
                    self._problems[name] = problem((table.iloc if is_pandas(table) else table)[:, place])
                except (TypeError, ValueError) as error:
                    raise type(error)(f"column {name!r}: {error}") from None

    def fit(self, *, threads: int | None = None, executor: ExecutorLike = None) -> Any:
        """Maximum likelihood, with the path integrated out by a corrected Gaussian approximation.

        Parameters
        ----------
        threads : int, optional
            How many assets to fit at once; by default one for each core.
        executor : Executor or Dask client, optional
            Where the work runs. It does not change the result.

        Returns
        -------
        VolatilityFit
            Or a dict of them by asset.
        """
        from hbcore.statespace.volatility.estimation import fit

        return self._each(fit, threads, executor) if self._many else fit(self._problems[None])

    def sample(self, draws: int = 1000, *, warmup: int = 160, **options: Unpack["ChainOptions"]) -> Any:
        """Draw from the exact posterior.

        Parameters
        ----------
        draws : int, default 1000
            The draws to keep in each chain.
        warmup : int, default 160
            The steps of each chain that tune the sampler and are discarded. From 160 on, they also choose up to five
            sweeps a draw for a chain that mixes slowly.
        **options : dict
            Those of every sampler; see `MixedModel.sample`. Assets share the `latent_memory`.

        Returns
        -------
        VolatilityPosterior
            Or a dict of them by asset.
        """
        from hbcore.statespace.volatility.sampling import sample

        if not self._many:
            return sample(draws, warmup, dict(options), self._problems[None], options.get("rng"))
        count = len(self._problems)
        own = {**options, "threads": 1, "executor": None, "progress": False}
        own["latent_memory"] = options.get("latent_memory", 256e6) / count
        seeds = as_generator(options.get("rng")).integers(2**63, size=count).tolist()
        return self._each(partial(sample, draws, warmup, own), options.get("threads"), options.get("executor"), seeds)

    def _each(self, task: Callable[..., Any], threads: int | None, executor: ExecutorLike, *more: Any) -> Any:
        """One task for each asset."""
        threads = available_cores() if threads is None else as_integer("threads", threads, minimum=1)
        with ThreadPoolExecutor(threads) as pool:
            results = map_tasks(task, self._problems.values(), *more, executor=executor or pool)
        return dict(zip(self._problems, results, strict=True))

    def _report(self) -> Report:
        first = next(iter(self._problems.values()))
        report = Report().heading(first.title).line(f"{len(first.returns):,} days")
        return report.line(f"Assets: {listing(self._problems)}") if self._many else report


def _column_names(table: Any, stem: str) -> list[Any]:
    if table is None:
        return []
    if np.ndim(table) < 2:
        return [getattr(table, "name", None) or stem]
    return list(getattr(table, "columns", (f"{stem}{i}" for i in range(np.shape(table)[1]))))
