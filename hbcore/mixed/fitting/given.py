"""Variance components that the user states, for BLUP with no estimation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hbcore._checks import as_real, hint, listing, unmasked
from hbcore._labels import by_name
from hbcore.mixed.form.standard import Group, StandardForm


class Given:
    """`covariances` has each group's, in the order of the equations. `scalar` is sigma or the dispersion."""

    def __init__(
        self, form: StandardForm, stated: Mapping[str, Any], scalar_name: str | None, others: Sequence[str] = ()
    ) -> None:
        if not isinstance(stated, Mapping):
            raise TypeError(f"given must be a dict such as {{'sd_g': 2, 'sigma': 3}}, not {type(stated).__name__}")
        known = [f"{kind}_{group.factor.name}" for group in form.groups for kind in ("sd", "var", "corr")]
        known += {None: [], "sigma": ["sigma", "sigma2"]}.get(scalar_name, [str(scalar_name)])
        known += others
        for name in stated:
            if name not in known:
                raise ValueError(f"given names {name!r}, but this model has {listing(known)}{hint(name, known)}")
        self._form, self.stated = form, stated
        self.covariances = [self._of_group(group) for group in form.by_size]
        self.scalar = 1.0
        if scalar_name is not None:
            name = self._choose(scalar_name, "sigma2")
            self.scalar = self.number(name, above=0) ** (0.5 if name == "sigma2" else 1)

    def point(self, scale: float) -> np.ndarray:
        """The terms' covariances, packed as an objective takes them, where a standard effect of one is `scale`."""
        packed = [np.empty(0)]
        for group, covariance in zip(self._form.by_size, self.covariances, strict=True):
            standard = np.linalg.solve(group.to_user, np.linalg.solve(group.to_user, covariance).T) / scale**2
            packed += [standard[term, term][np.tri(term.stop - term.start, dtype=bool)] for term in group.terms]
        return np.concatenate(packed)

    def _choose(self, name: str, alternative: str) -> str:
        if name in self.stated and alternative in self.stated:
            raise ValueError(f"given has both {name!r} and {alternative!r}; give one")
        if name not in self.stated and alternative not in self.stated:
            raise ValueError(
                f"given lacks {name!r}; state every variance component, or leave given out to estimate all"
            )
        return name if name in self.stated else alternative

    def _read(self, name: str, columns: list[str], first_axis: list[str] | None = None) -> np.ndarray:
        """Finite numbers. A Series or DataFrame that is labelled by the effects is put in their order."""
        value = self.stated[name]
        axes = [first_axis or columns, columns][: len(getattr(value, "axes", ()))]
        value = by_name(value, f"given[{name!r}]", *axes)
        array = unmasked(f"given[{name!r}]", value)
        if array.dtype.kind not in "iuf":
            raise TypeError(f"given[{name!r}] must hold numbers, not {value!r}")
        if not np.isfinite(array).all():
            raise ValueError(f"given[{name!r}] must be finite")
        return array.astype(float)

    def residual(self, groups: list[str] | None, traits: list[str]) -> np.ndarray:
        """The residual covariance, shaped (group, trait, trait), from sigma and corr_residual or from var_residual."""
        name, t = self._choose("sigma", "var_residual"), len(traits)
        values = self._read(name, traits, groups)
        correlations: Any = self._read("corr_residual", traits) if "corr_residual" in self.stated else None
        if groups is not None and values.shape[:1] != (len(groups),):
            raise ValueError(f"given[{name!r}] must have an entry for each of {listing(groups)}")
        found = []
        for place, own in enumerate([values] if groups is None else values):
            by_group = groups and np.shape(correlations) == (len(groups), t, t)
            found.append(
                _covariance("residual", name, own, correlations[place] if by_group else correlations, traits, (t,))
            )
            if not (found[-1].diagonal() > 0).all() or np.linalg.eigvalsh(_unit(found[-1]))[0] < 1e-10:
                raise ValueError("the given residual covariance must be positive definite")
        return np.array(found)

    def number(self, name: str, **bounds: float) -> float:
        return as_real(f"given[{name!r}]", self.stated[self._choose(name, "")], **bounds)

    def _of_group(self, group: Group) -> np.ndarray:
        factor = group.factor
        name, corr_name = self._choose(f"sd_{factor.name}", f"var_{factor.name}"), f"corr_{factor.name}"
        correlation = self._read(corr_name, factor.columns) if corr_name in self.stated else None
        return _covariance(
            factor.name, name, self._read(name, factor.columns), correlation, factor.columns, factor.blocks
        )


def _unit(covariance: np.ndarray) -> np.ndarray:
    scales = np.sqrt(np.abs(covariance.diagonal())) + 1e-150
    return covariance / scales / scales[:, None]


def _covariance(
    owner: str, name: str, values: np.ndarray, correlation: Any, columns: list[str], blocks: tuple[int, ...]
) -> np.ndarray:
    """From a whole matrix, or from standard deviations or variances and a correlation."""
    k, squared = len(columns), name.startswith("var_")
    if squared and values.shape == (k, k):
        if correlation is not None:
            raise ValueError(f"given[{name!r}] is a whole covariance matrix, so leave out 'corr_{owner}'")
        covariance = values
    elif values.ndim > 1 or values.size != k or (values < 0).any():
        raise ValueError(f"given[{name!r}] must hold one value, at least 0, for each of {listing(columns)}")
    else:
        if correlation is None and max(blocks) > 1:
            raise ValueError(f"given lacks 'corr_{owner}'; state it, or the whole matrix as 'var_{owner}'")
        correlation = np.eye(k) if correlation is None else correlation
        if k == 2 and not correlation.ndim:
            correlation = np.where(np.eye(2), 1, correlation)
        if correlation.shape != (k, k) or np.abs(correlation.diagonal() - 1).max() > 1e-8:
            raise ValueError(f"given['corr_{owner}'] must be {k} x {k} with a unit diagonal, or a number for a pair")
        sds = values.reshape(k) ** (0.5 if squared else 1)
        covariance = sds * correlation * sds[:, None]
    unit, term = _unit(covariance), np.repeat(np.arange(len(blocks)), blocks)
    if np.abs(unit - unit.T).max() > 1e-8 or np.linalg.eigvalsh(unit)[0] < -1e-8:
        raise ValueError(f"the given covariance of {owner} is not symmetric and positive semi-definite")
    if np.abs(unit[term[:, None] != term]).max(initial=0) > 1e-8:
        raise ValueError(f"given correlates effects of {owner} that the formula makes independent")
    return covariance
