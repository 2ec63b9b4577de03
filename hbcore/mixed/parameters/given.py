"""Reading `given=`: values for any of a model's parameters, under the posterior's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any

import numpy as np

from hbcore._checks import as_real, hint, listing, unmasked
from hbcore._labels import by_name
from hbcore._native.terms.covariance import Covariance
from hbcore._native.terms.factors import Factors
from hbcore._native.terms.unstructured import Unstructured
from hbcore.mixed.form.group import Group

_ROUNDING = 1e-6  # of a stated correlation, or of the ratio of two stated sds


@dataclass(frozen=True, eq=False)
class Held:
    """What is known of a matrix: its structure, and that structure's sds and correlations, with NaN for the free."""

    covariance: Covariance
    sds: np.ndarray
    correlations: np.ndarray
    start: np.ndarray  # values of theta from which the held correlations are within reach

    @property
    def column_sds(self) -> np.ndarray:
        return np.tile(self.sds, self.covariance.k // len(self.sds))

    @cached_property
    def correlation_root(self) -> np.ndarray:
        """At the `start`."""
        return self.covariance.solve(self.start, self.correlations)[1]

    @cached_property
    def n_free(self) -> int:
        return int(np.isnan(self.sds).sum() + np.isnan(self.correlations).sum())

    @cached_property
    def for_fit(self) -> "Held":
        """The likelihood says nothing of a correlation with an effect of no variance, so that is held too."""
        if self.sds.all():
            return self
        is_zero = self.column_sds == 0
        is_void = is_zero[self.covariance.pairs].any(axis=1) & np.isnan(self.correlations)
        if not is_void.any() or not (isinstance(self.covariance, Unstructured) or (~is_zero).sum() < 2):
            return self
        implied = (self.correlation_root @ self.correlation_root.T)[tuple(self.covariance.pairs.T)]
        return replace(self, correlations=np.where(is_void, implied, self.correlations))


class Given:
    """Each method reads the names of one part of the model.

    A vector or a matrix is stated whole, or in part: as a dict by label, or under a summary's label such as "sd_g[x]".
    """

    def __init__(self, stated: Mapping[str, Any] | None) -> None:
        if stated is not None and not isinstance(stated, Mapping):
            raise TypeError(f"given must be a dict such as {{'sd_g': 2, 'sigma': 3}}, not {type(stated).__name__}")
        self._stated, self._known, self._used = stated or {}, ["beta"], set[str]()

    def refuse_the_rest(self) -> None:
        for name in self._stated:
            if name not in self._used and not is_beta(name):
                known = self._known
                raise ValueError(f"given names {name!r}, but this model has {listing(known)}{hint(name, known)}")

    def of_beta(self, names: list[str], kept: np.ndarray, n_of_mean: int) -> np.ndarray:
        """For every column of X. A whole vector may cover only those that were `kept`, or only the mean's."""
        values, whole = np.full(len(names), np.nan), self._stated.get("beta")
        shape = () if _has_names(whole) else np.shape(_plain(whole))
        of_mean = np.arange(len(names)) < n_of_mean
        masks = [kept, np.ones_like(kept), kept & of_mean, of_mean]
        covered = next((mask for mask in masks if shape == (mask.sum(),)), kept)
        values[covered] = self._read("beta", list(compress(names, covered)))
        return values

    def of_scalars(self, bounds: Mapping[str, Mapping[str, float]], has_sigma: bool) -> dict[str, float]:
        if not self._stated:
            return {}
        bounds = {"sigma": {"above": 0}, "sigma2": {"above": 0}, **bounds} if has_sigma else bounds
        self._known += bounds
        held = {name: as_real(f"given[{name!r}]", self._stated[name], **bounds[name]) for name in self._have(*bounds)}
        self._used |= held.keys()
        if "sigma2" in held:
            self._refuse_both("sigma", "sigma2")
            held["sigma"] = held.pop("sigma2") ** 0.5
        return held

    def of_group(self, group: Group) -> list[Held | None]:
        """For each of its terms."""
        factor = group.factor
        structures = [s.covariance if (s := factor.structures.get(i)) else None for i in range(len(group.terms))]
        if not self._stated and not factor.structures:
            return [None] * len(structures)
        sd_name, corr_name = f"sd_{factor.name}", f"corr_{factor.name}"
        shared = len(structures) == 1 and structures[0] is not None and structures[0].n_sds == 1
        pairs = [
            term.start + pair
            for term, structure in zip(group.terms, structures, strict=True)
            for pair in (structure or _unstructured(*range(term.stop - term.start))).pairs
        ]
        sds, R = self._matrices((sd_name, f"var_{factor.name}", corr_name), [], factor.columns, pairs, shared)
        term_of = np.repeat(np.arange(len(structures)), factor.blocks)
        if len(structures) > 1 and (np.abs(R[term_of[:, None] != term_of]) > 1e-8).any():
            raise ValueError(f"given correlates effects of {factor.name} that the formula makes independent")
        return [
            _held(factor.name, factor.columns[term], structure, sds[term], R[term, term])
            for term, structure in zip(group.terms, structures, strict=True)
        ]

    def of_residuals(self, records: Any) -> list[Held | None]:
        """For each group of `variance_by`, or for the one."""
        labels, structure, k = records.labels, records.structure, len(records.labels)
        if not self._stated and not structure:
            return [None] * records.n_groups
        pairs = list(structure.pairs if structure else np.argwhere(np.tri(k, k=-1)))
        keys, axes = ("sigma", "var_residual", "corr_residual"), [records.levels] if records.levels else []
        sds, R = self._matrices(keys, axes, labels, pairs, False, records.sd_labels)
        own = zip(np.broadcast_to(sds, R.shape[:-1]).reshape(-1, k), R.reshape(-1, k, k), strict=True)
        found = [_held("residual", labels, structure, *each) for each in own]
        for held in filter(None, found):
            if (held.sds == 0).any() or np.linalg.svd(held.correlation_root, compute_uv=False)[-1] < 1e-5:
                raise ValueError("the given residual covariance must be positive definite")
        return found

    def _have(self, *names: str) -> list[str]:
        return [name for name in names if name in self._stated]

    def _refuse_both(self, name: str, other: str) -> None:
        if len(self._have(name, other)) == 2:
            raise ValueError(f"given has both {name!r} and {other!r}; give one")

    def _matrices(
        self,
        keys: tuple[str, str, str],
        axes: list[list[str]],
        columns: list[str],
        pairs: list,
        shared: bool,
        sd_labels: list[str] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Standard deviations and correlation matrices, after any leading `axes`.

        A number may state all the sds if they are `shared`, and the correlation if `pairs` lists only one.
        """
        sd_name, var_name, corr_name = keys
        self._known += keys
        self._refuse_both(sd_name, var_name)
        k, leading = len(columns), tuple(map(len, axes))
        if np.ndim(whole := _plain(self._stated.get(var_name))) == len(axes) + 2 and np.shape(whole)[-1] == k:
            if self._have(corr_name):
                raise ValueError(f"given[{var_name!r}] is a whole covariance matrix, so leave out {corr_name!r}")
            G = self._read(var_name, *axes, columns, columns)
            variances = G.diagonal(axis1=-2, axis2=-1)
            sds = np.sqrt(np.abs(variances))
            R = G / (sds[..., None] + 1e-150) / (sds[..., None, :] + 1e-150) + np.eye(k) * (sds[..., None] == 0)
            return sds, R
        sds, variances = (self._read(name, *axes, sd_labels or columns, shared=shared) for name in (sd_name, var_name))
        for name, values in ((sd_name, sds), (var_name, variances)):
            if (values < 0).any():
                raise ValueError(f"given[{name!r}] must hold one value, at least 0, for each of {listing(columns)}")
        if (np.isfinite(sds) & np.isfinite(variances)).any():
            raise ValueError(f"given has both {sd_name!r} and {var_name!r} of one effect; give one")

        value, R = _plain(self._stated.get(corr_name)), np.full((*leading, k, k), np.nan)
        if value is not None and not isinstance(value, Mapping) and np.ndim(value) == 0 and len(pairs) == 1:
            R[..., pairs[0][0], pairs[0][1]] = self._read(corr_name)
        elif np.ndim(value) == 2:
            R[:] = self._read(corr_name, columns, columns)
        else:
            R = self._read(corr_name, *axes, columns, columns)
        if (np.abs(R.diagonal(axis1=-2, axis2=-1) - 1) > 1e-8).any():
            raise ValueError(f"given[{corr_name!r}] must be {k} x {k} with a unit diagonal, or a number for a pair")
        return np.fmax(sds, np.sqrt(variances)), np.where(np.isnan(R), R.swapaxes(-1, -2), R)

    def _read(self, name: str, *axes: Sequence[str], shared: bool = False) -> np.ndarray:
        """An array over the axes, with NaN for what is not stated."""
        what, shape = f"given[{name!r}]", tuple(map(len, axes))
        found, value = np.full(shape, np.nan), self._stated.get(name, {})
        labelled = [key for key in self._stated if str(key).startswith(f"{name}[") and key.endswith("]")]
        self._used |= {name, *labelled}
        parts = [(key[len(name) + 1 : -1], self._stated[key]) for key in labelled]
        if not labelled and name not in self._stated:
            return found
        if isinstance(value, Mapping) or (_has_names(value) and len(value) < found.size):
            parts += [(", ".join(map(str, key)) if isinstance(key, tuple) else str(key), x) for key, x in value.items()]
        else:
            array = _numbers(what, by_name(value, what, *axes[: len(getattr(value, "axes", ()))]))
            if array.squeeze().shape != found.squeeze().shape and not (shared and array.size == 1):
                if len(axes) > 1 and axes[-1] is axes[-2]:
                    raise ValueError(
                        f"{what} must be {shape[-1]} x {shape[-1]} with a unit diagonal, or a number for a pair"
                    )
                labels = " by ".join(listing(axis) for axis in axes if list(axis) != [""])
                raise ValueError(f"{what} must hold one value for each of {labels}, or be a dict of some by name")
            found[...] = array.reshape(shape) if array.size == found.size else array.item()
        if parts:
            places = {
                ", ".join(filter(None, (str(axis[i]) for axis, i in zip(axes, at, strict=True)))): at
                for at in np.ndindex(shape)
            }
            for label, number in parts:
                if label not in places:
                    raise ValueError(
                        f"{what} has no entry {label!r} among {listing(places)}{hint(label, list(places))}"
                    )
                if not np.isnan(found[places[label]]):
                    raise ValueError(f"given states {name}[{label}] twice; give it once")
                found[places[label]] = as_real(f"given['{name}[{label}]']", number, above=-1e150, below=1e150)
        return found


def holds_beta(stated: Any) -> bool:
    return isinstance(stated, Mapping) and any(map(is_beta, stated))


def is_beta(name: Any) -> bool:
    return str(name).partition("[")[0] == "beta"


def _has_names(value: Any) -> bool:
    """Whether it is a Series with text for labels."""
    return len(getattr(value, "axes", ())) == 1 and value.index.dtype.kind == "O"


def _plain(value: Any) -> Any:
    """So that `np.ndim` can be asked of it. A ragged list is refused later, by name."""
    return np.array(value, object) if isinstance(value, list | tuple) else value


def _numbers(what: str, value: Any) -> np.ndarray:
    array = unmasked(what, value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{what} must hold numbers, not {value!r}")
    if not (np.abs(array.astype(float)) < 1e150).all():
        raise ValueError(f"{what} must be finite, and less than 1e150 in size")
    return array.astype(float)


@lru_cache
def _unstructured(*order: int) -> Unstructured:
    return Unstructured(np.array(order))


def _held(owner: str, columns: list[str], structure: Covariance | None, sds: np.ndarray, R: np.ndarray) -> Held | None:
    is_stated = ~np.isnan(R) & ~np.eye(len(R), dtype=bool)
    if structure is None and not is_stated.any() and np.isnan(sds).all():
        return None
    if isinstance(structure, Factors) and (is_stated.any() or not np.isnan(sds).all()):
        if np.isnan(sds).any() or np.isnan(R[~np.eye(len(R), dtype=bool)]).any():
            raise ValueError(f"a term of low rank is held whole or not at all; give 'var_{owner}' as a matrix")
        structure = None
    # Columns with many held correlations come first, so that those restrict the free partial correlations least.
    covariance = structure or _unstructured(*np.argsort(-is_stated.sum(axis=1), kind="stable").tolist())
    if covariance.n_sds < len(sds):
        sharing = sds.reshape(-1, covariance.n_sds)
        sds = np.fmax.reduce(sharing)
        if (differs := sds > (1 + _ROUNDING) * np.fmin.reduce(sharing)).any():
            names = listing(columns[differs.argmax() :: covariance.n_sds])
            raise ValueError(f"{names} of {owner} share one standard deviation, but given has several")
    correlations = R[tuple(covariance.pairs.T)]
    start = _feasible(covariance, correlations)
    if start is None or (np.abs(R - R.T) > 1e-8).any() or (R.diagonal() < 0).any():
        raise ValueError(f"the given covariance of {owner} is not symmetric and positive semi-definite")
    if structure:
        root, others = (
            covariance.solve(start, correlations)[1],
            is_stated & (np.outer(*[np.resize(sds, len(R))] * 2) != 0),
        )
        for a, b in covariance.pairs:
            others[a, b] = others[b, a] = False
        if others.any() and (np.isnan(correlations).any() or (np.abs(root @ root.T - R)[others] > _ROUNDING).any()):
            own = listing(f"corr_{owner}[{columns[a]}, {columns[b]}]" for a, b in np.sort(covariance.pairs))
            raise ValueError(f"the given correlations of {owner} do not have the term's structure; state only {own}")
    return Held(covariance, sds, correlations, start)


def _feasible(covariance: Covariance, correlations: np.ndarray) -> np.ndarray | None:
    """Zero serves unless the held correlations force some of the others away from it."""
    theta, _, log_jacobian = covariance.solve(np.zeros(len(correlations)), correlations)
    generator = np.random.default_rng(0) if log_jacobian == -np.inf else None
    for _ in range(2000):
        if generator is None or log_jacobian > -np.inf or not np.isnan(correlations).any():
            break
        theta, _, log_jacobian = covariance.solve(generator.uniform(covariance.lowest, 1), correlations)
    return theta if log_jacobian > -np.inf else None
