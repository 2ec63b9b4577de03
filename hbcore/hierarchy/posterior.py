"""The result of `Hierarchy.sample`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore._checks import RngLike, as_names, listing
from hbcore._report import Report
from hbcore.hierarchy.pointwise import log_densities
from hbcore.hierarchy.simulation import replicate
from hbcore.mcmc import Estimate, Posterior, Run, Source
from hbcore.mcmc.diagnostics import FEWEST_EFFECTIVE_DRAWS

_MOST_DIVERGENT = 0.002  # of the transitions


class HierarchyPosterior(Posterior):
    """Holds each latent node, each defined quantity, and each observed node that has missing values.

    `divergences` counts the gradient steps after warm-up that met more curvature than they could follow, even
    in 128 parts.
    """

    def __init__(self, run: Run, source: Source, model: Any) -> None:
        """`model` is the `Hierarchy`."""
        super().__init__(run, source)
        self.model = model
        self.divergences = run.total("divergences")

    @property
    def n_obs(self) -> int:
        """How many values are observed."""
        return self.model.n_obs

    def log_evidence(self, *, rng: RngLike = None, **options: Any) -> Estimate:
        """See `Hierarchy.log_evidence`."""
        return self.model.log_evidence(rng=rng, **options)

    def predict(self, *, fresh: str | Sequence[str] = (), rng: RngLike = None) -> dict[str, np.ndarray]:
        """A replicate of each observed node for each draw.

        Parameters
        ----------
        fresh : list of str, optional
            Latent nodes that are drawn anew too, with those below them, as for groups not yet seen.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        dict of ndarray
            By name, each shaped (chain, draw, ...).
        """
        return replicate(self.model, self, as_names(fresh), rng)

    def log_likelihood(self) -> np.ndarray:
        """Of each observation: (chain, draw, observation), with the observed nodes end to end.

        Latent values on which no other observation depends are summed or integrated out.
        """
        return log_densities(self.model, self)

    def loo(self) -> Any:
        """The Pareto-smoothed estimate of how well each observation is predicted from the others."""
        return self._loo()

    def _pointwise(self) -> tuple[str, Any, np.ndarray, np.ndarray]:
        """An observation that is a vector has no single value to show."""
        values, data = self.log_likelihood(), self.model._data
        sizes = {part: part.recipe.density.size for part in data}
        y = [own if own.size == sizes[part] else np.full(sizes[part], np.nan) for part, own in data.items()]
        return "observed", {"row": np.arange(values.shape[-1])}, np.concatenate(y), values

    def _complaint(self) -> str | None:
        chains, draws = self._shape()
        complaint = super()._complaint()
        if not complaint and (unmixed := self._unmixed_tails()):
            complaint = (
                f"The chains have not mixed in the far tails of {listing(unmixed)}, which they reach in a few long "
                "visits. Means and sds may be wrong; extend() the chains."
            )
        if self.divergences <= _MOST_DIVERGENT * chains * draws * self.settings["thin"]:
            return complaint
        divergent = f"{self.divergences:,} gradient steps diverged, so part of the posterior may have been missed."
        return f"{complaint or ''} {divergent} Raise target_accept, or use priors with lighter tails.".lstrip()

    def _unmixed_tails(self) -> list[str]:
        """The rows with long tails in which there are too few effective draws. `ess_tail` stops at 5%."""
        variables = [variable for variable in self._parameters() if not variable.discrete]
        self._diagnostics(variables)
        few = [(variable, self._diagnosed[variable.name][:, -1] < FEWEST_EFFECTIVE_DRAWS) for variable in variables]
        return [label for each, mask in few if mask.any() for label in each.row_labels(each.free_entries()[mask])]

    def _header(self) -> Report:
        return Report().heading("Posterior of a hierarchy")
