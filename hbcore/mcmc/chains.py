"""Running chains: storage, threads, progress and Ctrl-C."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from hbcore._checks import RngLike, as_flag, as_generator, as_integer, as_real, listing
from hbcore._kernels import Chain
from hbcore._native.rng import Stream
from hbcore._native.sampler import Sampler
from hbcore._runtime import (
    ConvergenceWarning,
    NotEnoughMemoryError,
    available_cores,
    drain,
    require_memory,
    run_on_threads,
    single_blas_thread,
    warn,
)
from hbcore.mcmc.posterior import Posterior, Run, RunningMoments
from hbcore.mcmc.variable import Variable

P = TypeVar("P", bound=Posterior)

LATENT_MEMORY = 256e6
_MOST_CHAINS = 10_000
_MOST_STEPS = 10**18  # the loop counts in 64 bits
_SLICE_SECONDS = 0.005  # long beside taking the GIL and refilling the cache, short beside a run
_QUIET_SECONDS = 2.0


def run_chains(
    make_sampler: Callable[[Stream], Sampler],
    variables: Sequence[Variable],
    *,
    draws: int,
    warmup: int,
    chains: int,
    thin: int = 1,
    threads: int | None = None,
    rng: RngLike = None,
    progress: bool | None = None,
    latent_memory: float = LATENT_MEMORY,
    result: Callable[[Run], P] = Posterior,  # type: ignore[assignment]
) -> P:
    """Run `chains` samplers for `warmup + draws * thin` steps each, and check that they have mixed.

    `make_sampler` is called once a chain, in order, on the calling thread. `variables` lists what `Sampler.record`
    writes: the latent ones in order to its second array, the others in order to its first. Latent draws are thinned
    further to fit in `latent_memory` bytes. `result` makes the posterior, so that a model can return its own subclass.
    """
    draws = as_integer("draws", draws, minimum=1)
    warmup = as_integer("warmup", warmup)
    thin = as_integer("thin", thin, minimum=1)
    chains = as_integer("chains", chains, minimum=1, maximum=_MOST_CHAINS)
    threads = available_cores() if threads is None else as_integer("threads", threads, minimum=1)
    steps = as_integer("warmup + draws * thin", warmup + draws * thin, maximum=_MOST_STEPS)
    progress = None if progress is None else as_flag("progress", progress)
    storage = _Storage(variables, chains, draws, as_real("latent_memory", latent_memory, above=0))
    generator = as_generator(rng)
    seed = int(rng) if isinstance(rng, int | np.integer) else None
    settings = {"chains": chains, "draws": draws, "warmup": warmup, "thin": thin, "rng": seed}

    started = time.perf_counter()
    with single_blas_thread():
        streams = [Stream(generator) for _ in range(chains)]
        running = [
            Chain(make_sampler(stream), parameters, latent, warmup, thin, storage.latent_thin)
            for stream, parameters, latent in zip(streams, storage.parameters, storage.latent, strict=True)
        ]
        try:
            with closing(_Progress(running, steps, progress)) as bar:
                _advance_in_turns(running, min(threads, chains), bar.update)
        except KeyboardInterrupt:
            while any(chain.is_writing for chain in running):
                time.sleep(0.001)
            if not any(chain.n_draws for chain in running):
                raise
    posterior = result(storage.collect(running, settings, time.perf_counter() - started))
    _check(posterior)
    return posterior


def _advance_in_turns(chains: list[Chain], threads: int, tick: Callable[[], None]) -> None:
    """Threads take chains from one queue for a slice each, so that all advance together and no core idles."""
    waiting = deque(chains)

    def work() -> None:
        with single_blas_thread():
            for chain in drain(waiting):
                if chain.advance(_SLICE_SECONDS):
                    waiting.append(chain)

    def cancel() -> None:
        for chain in chains:
            chain.sampler.cancel()

    run_on_threads([work] * threads, cancel, tick)


def _check(posterior: Posterior) -> None:
    """Warn of draws that should not be trusted. A check that cannot finish must not cost the user the draws."""
    try:
        complaint = posterior._complaint()
    except KeyboardInterrupt:
        complaint = "The draws are complete, but the check of their mixing was interrupted. See summary()."
    except NotEnoughMemoryError as error:
        complaint = f"Mixing was not checked: {error}."
    if complaint:
        warn(complaint, ConvergenceWarning)


class _Progress:
    """A bar over all chains' steps: at once, never, or (`wanted` None) once the run has proved long."""

    def __init__(self, chains: list[Chain], steps: int, wanted: bool | None) -> None:
        self._chains, self._steps = chains, steps
        self._due = time.perf_counter() + {True: 0, None: _QUIET_SECONDS, False: np.inf}[wanted]
        self._bar: Any = None

    def update(self) -> None:
        if time.perf_counter() < self._due:
            return
        done = sum(chain.iteration for chain in self._chains)
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc="Sampling", total=self._steps * len(self._chains), initial=done, unit=" steps")
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Storage:
    """Two blocks shaped (chain, draw, value). Each variable's draws are a view of one of them."""

    def __init__(self, variables: Sequence[Variable], chains: int, draws: int, latent_memory: float) -> None:
        self.variables = tuple(variables)
        if not self.variables:
            raise ValueError("there are no variables to sample")
        if repeated := [name for name, count in Counter(v.name for v in self.variables).items() if count > 1]:
            raise ValueError(f"more than one variable is named {listing(repeated)}; rename one")
        n_parameters = sum(variable.size for variable in self.variables if not variable.latent)
        n_latent = sum(variable.size for variable in self.variables if variable.latent)
        affordable = max(int(latent_memory) // (8 * chains * n_latent), 1) if n_latent else draws
        self.latent_thin = -(-draws // affordable)
        kept = -(-draws // self.latent_thin)
        running_rows = 3 if self.latent_thin > 1 else 0
        require_memory(
            8 * chains * (draws * n_parameters + (kept + running_rows) * n_latent),
            f"{chains:,} chains of {draws:,} draws",
            "ask for fewer draws or chains (thin= runs longer without storing more)"
            + (", or lower latent_memory" if kept * n_latent > draws * n_parameters else ""),
        )
        self.parameters = np.empty((chains, draws, n_parameters))
        self.latent = np.empty((chains, kept, n_latent))

    def collect(self, chains: list[Chain], settings: dict[str, Any], seconds: float) -> Run:
        """The draws of the chains that have any, cut to the shortest."""
        begun = [index for index, chain in enumerate(chains) if chain.n_draws]
        counts = [chains[index].n_draws for index in begun]
        complete = sum(counts) == len(chains) * self.parameters.shape[1]
        rows = slice(None) if len(begun) == len(chains) else begun
        draws = dict(self._split(self.parameters[rows, : min(counts)], latent=False))
        draws.update(self._split(self.latent[rows, : -(-min(counts) // self.latent_thin)], latent=True))
        moments = {}
        if self.latent_thin > 1:
            by_chain = [dict(self._split(chains[index].moments, latent=True)) for index in begun]
            moments = {name: RunningMoments(counts, [chain[name] for chain in by_chain]) for name in by_chain[0]}
        return Run(self.variables, draws, settings, complete, seconds, self.latent_thin, moments)

    def _split(self, block: np.ndarray, *, latent: bool) -> Iterator[tuple[str, np.ndarray]]:
        start = 0
        for variable in self.variables:
            if variable.latent == latent:
                values = block[..., start : start + variable.size]
                yield variable.name, values.reshape(*block.shape[:-1], *variable.shape)
                start += variable.size
