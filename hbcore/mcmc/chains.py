"""Starting and continuing chains: their options, their memory, and the posterior that comes of them."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import numpy as np

from hbcore import __version__
from hbcore._checks import RngLike, as_flag, as_generator, as_integer, as_real, hint, listing
from hbcore._executors import ExecutorLike
from hbcore._native.base.rng import Stream, draw_seed
from hbcore._native.mcmc.checkpoint import CheckpointError
from hbcore._runtime import (
    ConvergenceWarning,
    NotEnoughMemoryError,
    available_cores,
    available_memory,
    require_memory,
    warn,
)
from hbcore.mcmc.drive import Output, Schedule, Start, on_executor, on_threads
from hbcore.mcmc.run import Bookmark, Run, RunningMoments
from hbcore.mcmc.source import TUNING, Draw, Source
from hbcore.mcmc.variable import Variable

_MOST_CHAINS = 10_000
_MOST_STEPS = 10**18  # the loop counts in 64 bits
_RUN, _COMPARED = 12, 20_000  # of the latest observations, in which a repeat is sought
_WORTH, _MOST_WORTH = 20, 400  # in draws, of a sampler's tuning: once the data have doubled, and at most


class RunOptions(TypedDict, total=False):
    """Where chains run, and what is shown meanwhile. None of these changes a draw."""

    threads: int | None
    executor: ExecutorLike
    progress: bool | None


class ChainOptions(RunOptions, total=False):
    """What every sampler takes beside `draws` and `warmup`."""

    chains: int
    thin: int
    rng: RngLike
    latent_memory: float


def run_chains(source: Source, draws: int, warmup: int, **options: Unpack[ChainOptions]) -> Any:
    """Run each chain for `warmup + draws * thin` steps, check that they have mixed, and return the source's posterior.

    Latent draws are thinned further to fit in `latent_memory` bytes.
    """
    return _start_chains(source, draws, warmup, options, [])


def update_chains(source: Source, run: Run, new_data: Any, draws: int | None, warmup: int | None, **given: Any) -> Any:
    """The posterior given the source's data and these, by chains that start where those of `run` stopped.

    `given` has options of the chains, which by default are as before, and whatever else comes with the data.
    """
    options: Any = {name: run.settings[name] for name in ("chains", "thin")}
    if run.bookmark is not None:
        options["latent_memory"] = run.bookmark.latent_memory
    options |= {name: given.pop(name) for name in list(given) if name in ChainOptions.__optional_keys__}
    earlier, source = source, source.with_data(new_data, **given)
    _warn_if_repeated(earlier.responses(), source.responses())
    origins = [run.last_draw(chain) for chain in range(len(next(iter(run.draws.values()))))]
    if earlier.n_data and run.bookmark is not None and run.version == __version__:
        # The posterior moves by about the root of the new data's share, in sds, and its old shape then says less.
        worth = min(_WORTH * earlier.n_data / max(source.n_data - earlier.n_data, 1), _MOST_WORTH)
        make_sampler = earlier.prepare()
        for origin, seed, state in zip(origins, run.bookmark.seeds, run.bookmark.states, strict=True):
            with suppress(CheckpointError):
                (sampler := make_sampler(Stream(seed))).checkpoint(state)
                origin[TUNING] = np.r_[worth, sampler.tuning()]  # type: ignore[attr-defined]
    draws = run.settings["draws"] if draws is None else draws
    return _start_chains(source, draws, source.update_warmup if warmup is None else warmup, options, origins)


def _warn_if_repeated(earlier: Sequence[np.ndarray], later: Sequence[np.ndarray]) -> None:
    """It is easy to pass all the data so far, or a window that overlaps."""
    if not earlier:
        return
    old, new = earlier[-1][-_COMPARED:], later[-1][sum(map(len, earlier)) - sum(map(len, later)) :]
    old, new = old[np.isfinite(old)], new[np.isfinite(new)]
    if _repeats_run(old[-_RUN:], new) or _repeats_values(old, new):
        warn("The new data repeat some of the earlier ones, which now count twice; pass only what is new.")


def _repeats_run(last: np.ndarray, new: np.ndarray) -> bool:
    """Chance does not repeat so varied a run, even of rounded values."""
    starts = np.arange(len(new) - len(last) + 1)
    for place, value in enumerate(last):
        starts = starts[new[starts + place] == value]
    return len(starts) > 0 and len(np.unique(last)) >= 2 * _RUN // 3


def _repeats_values(old: np.ndarray, new: np.ndarray) -> bool:
    """In any order. A new value matches an old one about as often as the old ones match each other (Good, 1953)."""
    distinct, counts = np.unique(old, return_counts=True)
    expected = len(new) * (counts[counts > 1].sum() + 2) / (len(old) + 2)
    return bool(np.isin(distinct, new).sum() > expected + 6 * np.sqrt(expected) + _RUN // 2)


def _start_chains(source: Source, draws: int, warmup: int, options: ChainOptions, origins: list[Draw]) -> Any:
    _refuse_unknown(options, ChainOptions)
    rng = options.get("rng")
    settings = {
        "chains": as_integer("chains", options.get("chains", 4), minimum=1, maximum=_MOST_CHAINS),
        "draws": as_integer("draws", draws, minimum=1),
        "warmup": as_integer("warmup", warmup),
        "thin": as_integer("thin", options.get("thin", 1), minimum=1),
    }
    memory = as_real("latent_memory", options.get("latent_memory", 256e6), above=0)
    generator = as_generator(rng)
    seed = int(rng) if isinstance(rng, int | np.integer) else None
    seeds = [draw_seed(generator) for _ in range(settings["chains"])]
    run = _run(source, {**settings, "rng": seed}, _starts(seeds, origins), memory, options)
    return _checked(source.posterior(run))


def _starts(seeds: Sequence[np.ndarray], origins: Sequence[Draw]) -> list[Start]:
    return [(seed, origins[place % len(origins)] if origins else None) for place, seed in enumerate(seeds)]


def continue_chains(source: Source, run: Run, draws: int, **options: Unpack[RunOptions]) -> Any:
    """The posterior of `run` and `draws` more."""
    _refuse_unknown(options, RunOptions)
    if (bookmark := run.bookmark) is None:
        raise ValueError("these chains were interrupted in the middle of a step, so they cannot go on; sample anew")
    first = run.settings["draws"]
    settings = run.settings | {"draws": first + as_integer("draws", draws, minimum=1)}

    def go_on(start: Bookmark) -> Any:
        starts = list(zip(start.seeds, start.states, strict=True))
        later = _run(source, settings, starts, start.latent_memory, options, first=first, least_thin=run.latent_thin)
        if start.earlier:
            tallies = [_added(*pair, sign=1) for pair in zip(later.tallies, start.earlier, strict=True)]
            later = replace(later, tallies=tallies)
        if later.bookmark is not None:
            later = replace(later, bookmark=replace(later.bookmark, earlier=start.earlier, origins=start.origins))
        return _checked(source.posterior(run.followed_by(later)))

    basis = source.basis()
    is_same_basis = basis.shape == bookmark.basis.shape and np.allclose(basis, bookmark.basis, rtol=0, atol=1e-7)
    if run.version == __version__ and is_same_basis:
        with suppress(CheckpointError):
            return go_on(bookmark)
    warn(
        f"These chains were stopped by another sampler (hbcore {run.version}, or other eigenvectors of a dense "
        "relation), so new ones warm up and take over. Their draws are from the same posterior, but are not those of "
        "an unbroken run."
    )
    return go_on(_warmed_anew(source, run, bookmark, options))


def repeat_chains(source: Source, run: Run, wanted: int) -> Run | None:
    """The same chains again, long enough to keep `wanted` draws of the latent variables, or as many as memory allows.

    None if they were interrupted, or if that would be under twice the draws that `run` has.
    """
    if run.bookmark is None:
        return None
    chains, draws = run.settings["chains"], run.settings["draws"]
    size = 8 * chains * max(sum(variable.size for variable in run.variables if variable.latent), 1)  # of a draw
    kept = min(_divide_up(wanted, chains), available_memory() // (4 * size))
    if kept < 2 * _divide_up(draws, run.latent_thin):
        return None
    settings = run.settings | {"draws": kept * max(draws // kept, 1)}
    again = _run(source, settings, _starts(run.bookmark.seeds, run.bookmark.origins), kept * size, {})
    if not again.complete:
        raise KeyboardInterrupt
    return again


def _warmed_anew(source: Source, run: Run, old: Bookmark, options: RunOptions) -> Bookmark:
    """New chains at the end of their warm-up, which carry the old ones' tallies."""
    generator = np.random.default_rng([run.settings["draws"], *np.ravel(old.seeds).tolist()])
    starts = _starts([draw_seed(generator) for _ in old.seeds], old.origins)
    warm = _run(source, run.settings | {"draws": 1}, starts, old.latent_memory, options)
    if warm.bookmark is None:
        raise KeyboardInterrupt
    return replace(
        warm.bookmark, earlier=[_added(*pair, sign=-1) for pair in zip(run.tallies, warm.tallies, strict=True)]
    )


