"""The result of every sampler."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from hbcore._checks import RngLike, as_flag, as_names, as_real, listing, numbers
from hbcore._labels import by_name
from hbcore._report import Report, Reportable, format_number
from hbcore._saveable import Saveable
from hbcore.mcmc.chains import RunOptions, continue_chains, repeat_chains, update_chains
from hbcore.mcmc.diagnostics import (
    FEWEST_DRAWS,
    FEWEST_EFFECTIVE_DRAWS,
    N_DIAGNOSTICS,
    Diagnostics,
    diagnostics_function,
    map_arrays,
    map_quantities,
    poorly_mixed,
)
from hbcore.mcmc.draws import Draws
from hbcore.mcmc.evidence import Estimate, LogJoint, bridge_sampling
from hbcore.mcmc.quantiles import ENOUGH_FOR_LIMITS, ENOUGH_FOR_MEANS, MANY_DRAWS, sorted_quantiles
from hbcore.mcmc.run import Run
from hbcore.mcmc.source import MakeSampler, Source
from hbcore.mcmc.variable import Variable

if TYPE_CHECKING:
    import pandas as pd

_QUANTILES = (0.025, 0.5, 0.975)
_PRINTED_ROWS = 40  # of one variable


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _mean_and_sd(batch: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(batch).reshape(len(batch), -1)
    with np.errstate(invalid="ignore"):
        mean = rows.mean(axis=1)
        deviations = rows - mean[:, None]
        return np.column_stack([mean, np.sqrt(np.square(deviations).sum(axis=1) / (rows.shape[1] - 1))])


def _quantiles(probabilities: Sequence[float], unbounded: bool, batch: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(batch).reshape(len(batch), -1)
    return sorted_quantiles(np.sort(rows), probabilities, unbounded=unbounded).T  # a SIMD sort beats selecting several


class Posterior(Draws, Reportable, Saveable):
    """Draws from a posterior, by name: `post[name]` is a read-only array shaped (chain, draw, ...).

    A model's own subclass passes the `Run` and its `Source` on to this constructor, and may override `_header`.
    """

    def __init__(self, run: Run, source: Source | None = None) -> None:
        super().__init__(run)
        self._source = source
        self._diagnosed: dict[str, np.ndarray] = {}
        self._means: dict[str, np.ndarray] = {}  # or predicting one row would read every draw

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_repeated"}

    @property
    def complete(self) -> bool:
        """False if Ctrl-C stopped the chains early."""
        return self._run.complete

    @property
    def settings(self) -> dict[str, Any]:
        """The chains, draws, warm-up, thinning and seed that were asked for."""
        return dict(self._run.settings)

    @property
    def seconds(self) -> float | None:
        """How long the chains ran, warm-up included."""
        return self._run.seconds

    def mean(self, name: str) -> np.ndarray:
        """The posterior mean over every draw, kept or not.

        Parameters
        ----------
        name : str
            A variable.

        Returns
        -------
        ndarray
            With the variable's shape.
        """
        if name not in self._means:
            running = self._run.moments.get(name)
            self._means[name] = self[name].mean(axis=(0, 1)) if running is None else running.mean()[()]
        return self._means[name].copy()

    def sd(self, name: str) -> np.ndarray:
        """The posterior standard deviation over every draw, kept or not.

        Parameters
        ----------
        name : str
            A variable.

        Returns
        -------
        ndarray
            With the variable's shape.
        """
        if name in self._run.moments:
            return self._run.moments[name].sd()
        return map_quantities(_mean_and_sd, self[name], 2)[:, 1].reshape(self[name].shape[2:])[()]

    def expected_squared_error(self, name: str, estimate: Any = None) -> np.ndarray:
        """Of an estimate of each entry: var + (estimate - mean)^2. It is least at the mean, which is the default."""
        mean = self.mean(name)
        if name in self:
            estimate = by_name(estimate, "estimate", *self._variable(name).axis_labels())
        if estimate is not None and not np.isfinite(estimate := numbers("estimate", estimate)).all():
            raise ValueError("estimate must be finite")
        if np.shape(estimate) not in ((), np.shape(mean)):
            raise ValueError(f"{name} has shape {np.shape(mean)}, but the estimate has shape {np.shape(estimate)}")
        return np.square(self.sd(name)) + (0 if estimate is None else np.square(np.subtract(estimate, mean)))

    def extend(self, draws: int, **options: Unpack[RunOptions]) -> Self:
        """Run the chains on. The further draws are those that an unbroken run would have made next.

        Parameters
        ----------
        draws : int
            How many to add to each chain.
        **options : dict
            `threads`, `executor` and `progress`.

        Returns
        -------
        Posterior
            A new one, with all the draws.
        """
        if self._source is None:
            raise ValueError("these draws come without a sampler, so their chains cannot go on")
        return continue_chains(self._source, self._run, draws, **options)

    def update(self, new_data: Any, draws: int | None = None, *, warmup: int | None = None, **options: Any) -> Self:
        """The exact posterior given the earlier data and these, under the first priors.

        Parameters
        ----------
        new_data : table or array_like
            Of the kind that the model took.
        draws : int, optional
            The draws to keep in each chain; by default as before.
        warmup : int, optional
            By default few, since the chains start near the posterior.
        **options : dict
            Those of every sampler, and whatever else the model needs with its data, such as `regressors` or `inputs`.

        Returns
        -------
        Posterior
            A new one.
        """
        if self._source is None:
            raise ValueError("these draws come without a sampler, so they cannot be updated")
        return update_chains(self._source, self._run, new_data, draws, warmup, **options)

    def log_evidence(self, *, rng: RngLike = None) -> Estimate:
        """The log marginal likelihood of the data.

        Parameters
        ----------
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        Estimate
            Its `value` and `se`.
        """
        draws, log_joint = self._unconstrained()
        return bridge_sampling(draws, log_joint, rng=rng)

    def _unconstrained(self) -> tuple[np.ndarray, LogJoint]:
        """The arguments of `bridge_sampling`. A model that overrides this raises ImproperPriorError where it must."""
        raise TypeError("these draws come without a joint density; give one to hb.bridge_sampling")

    def summary(
        self, names: str | Iterable[str] | None = None, *, quantiles: Sequence[float] = _QUANTILES
    ) -> "pd.DataFrame":
        """A row for each entry of some variables.

        For a thinned variable the mean and sd are over every draw, and the diagnostics over those kept.

        Parameters
        ----------
        names : str or list of str, optional
            The variables; by default all but the latent ones.
        quantiles : sequence of float, default _QUANTILES
            The probabilities of the quantiles to show.

        Returns
        -------
        DataFrame
            The mean, the sd, the quantiles and the diagnostics of convergence.
        """
        import pandas as pd

        probabilities = [as_real("each of quantiles", p, above=0, below=1) for p in np.ravel(quantiles)]
        variables = self._chosen(names)
        columns = ["mean", "sd", *(f"{100 * p:g}%" for p in probabilities), *Diagnostics._fields]
        rows = [
            np.hstack([self._describe(variable, probabilities), diagnostics])
            for variable, diagnostics in zip(variables, self._diagnostics(variables), strict=True)
        ]
        index = [label for variable in variables for label in variable.row_labels(variable.free_entries())]
        return pd.DataFrame(np.vstack([np.empty((0, len(columns))), *rows]), index=index, columns=columns)

    def to_frame(self, names: str | Iterable[str] | None = None) -> "pd.DataFrame":
        """The draws as a table. If any of the variables was thinned, all are.

        Parameters
        ----------
        names : str or list of str, optional
            The variables; by default all but the latent ones.

        Returns
        -------
        DataFrame
            A row for each chain and draw, and a column for each row of `summary(names)`.
        """
        import pandas as pd

        variables = self._chosen(names)
        chains, draws = self._shape()
        step = max((self.thinning(variable.name) for variable in variables), default=1)
        index = pd.MultiIndex.from_product([range(chains), range(0, draws, step)], names=["chain", "draw"])
        blocks = [np.empty((len(index), 0))]
        columns = []
        for variable in variables:
            kept = self[variable.name][:, :: step // self.thinning(variable.name)]
            entries = variable.free_entries()
            blocks.append(kept.reshape(len(index), math.prod(variable.shape))[:, entries])
            columns += variable.row_labels(entries)
        return pd.DataFrame(np.hstack(blocks), index, columns)

    def to_arviz(self, names: str | Iterable[str] | None = None, *, log_likelihood: bool = False) -> Any:
        """The draws for ArviZ, with the labels as coordinates. If any of the variables was thinned, all are.

        Parameters
        ----------
        names : str or list of str, optional
            The variables to include.
        log_likelihood : bool, default False
            Whether to add that group and the observed data.

        Returns
        -------
        InferenceData or DataTree
            The first under ArviZ 0.x, and the second under 1.x.
        """
        from hbcore.mcmc.export import to_arviz

        chosen = self.names if names is None else as_names(names)
        return to_arviz(self, chosen, as_flag("log_likelihood", log_likelihood))

    def unmixed(self) -> list[str]:
        """The summary's rows that fail the convergence check, worst first."""
        variables = self._parameters()
        if not variables:
            return []
        tables = self._diagnostics(variables)
        sizes = [len(table) for table in tables]
        found = Diagnostics(*np.vstack(tables).T)
        must_move = np.repeat([not variable.discrete for variable in variables], sizes)
        failed = poorly_mixed(found, *self._shape()) | np.isnan(found.mcse) | (must_move & (found.mcse == 0))
        labels = [
            label
            for variable, mask in zip(variables, np.split(failed, np.cumsum(sizes)[:-1]), strict=True)
            if mask.any()
            for label in variable.row_labels(variable.free_entries()[mask])
        ]
        return [labels[i] for i in np.argsort(np.where(found.mcse > 0, found.ess_bulk, 0)[failed], kind="stable")]

    def _chosen(self, names: str | Iterable[str] | None) -> list[Variable]:
        if names is None:
            return self._parameters()
        return [self._variable(name) for name in as_names(names)]

    def _parameters(self) -> list[Variable]:
        return [variable for variable in self._variables.values() if not variable.latent]

    def _describe(self, variable: Variable, probabilities: Sequence[float], limit: int | None = None) -> np.ndarray:
        """The mean, sd and quantiles of the first `limit` free entries."""
        name, entries = variable.name, variable.free_entries()[:limit]
        if name in self._run.moments:
            moments = np.column_stack([self.mean(name).ravel()[entries], self.sd(name).ravel()[entries]])
        else:
            moments = map_quantities(_mean_and_sd, self[name], 2, entries)
        return np.hstack([moments, self._quantiles(name, probabilities, entries)])

    def _quantiles(self, name: str, probabilities: Sequence[float], entries: np.ndarray | None = None) -> np.ndarray:
        """Shaped (entry, probability). `entries` are flat indices, by default all."""
        post = self._with_draws(ENOUGH_FOR_LIMITS) if self._variable(name).latent and len(probabilities) else self
        function = partial(_quantiles, probabilities, self._is_unbounded(name))
        return map_quantities(function, post[name], len(probabilities), entries)

    def _is_unbounded(self, name: str) -> bool:
        """Whether the variable is known to range over the whole line."""
        return False

    def _n_kept(self) -> int:
        """The draws, of all chains, at which every variable was kept."""
        return min(array.shape[0] * array.shape[1] for array in self._run.draws.values())

    def _with_draws(self, least: int, *, lengthen: bool = False) -> Self:
        """This posterior, or if thinning left it under `least` draws, one from its chains run again to keep more.

        With `lengthen`, chains that are too short for any interval are run again too, and further.
        """
        if self._run.latent_thin == 1:
            least = min(least, ENOUGH_FOR_MEANS) if lengthen else 0
        return self if self._n_kept() >= least or self._repeated is None else self._repeated

    @cached_property
    def _repeated(self) -> Any:
        if self._source is None or (run := repeat_chains(self._source, self._run, MANY_DRAWS)) is None:
            return None
        post = self._source.posterior(run)
        post._repeated = None
        return post

    def _loo(self) -> Any:
        from hbcore.mcmc.loo import leave_one_out

        return leave_one_out(self._with_draws(ENOUGH_FOR_LIMITS))

    def _diagnostics(self, variables: Sequence[Variable]) -> list[np.ndarray]:
        """For each variable, the four diagnostics of each free entry."""
        new = {variable.name: variable for variable in variables if variable.name not in self._diagnosed}
        arrays = [(self[name], variable.free_entries()) for name, variable in new.items()]
        functions = {shape: diagnostics_function(*shape) for shape in {draws.shape[:2] for draws, _ in arrays}}
        tasks = [(functions[draws.shape[:2]], draws, entries) for draws, entries in arrays]
        self._diagnosed.update(zip(new, map_arrays(tasks, N_DIAGNOSTICS), strict=True))
        return [self._diagnosed[variable.name][:, :4] for variable in variables]

    def _complaint(self) -> str | None:
        """Why the draws should not be trusted, if they should not."""
        chains, draws = self._shape()
        if not self.complete:
            if (asked := self._run.settings["draws"]) == draws:
                return f"Incomplete: sampling was interrupted after {chains:,} of {self.settings['chains']:,} chains."
            return f"Incomplete: sampling was interrupted after {draws:,} of {asked:,} draws a chain."
        if draws < FEWEST_DRAWS:
            return f"Mixing cannot be checked with fewer than {FEWEST_DRAWS} draws a chain."
        if unmixed := self.unmixed():
            return (
                f"The chains have not mixed for {listing(unmixed)}: R-hat is too high, there are fewer than "
                f"{FEWEST_EFFECTIVE_DRAWS} effective draws, or the draws are constant or not finite. "
                "See summary(), and extend() the chains or raise warmup."
            )
        return None

    def _header(self) -> Report:
        """The start of the printed report, where a model says what it is."""
        return Report().heading("Posterior")

    def _report(self) -> Report:
        chains, draws = self._shape()
        settings = self._run.settings
        run = f"{_counted(chains, 'chain')} of {_counted(draws, 'draw')}"
        if settings.get("thin", 1) > 1:
            run += f", thinned by {settings['thin']:,}"
        if settings.get("warmup"):
            run += f", after {settings['warmup']:,} warm-up steps"
        report = self._header().heading(run)
        if rows := [row for variable in self._parameters() for row in self._printed_rows(variable)]:
            titles = ["", "mean", "sd", "2.5%", "50%", "97.5%", "ess_bulk", "ess_tail", "r_hat"]
            report.table(zip(titles, zip(*rows, strict=True), strict=True))
        if latent := [variable.name for variable in self._variables.values() if variable.latent]:
            kept = f" (one draw in {self._run.latent_thin:,} kept)" if self._run.latent_thin > 1 else ""
            report.line(f"Not shown: {listing(latent)}{kept}")
        if complaint := self._complaint():
            report.heading("Warning").line(complaint)
        return report

    def _printed_rows(self, variable: Variable) -> Iterator[list[str]]:
        entries = variable.free_entries()
        labels = variable.row_labels(entries[:_PRINTED_ROWS])
        values = self._describe(variable, _QUANTILES, _PRINTED_ROWS)
        diagnostics = self._diagnostics([variable])[0][:_PRINTED_ROWS]
        for label, row, (_, bulk, tail, r_hat) in zip(labels, values, diagnostics, strict=True):
            numbers = [format_number(value, error=row[1]) for value in row]
            yield [label, *numbers, f"{bulk:.0f}", f"{tail:.0f}", f"{r_hat:.3f}"]
        if len(entries) > _PRINTED_ROWS:
            yield [f"... {len(entries) - _PRINTED_ROWS:,} more", *[""] * 8]


class PlainSource(Source):
    """For draws that are not to be saved."""

    def __init__(self, make_sampler: MakeSampler, variables: Sequence[Variable]) -> None:
        self._make_sampler, self._variables = make_sampler, variables

    def variables(self) -> Sequence[Variable]:
        return self._variables

    def prepare(self) -> MakeSampler:
        return self._make_sampler

    def posterior(self, run: Run) -> Posterior:
        return Posterior(run, self)
