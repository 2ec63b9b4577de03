"""A fit's parameters as one named vector, under the labels of the posterior's summary."""

from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

from hbcore.mixed.fitting.estimate import Estimate


class Parameters:
    """Beta; the residuals' sds and correlations; the family's own; and each factor's sds and correlations."""

    def __init__(self, estimate: Estimate) -> None:
        form = self._form = estimate.form
        self._has_sigma = estimate.engine.has_sigma
        self.names = [f"beta[{name}]" for name in form.fixed_names]
        if self._has_sigma:
            labels = [
                ", ".join(map(str, key)) for key in product(*filter(None, [form.residual_groups, form.trait_names]))
            ]
            self.names += [f"sigma[{label}]" if label else "sigma" for label in labels]
        traits, groups = form.trait_names or [], form.residual_groups
        for prefix in [f"{group}, " for group in groups] if groups else [""]:
            self.names += [f"corr_residual[{prefix}{a}, {b}]" for a, b in combinations(traits, 2)]
        self.names += ["phi"] * (estimate.phi_at(estimate.point) is not None) + list(estimate.extras)
        self._pairs, self.first_sd = {}, {}  # the place of each group's first sd, by its index
        for group in form.groups:
            name, columns = group.factor.name, group.factor.columns
            pairs = [pair for term in group.terms for pair in combinations(range(term.start, term.stop), 2)]
            self._pairs[group] = np.array(pairs, int).reshape(-1, 2).T
            self.first_sd[group.index] = len(self.names)
            self.names += [f"sd_{name}[{column}]" for column in columns]
            self.names += [f"corr_{name}[{columns[a]}, {columns[b]}]" for a, b in pairs]

    def join(
        self,
        beta: np.ndarray,
        residuals: np.ndarray,
        extras: Mapping[str, float],
        covariances: Sequence[np.ndarray],
        phi: float | None = None,
    ) -> np.ndarray:
        """`covariances` go by the groups' indices. A correlation with an effect of no variance is NaN."""
        parts: list[Any] = [beta, np.sqrt(residuals.diagonal(axis1=1, axis2=2).ravel()) if self._has_sigma else []]
        if self._form.trait_names:
            parts += [_correlations(each, *np.triu_indices(len(each), 1)) for each in residuals]
        parts.append([*([] if phi is None else [phi]), *extras.values()])
        for group, (a, b) in self._pairs.items():
            covariance = covariances[group.index]
            parts += [np.sqrt(covariance.diagonal()), _correlations(covariance, a, b) if len(a) else []]
        return np.concatenate(parts)

    def of(self, estimate: Estimate) -> np.ndarray:
        covariances = [root @ root.T for root in map(estimate.root, self._form.by_size)]
        return self.join(
            estimate.beta, estimate.residuals, estimate.extras, covariances, estimate.phi_at(estimate.point)
        )


def _correlations(covariance: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sds = np.sqrt(covariance.diagonal())
    scales = sds[a] * sds[b]
    return covariance[a, b] / np.where(scales > 0, scales, np.nan)
