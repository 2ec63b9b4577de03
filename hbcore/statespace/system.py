"""The matrices and the start of a state-space model: all that its filter, its fit and its sampler read."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from hbcore._checks import as_real, hint, listing
from hbcore._labels import index_of
from hbcore.distributions.base import finite
from hbcore.statespace.alignment import Span
from hbcore.statespace.beliefs import pack
from hbcore.statespace.data import time_index
from hbcore.statespace.matrices import (
    MOVES,
    Unknown,
    covariances,
    covariances_with_unknowns,
    flags,
    stack,
    stationary_cov,
)

_MATRICES = ("transition", "observation", "state_cov", "obs_cov", "state_input", "obs_input")


class System:
    """`StateSpace` describes the arguments, and adds the methods that take data."""

    def __init__(
        self,
        transition: Any,
        observation: Any,
        state_cov: Any,
        obs_cov: Any,
        initial_mean: Any = 0.0,
        initial_cov: Any = None,
        *,
        diffuse: Any = None,
        stationary: Any = False,
        state_input: Any = None,
        obs_input: Any = None,
        state_names: Sequence[str] | None = None,
        indexes: Mapping[str, Any] | None = None,
    ) -> None:
        m = self.n_states = np.atleast_2d(transition).shape[-2]
        matrices = {
            "transition": stack("transition", transition, m, m),
            "observation": stack("observation", observation, None, m),
        }
        p = self.n_observed = matrices["observation"].shape[1]
        matrices["state_cov"], in_states = covariances_with_unknowns("state_cov", state_cov, m)
        matrices["obs_cov"], in_observations = covariances_with_unknowns("obs_cov", obs_cov, p)
        self.n_inputs = 0
        for name, value, rows in (("state_input", state_input, m), ("obs_input", obs_input, p)):
            if value is not None:
                matrices[name] = stack(name, value, rows, self.n_inputs)
                self.n_inputs = matrices[name].shape[2]
        self._matrices = matrices
        given = (transition, observation, state_cov, obs_cov, state_input, obs_input)
        self._indexes = self._read_indexes(dict(zip(_MATRICES, given, strict=True)), indexes or {})

        self.unknowns = tuple(dict.fromkeys(name for name in in_states + in_observations if name is not None))
        self._owners = np.array([-1 if n is None else self.unknowns.index(n) for n in in_states + in_observations])
        self.state_names = tuple(f"x{i}" for i in range(m)) if state_names is None else tuple(state_names)
        if len(self.state_names) != m:
            raise ValueError(f"state_names has {len(self.state_names)} names, but there are {m} states")

        self._stationary = flags("stationary", stationary, m).copy()
        self._diffuse = None if diffuse is None else flags("diffuse", diffuse, m).copy()
        self._initial_cov = None if initial_cov is None else covariances("initial_cov", initial_cov, m)
        self._start = self._initial_belief(finite("initial_mean", initial_mean))

    def _read_indexes(self, given: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
        """A number that varies brings its own, if it is a Series."""
        found = {name: index_of(given[name]) for name, each in self._matrices.items() if len(each) > 1}
        for name, index in stated.items():
            if name not in self._matrices or len(index) != len(self._matrices[name]) or not hasattr(index, "nlevels"):
                raise ValueError(f"indexes[{name!r}] must be a pandas index with a label for each step of that matrix")
        return {name: time_index(index) for name, index in {**found, **stated}.items() if index is not None}

    def _initial_belief(self, mean: Any) -> np.ndarray:
        m, stationary, stated = self.n_states, self._stationary, self._initial_cov
        if np.shape(mean) not in ((), (m,)):
            raise ValueError(f"initial_mean must have shape ({m},); got {np.shape(mean)}")
        if stated is not None and len(stated) > 1:
            raise ValueError(f"initial_cov must be one {m} x {m} matrix; got shape {stated.shape}")
        diffuse = ~stationary & (stated is None) if self._diffuse is None else self._diffuse
        if (diffuse & stationary).any():
            raise ValueError("a state cannot start both diffuse and stationary")
        others = ~(diffuse | stationary)
        if stated is None and others.any():
            raise ValueError("give initial_cov for the states that are neither diffuse nor stationary")
        cov = stationary_cov(self._matrices["transition"][0], self._matrices["state_cov"][0], stationary)
        if stated is not None:
            cov += stated[0] * np.outer(others, others)
        return pack(mean + np.zeros(m), cov, np.diag(diffuse))

    def given(self, /, **sds: float) -> Self:
        """The same model with the standard deviations of some unknowns filled in."""
        for name, sd in sds.items():
            if name not in self.unknowns:
                known = listing(self.unknowns) or "none"
                raise ValueError(f"{name!r} is not among this model's unknowns ({known}){hint(name, self.unknowns)}")
            if as_real(name, sd) < 0:
                raise ValueError(f"the standard deviation of {name} must be at least 0, not {sd:g}")
        return type(self)(**self._arguments(sds))

    def _arguments(self, sds: Mapping[str, float]) -> dict[str, Any]:
        """The constructor's, with these unknowns filled in."""
        values = [float(sds[name]) ** 2 if name in sds else Unknown(name) for name in self.unknowns]
        matrices = dict(self._matrices)
        for name, owners in zip(("state_cov", "obs_cov"), np.split(self._owners, [self.n_states]), strict=True):
            if (places := np.flatnonzero(owners >= 0)).size:
                matrix = matrices[name][0].astype(object)
                matrix[places, places] = [values[owner] for owner in owners[places]]
                matrices[name] = matrix.tolist()
        return {
            **matrices,
            "initial_mean": self._start[0],
            "initial_cov": self._initial_cov,
            "diffuse": self._diffuse,
            "stationary": self._stationary,
            "state_names": self.state_names,
            "indexes": self._indexes,
        }

    def _inputs(self, inputs: Any, count: int, span: Span) -> np.ndarray | None:
        return span.inputs(inputs, self.n_inputs, count, "state_input" in self._matrices)

    def _window(self, span: Span, replaced: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The matrices of some steps. A replacement covers just those steps, and the moves into them."""
        start, n = span.start, span.n
        chosen = {
            name: each if len(each) == 1 else span.matrices(name, each, self._indexes.get(name))
            for name, each in self._matrices.items()
            if name not in replaced
        }
        for name, value in replaced.items():
            if name not in self._matrices:
                raise TypeError(f"{name!r} is not one of this model's matrices{hint(name, self._matrices)}")
            _, rows, columns = self._matrices[name].shape
            matrices = covariances(name, value, rows) if name.endswith("cov") else stack(name, value, rows, columns)
            if len(matrices) > 1:
                matrices = span.own_rows(name, matrices, index_of(value), name in MOVES)
            if len(matrices) not in (1, n):
                raise ValueError(f"{name} must be one matrix, or one for each of {n:,} steps; got {len(matrices):,}")
            chosen[name] = matrices[1:] if name in MOVES and start == 0 and len(matrices) > 1 else matrices
        return chosen