def _added(tallies: dict[str, Any], others: dict[str, Any], *, sign: int) -> dict[str, Any]:
    return {name: tallies.get(name, 0) + sign * others.get(name, 0) for name in tallies | others}


def _refuse_unknown(options: Any, kind: Any) -> None:
    known = sorted(kind.__optional_keys__)
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"there is no option {unknown[0]!r} here, only {listing(known)}{hint(unknown[0], known)}")


def _run(
    source: Source,
    settings: dict[str, Any],
    starts: Sequence[Start],
    latent_memory: float,
    options: RunOptions,
    *,
    first: int = 0,
    least_thin: int = 1,
) -> Run:
    """The draws from the one numbered `first`. Their latent values are thinned by a multiple of `least_thin`."""
    threads = options.get("threads")
    executor = options.get("executor")
    progress = options.get("progress")
    if threads is None:
        threads = 1 if source.holds_gil else available_cores()
    threads = as_integer("threads", threads, minimum=1)
    progress = None if progress is None else as_flag("progress", progress)
    variables = tuple(source.variables())
    started = time.perf_counter()
    copies = 1 if executor is None and not first else 2  # joining takes a copy
    schedule = _schedule(source, variables, settings, latent_memory, first, least_thin, copies)
    if executor is None:
        output = on_threads(source, schedule, starts, threads, progress)
    else:
        output = on_executor(source, schedule, starts, executor, progress)
    seconds = time.perf_counter() - started
    endings = output.endings
    draws, moments = _collect(variables, schedule, output)
    complete = len(endings) == len(starts) and all(ending.n_draws == schedule.draws for ending in endings)
    states = [ending.state for ending in endings if ending.state is not None]
    seeds = [seed for seed, _ in starts]
    origins = [origin for _, origin in starts if isinstance(origin, dict)]
    bookmark = (
        Bookmark(seeds, states, source.basis(), latent_memory, [], origins) if len(states) == len(starts) else None
    )
    tallies = [ending.tallies for ending in endings]
    run = Run(variables, draws, settings, complete, seconds, schedule.latent_thin, moments, tallies, bookmark)
    return source.present(run)


