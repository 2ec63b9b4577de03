"""Samplers for the user's own functions: Metropolis-Hastings and Gibbs."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import LowLevelCallable

from hbcore._checks import RngLike, listing
from hbcore._native.rng import Stream
from hbcore._native.user_samplers import Gibbs, Hastings, Metropolis, RandomWalk
from hbcore._report import Report
from hbcore._runtime import require_memory
from hbcore.distributions.base import Distribution, numbers, require
from hbcore.mcmc.chains import run_chains
from hbcore.mcmc.evidence import LogJoint
from hbcore.mcmc.posterior import Posterior, Run
from hbcore.mcmc.variable import Variable

_SIGNATURE = re.compile(r"double \(int, double \*(, void \*)?\)")


class MetropolisPosterior(Posterior):
    """Holds `x`. `acceptance` is each chain's share of accepted proposals after warm-up."""

    def __init__(self, run: Run, samplers: list[Metropolis]) -> None:
        super().__init__(run)
        steps = run.settings["draws"] * run.settings["thin"]
        self.acceptance = np.array([sampler.accepted / steps if run.complete else np.nan for sampler in samplers])
        self._sampler: Metropolis | None = samplers[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sampler": None}  # the user's function may not pickle

    def _unconstrained(self) -> tuple[np.ndarray, LogJoint]:
        if self._sampler is None:
            raise ValueError("a saved posterior has lost its log-density; pass both to hb.bridge_sampling")
        draws = self["x"].reshape(*self["x"].shape[:2], -1)
        if (draws == np.floor(draws)).all(axis=(0, 1)).any():
            raise ValueError("log_evidence needs a density of continuous values, but some draws of x are all whole")
        return draws, self._sampler.log_densities

    def _header(self) -> Report:
        return Report().heading(f"Metropolis-Hastings; {self.acceptance.mean():.0%} of proposals accepted")


def _start(name: str, value: ArrayLike) -> np.ndarray:
    array = np.array(numbers(name, value), order="C")
    require(np.isfinite(array), name, array, "finite")
    if not array.size:
        raise ValueError(f"{name} is empty")
    return array


def _generator_of(stream: Stream) -> np.random.Generator:
    """For the user's functions: one for each chain."""
    return np.random.default_rng(stream.words)


def _proposal_functions(proposal: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """draw(x, generator) and log_q(to, origin), from any of the forms of `proposal`."""
    if isinstance(proposal, tuple) and len(proposal) == 2 and callable(proposal[0]) and callable(proposal[1] or len):
        return proposal
    if not (hasattr(proposal, "rvs") or callable(proposal)):
        raise TypeError("proposal must be a distribution, a function from x to a distribution, or a pair (draw, log_q)")
    law_at = (lambda x: proposal) if hasattr(proposal, "rvs") else proposal

    def draw(x: Any, generator: np.random.Generator) -> Any:
        law = law_at(x)
        if not hasattr(law, "rvs"):
            raise TypeError(f"proposal(x) must return a distribution, not {type(law).__name__}")
        rvs = partial(law.rvs, **{"rng" if isinstance(law, Distribution) else "random_state": generator})
        value = rvs()
        return rvs(size=shape) if shape and np.ndim(value) == 0 else value

    def log_q(to: Any, origin: Any) -> Any:
        law = law_at(origin)
        return law.logpdf(to) if hasattr(law, "logpdf") else law.logpmf(to)

    return draw, log_q


def metropolis(
    log_density: Callable[[Any], float] | LowLevelCallable,
    start: ArrayLike,
    *,
    proposal: Any = None,
    draws: int = 1000,
    warmup: int | None = None,
    thin: int | None = None,
    chains: int = 4,
    rng: RngLike = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> MetropolisPosterior:
    """Draw `x` from the density proportional to exp(log_density(x)), by default with an adaptive random walk.

    `proposal` is a distribution (for independent proposals), a function from x to a distribution, or a pair of
    functions `draw(x, generator)` and `log_q(to, origin)`, the second None if the proposal is symmetric.
    A random walk needs about 3 d steps for each independent draw, so `thin` and `warmup` grow with the size d of x.
    """
    point = _start("start", start)
    function, takes_data, d = log_density, False, point.size
    if isinstance(log_density, LowLevelCallable):
        if not (matched := _SIGNATURE.fullmatch(log_density.signature)):
            raise TypeError(
                "a compiled log_density must be 'double (int, double *)' or 'double (int, double *, void *)', "
                f"not {log_density.signature!r}"
            )
        function, takes_data = tuple.__getitem__(log_density, 0), bool(matched[1])
    elif not callable(log_density):
        raise TypeError(f"log_density must be a function or a scipy.LowLevelCallable, not {type(log_density).__name__}")
    functions = None if proposal is None else _proposal_functions(proposal, point.shape)
    if functions is None:
        require_memory(64 * d * d, f"the random walk's covariance in {d:,} dimensions", "give a proposal")
    samplers: list[Metropolis] = []

    def make_sampler(stream: Stream) -> Metropolis:
        common = function, takes_data, point, stream
        samplers.append(Hastings(*common, *functions, _generator_of(stream)) if functions else RandomWalk(*common))
        samplers[-1].owner = log_density
        return samplers[-1]

    return run_chains(
        make_sampler,
        [Variable("x", point.shape)],
        draws=draws,
        warmup=(1000 if functions else 500 + 500 * d + 20 * d * d) if warmup is None else warmup,
        thin=(1 if functions else 1 + 2 * d) if thin is None else thin,
        chains=chains,
        rng=rng,
        threads=1 if threads is None and (functions or callable(function)) else threads,  # they would share the GIL
        progress=progress,
        result=partial(MetropolisPosterior, samplers=samplers),
    )


def gibbs(
    steps: Mapping[str, Callable[[dict[str, Any], np.random.Generator], ArrayLike]],
    start: Mapping[str, ArrayLike],
    *,
    draws: int = 1000,
    warmup: int = 500,
    thin: int = 1,
    chains: int = 4,
    rng: RngLike = None,
    threads: int = 1,
    progress: bool | None = None,
) -> Posterior:
    """Data augmentation: each sweep sets `state[name] = step(state, generator)` for every step, in order."""
    for name, mapping in [("steps", steps), ("start", start)]:
        if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
            raise TypeError(f"{name} must be a dict by the variables' names, not {type(mapping).__name__}")
    if odd := set(steps) ^ set(start):
        raise ValueError(f"steps and start must name the same variables, but only one has {listing(sorted(odd))}")
    plan, variables, size = [], [], 0
    for name, step in steps.items():
        if not callable(step):
            raise TypeError(f"the step for {name} must be a function (state, generator), not {type(step).__name__}")
        shape = _start(f"start[{name!r}]", start[name]).shape
        variables.append(Variable(name, shape, discrete=bool(shape) and np.asarray(start[name]).dtype.kind != "f"))
        plan.append((name, step, f"the step for {name}", shape, size))
        size += variables[-1].size

    def make_sampler(stream: Stream) -> Gibbs:
        return Gibbs(
            plan, {name: np.array(value)[()] for name, value in start.items()}, size, _generator_of(stream), stream
        )

    return run_chains(
        make_sampler,
        variables,
        draws=draws,
        warmup=warmup,
        thin=thin,
        chains=chains,
        rng=rng,
        threads=threads,
        progress=progress,
    )
