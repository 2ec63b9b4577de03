"""The conjugate posterior of a decomposable Gaussian graph: hyper-inverse-Wishart (Dawid and Lauritzen, 1993)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hbcore._checks import RngLike, as_generator, as_integer, as_real, listing
from hbcore._labels import by_name
from hbcore._report import Report, Reportable
from hbcore._runtime import require_memory
from hbcore._saveable import Saveable
from hbcore.distributions import InverseWishart
from hbcore.distributions.multivariate import covariance, vector
from hbcore.graphical.selection import regression
from hbcore.graphical.structure import perfect_cliques
from hbcore.mcmc import Posterior, Variable
from hbcore.mcmc.posterior import Run


def aligned(values: Any, names: Sequence[Any], what: str) -> Any:
    """A Series or DataFrame in the order of the variables, less any others that it has."""
    if not isinstance(values, pd.Series | pd.DataFrame):
        return values
    if lacking := [name for name in names if not all(name in axis for axis in values.axes)]:
        raise ValueError(f"the labels of {what} lack {listing(map(repr, lacking))}")
    return by_name(values.loc[tuple(axis.isin(names) for axis in values.axes)], what, names, names).to_numpy()


class Update:
    """The normal-inverse-Wishart update. The covariance of a complete set of k variables has df + k - 1 degrees."""

    def __init__(
        self,
        names: Sequence[Any],
        n: int,
        centre: np.ndarray,
        sample: np.ndarray,
        *,
        df: float = 3.0,
        scale: Any = None,
        mean: Any = None,
        count: float = 1.0,
    ) -> None:
        self.names, self.n = names, n
        self.prior_df, prior_count = as_real("df", df, above=0), as_real("count", count, above=0)
        scale = np.diag(sample.diagonal()) if scale is None else aligned(scale, names, "scale")
        self.prior_scale = covariance("scale", scale)
        if self.prior_scale.shape != sample.shape:
            raise ValueError(f"scale must have shape {sample.shape}, not {self.prior_scale.shape}")
        mean = centre if mean is None else vector("mean", aligned(mean, names, "mean"), sample)
        self.arguments = {"names": names, "n": n, "centre": centre, "sample": sample}
        self.arguments |= {"df": self.prior_df, "scale": self.prior_scale, "mean": mean, "count": prior_count}
        gap = centre - mean
        self.df, self.count = self.prior_df + n, prior_count + n
        self.mean = centre - gap * prior_count / self.count
        self.scale = self.prior_scale + n * sample + np.outer(gap, gap) * (n * prior_count / self.count)
        # The terms of a set's evidence that depend only on its size.
        halves = np.arange(len(names)) / 2
        terms = special.gammaln(self.df / 2 + halves) - special.gammaln(self.prior_df / 2 + halves)
        self._constants = np.r_[0, np.cumsum(terms - (n * np.log(np.pi) + np.log1p(n / prior_count)) / 2)]

    def log_evidence(self, members: list[int]) -> float:
        block, k = np.ix_(members, members), len(members)
        before, after = np.linalg.slogdet([self.prior_scale[block], self.scale[block]])[1]
        return float(self._constants[k] + ((self.prior_df + k - 1) * before - (self.df + k - 1) * after) / 2)


class HyperInverseWishart(Reportable, Saveable):
    """Random covariances that are Markov to the graph: independent regressions on each variable's perfect parents."""

    def __init__(self, update: Update, parents: dict[int, list[int]]) -> None:
        self._update, self._parents = update, parents
        self.log_evidence = sum(
            update.log_evidence([*earlier, node]) - update.log_evidence(earlier) for node, earlier in parents.items()
        )

    @property
    def cliques(self) -> dict[tuple[Any, ...], InverseWishart]:
        """The distribution of each clique's covariance matrix."""
        distribution = self._update
        return {
            tuple(distribution.names[v] for v in c): InverseWishart(
                distribution.df + len(c) - 1, distribution.scale[np.ix_(c, c)]
            )
            for c in perfect_cliques(self._parents)
        }

    def sample(self, draws: int = 1000, *, rng: RngLike = None) -> Posterior:
        """Exact, independent draws of `mean`, `cov` and `precision`, as one chain."""
        draws, generator, distribution = as_integer("draws", draws, minimum=1), as_generator(rng), self._update
        p = len(distribution.names)
        require_memory(40.0 * draws * p * p, f"{draws:,} draws of {p:,} x {p:,} matrices", "ask for fewer draws")
        root, precision = np.zeros((2, draws, p, p))  # root maps independent errors to the variables
        for node, earlier in self._parents.items():
            centre, squares = regression(distribution.scale, node, earlier)
            sd = np.sqrt(squares / generator.chisquare(distribution.df + len(earlier), (draws, 1)))
            spread = np.linalg.inv(np.linalg.cholesky(distribution.scale[np.ix_(earlier, earlier)]))
            slopes = centre + sd * generator.standard_normal((draws, len(earlier))) @ spread
            root[:, node] = np.einsum("dk,dkp->dp", slopes, root[:, earlier])
            root[:, node, node] = sd[:, 0]
            weights, family = np.column_stack([-slopes, np.ones(draws)]) / sd, np.array([*earlier, node])
            precision[:, family[:, None], family] += weights[:, :, None] * weights[:, None, :]
        mean = distribution.mean + (root @ generator.standard_normal((draws, p, 1)))[..., 0] / np.sqrt(
            distribution.count
        )
        labels = [list(distribution.names)] * 2
        variables = [
            Variable("mean", (p,), labels[:1]),
            Variable("cov", (p, p), labels, matrix="symmetric"),
            Variable("precision", (p, p), labels, matrix="symmetric", constant=precision[0] == 0),
        ]
        return Posterior(
            Run(variables, {"mean": mean[None], "cov": (root @ root.mT)[None], "precision": precision[None]})
        )

    def _report(self) -> Report:
        report = Report().heading("Hyper-inverse-Wishart posterior")
        report.line(listing((":".join(map(str, clique)) for clique in self.cliques), 30))
        return report.line(f"Log evidence {self.log_evidence:.4f}")