def _schedule(
    source: Source,
    variables: Sequence[Variable],
    settings: dict[str, Any],
    latent_memory: float,
    first: int,
    least_thin: int,
    copies: int,
) -> Schedule:
    chains, draws, warmup, thin = (settings[name] for name in ("chains", "draws", "warmup", "thin"))
    as_integer("warmup + draws * thin", warmup + draws * thin, maximum=_MOST_STEPS)
    if not variables:
        raise ValueError("there are no variables to sample")
    if repeated := [name for name, count in Counter(v.name for v in variables).items() if count > 1]:
        raise ValueError(f"more than one variable is named {listing(repeated)}; rename one")
    n_parameters = sum(variable.size for variable in variables if not variable.latent)
    n_latent = sum(variable.size for variable in variables if variable.latent)
    n_shown = sum(variable.size for variable in source.shown() if variable.latent)
    affordable = max(int(latent_memory) // (8 * chains * n_shown), 1) if n_shown else draws
    latent_thin = least_thin * _divide_up(draws, affordable * least_thin)
    kept = _divide_up(draws, latent_thin)
    running_rows = 3 if latent_thin > 1 else 0  # a draw that is not kept, and the two running moments
    require_memory(
        8 * copies * chains * (draws * n_parameters + (kept + running_rows) * n_latent),
        f"{chains:,} chains of {draws:,} draws",
        "ask for fewer draws or chains (thin= runs longer without storing more)"
        + (", or lower latent_memory" if kept * n_latent > draws * n_parameters else ""),
    )
    return Schedule(first, draws - first, warmup, thin, latent_thin, n_parameters, n_latent)


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _collect(
    variables: Sequence[Variable], schedule: Schedule, output: Output
) -> tuple[dict[str, np.ndarray], dict[str, RunningMoments]]:
    """Views of the draws of the chains that have any, cut to the shortest, and the thinned variables' moments."""
    parameters, latent, endings = output
    begun = [index for index, ending in enumerate(endings) if ending.n_draws]
    counts = [endings[index].n_draws for index in begun]
    rows = slice(None) if len(begun) == len(endings) else begun

    def split(block: np.ndarray, *, latent: bool) -> Iterator[tuple[str, np.ndarray]]:
        start = 0
        for variable in variables:
            if variable.latent == latent:
                yield (
                    variable.name,
                    block[..., start : start + variable.size].reshape(block.shape[:-1] + variable.shape),
                )
                start += variable.size

    draws = dict(split(parameters[rows, : min(counts)], latent=False))
    draws.update(split(latent[rows, : schedule.n_kept(min(counts))], latent=True))
    if schedule.latent_thin == 1:
        return draws, {}
    by_chain = [dict(split(endings[index].moments, latent=True)) for index in begun]
    return draws, {name: RunningMoments(counts, [chain[name] for chain in by_chain]) for name in by_chain[0]}


def _checked(posterior: Any) -> Any:
    """Warn of draws that should not be trusted. A check that cannot finish must not cost the user the draws."""
    try:
        complaint = posterior._complaint()
    except KeyboardInterrupt:
        complaint = "The draws are complete, but the check of their mixing was interrupted. See summary()."
    except NotEnoughMemoryError as error:
        complaint = f"Mixing was not checked: {error}."
    if complaint:
        warn(complaint, ConvergenceWarning)
    return posterior
