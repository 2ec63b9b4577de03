"""Plots of fits, posteriors and states, with matplotlib. Each draws on given or new axes, and returns them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hbcore._checks import RngLike, as_choice, as_integer, as_real
from hbcore._extras import optional
from hbcore.mcmc import Posterior

__all__ = ["densities", "forest", "predictive", "qq", "ranks", "residuals", "shrinkage", "states", "traces"]

Names = str | Iterable[str] | None
_MOST_PANELS = 40
_MOST_LABELS = 60
_RANK_BINS = 20
_GUIDE = {"color": "0.5", "linewidth": 0.8, "linestyle": "--", "zorder": 0}


def traces(post: Posterior, names: Names = None, *, axes: Any = None) -> np.ndarray:
    """Each chain's path. `names` are variables, as "beta", or entries, as "beta[Days]"; by default the parameters."""
    axes, panels = _panels(post, names, axes, "draw")
    for ax, draws in panels:
        ax.plot(draws.T, linewidth=0.5, alpha=0.7)
    return axes


def ranks(post: Posterior, names: Names = None, *, axes: Any = None) -> np.ndarray:
    """A histogram for each chain of its draws' ranks among all. They are flat if the chains agree."""
    from scipy.stats import rankdata

    axes, panels = _panels(post, names, axes, "rank, as a share")
    edges = np.linspace(0, 1, _RANK_BINS + 1)
    for ax, draws in panels:
        for chain, own in enumerate((rankdata(draws).reshape(draws.shape) - 0.5) / draws.size):
            heights = np.histogram(own, edges, density=True)[0]
            ax.stairs(chain + heights / 2, edges, baseline=chain, fill=True, alpha=0.7)
            ax.axhline(chain + 0.5, **_GUIDE)
        ax.set(yticks=np.arange(len(draws)), ylabel="chain")
    return axes


def densities(post: Posterior, names: Names = None, *, axes: Any = None) -> np.ndarray:
    """Each chain's marginal density."""
    axes, panels = _panels(post, names, axes, "")
    for ax, draws in panels:
        for own in draws:
            ax.plot(*_density(own, draws.min(), draws.max()), linewidth=1)
        ax.set(yticks=[], ylim=(0, None))
    return axes


def forest(result: Any, group: str, effect: str | None = None, *, level: float = 0.95, ax: Any = None) -> Any:
    """The effects of a grouping factor's levels, in order of size, with intervals. `effect` is by default the first."""
    from scipy.special import ndtri

    factor, column = _effect(result, group, effect)
    tail = (1 - as_real("level", level, above=0, below=1)) / 2
    centre = _level_effects(result, group)[:, column]
    if isinstance(result, Posterior):
        lower, upper = np.quantile(result[f"u_{group}"][..., column], [tail, 1 - tail], axis=(0, 1))
    else:
        lower, upper = centre + np.outer([1, -1], ndtri(tail) * result.random_se[group].iloc[:, column])
    order, places = np.argsort(centre), np.arange(len(centre))
    ax = _one(ax, factor.columns[column], group, height=np.clip(1 + 0.2 * len(order), 3, 10))
    ax.hlines(places, lower[order], upper[order], linewidth=1)
    ax.plot(centre[order], places, "o", markersize=4)
    ax.axvline(0, **_GUIDE)
    _label_levels(ax, factor.levels[order])
    return ax


def shrinkage(result: Any, group: str, *, ax: Any = None) -> Any:
    """For each level, the mean of its responses and the mean of its fitted values, which the model has pooled."""
    factor, seen = _effect(result, group, None)[0], result._observations("a plot of shrinkage")
    weights = seen.weights * factor.Z.any(axis=1)
    sizes = np.bincount(factor.codes, weights * seen.trials, len(factor.levels))
    used = np.flatnonzero(sizes)
    raw, pooled, population = (
        np.bincount(factor.codes, weights * values, len(sizes))[used] / sizes[used]
        for values in (seen.y, *(seen.trials * _used(result, result.predict(groups=g)) for g in (True, False)))
    )
    order, places = np.argsort(raw), np.arange(len(used))
    ax = _one(ax, f"mean of {result._form.design.response_name}", group, height=np.clip(1 + 0.2 * len(used), 3, 10))
    ax.hlines(places, raw[order], pooled[order], color="0.6", linewidth=1)
    ax.plot(raw[order], places, "o", markerfacecolor="white", markersize=5, label="raw")
    ax.plot(pooled[order], places, "o", color="C0", markersize=4, label="pooled")
    ax.plot(population[order], places, "|", color="0.4", label="population")
    _label_levels(ax, factor.levels[used[order]])
    ax.legend(frameon=False, loc="lower right")
    return ax


def residuals(result: Any, kind: str = "pearson", *, ax: Any = None) -> Any:
    """Residuals against fitted means."""
    values = result.residuals(kind)
    ax = _one(ax, "fitted", f"{kind} residual")
    ax.plot(result.predict(), values, ".", alpha=0.6)
    ax.axhline(0, **_GUIDE)
    return ax


def qq(result: Any, group: str | None = None, effect: str | None = None, *, ax: Any = None) -> Any:
    """Normal quantiles against those of the Pearson residuals or of a group's effects, with the quartiles' line."""
    from scipy.special import ndtri

    if group is None:
        values, label = _used(result, result.residuals("pearson")), "pearson residual"
    else:
        factor, column = _effect(result, group, effect)
        values, label = _level_effects(result, group)[:, column], f"{group}: {factor.columns[column]}"
    ax = _one(ax, "normal quantile", label)
    normal = ndtri((np.arange(len(values)) + 0.5) / len(values))
    ax.plot(normal, np.sort(values), ".")
    low, high = np.quantile(values, [0.25, 0.75])
    ax.plot(normal[[0, -1]], (low + high + normal[[0, -1]] * (high - low) / ndtri(0.75)) / 2, **_GUIDE)
    return ax


def predictive(
    result: Any, n: int = 50, *, groups: bool | str | None = None, rng: RngLike = None, ax: Any = None
) -> Any:
    """The distribution of the response, over those of `n` simulations of it."""
    seen = result._observations("a predictive plot")
    samples = np.vstack([_used(result, result.simulate(n, groups=groups, rng=rng)), seen.y])
    low, high = np.quantile(samples, [0.0005, 0.9995])
    low, high = min(low, seen.y.min()), max(high, seen.y.max())
    counts = seen.family.kind is not None and high - low <= 100
    ax = _one(ax, result._form.design.response_name, "share of rows" if counts else "density")
    for place, values in enumerate(samples):
        style: dict[str, Any] = {
            "color": "C0",
            "alpha": 0.25,
            "linewidth": 0.8,
            "label": None if place else "simulated",
        }
        if place == n:
            style = {"color": "black", "linewidth": 1.8, "label": "observed"}
        if counts:
            edges = np.arange(np.floor(low), np.ceil(high) + 2) - 0.5
            ax.stairs(np.histogram(values, edges)[0] / len(values), edges, baseline=None, **style)
            ax.xaxis.get_major_locator().set_params(integer=True)
        else:
            ax.plot(*_density(values, low, high), **style)
    ax.set_ylim(0, None)
    ax.legend(frameon=False)
    return ax


def states(result: Any, state: int | str = 0, *, level: float = 0.95, ax: Any = None) -> Any:
    """One element's mean and band, from a state-space model's `filter`, `smooth`, `forecast` or posterior."""
    level = as_real("level", level, above=0, below=1)
    steps: Any
    names: Any
    if isinstance(result, Posterior):
        if result["state"].ndim != 4:
            raise ValueError("states draws one series, and this result has several")
        (steps, names), mean = result.labels("state"), result.mean("state")
        lower, upper = np.quantile(result["state"], [(1 - level) / 2, (1 + level) / 2], axis=(0, 1))
    else:
        if result._labels.many:
            raise ValueError("states draws one series, and this result has several")
        mean, (lower, upper) = np.asarray(result.mean), map(np.asarray, result.interval(level))
        steps = range(len(mean)) if result.index is None else result.index
        names = range(mean.shape[1]) if result._columns is None else result._columns
    labels = list(map(str, names))
    if isinstance(state, str):
        state = labels.index(as_choice("state", state, labels))
    state = as_integer("state", state, maximum=len(labels) - 1)
    times = _times(steps)
    ax = _one(ax, "", labels[state])
    (line,) = ax.plot(times, mean[:, state])
    ax.fill_between(times, lower[:, state], upper[:, state], color=line.get_color(), alpha=0.25, linewidth=0)
    return ax


def _times(steps: Any) -> np.ndarray:
    """Numbers or dates; other labels are counted."""
    import pandas as pd

    index = pd.Index(steps)
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    return np.asarray(index) if index.dtype.kind in "iufM" else np.arange(len(index))


def _one(ax: Any, x: str, y: str, height: float = 4) -> Any:
    if ax is None:
        ax = optional("matplotlib.pyplot", "hb.plots").subplots(figsize=(6, height), layout="constrained")[1]
    ax.set_xlabel(x, parse_math=False, usetex=False)
    ax.set_ylabel(y, parse_math=False, usetex=False)
    return ax


def _panels(post: Posterior, names: Names, axes: Any, x: str) -> tuple[np.ndarray, list[tuple[Any, np.ndarray]]]:
    """The axes, and each with the draws of its entry, shaped (chain, draw)."""
    if not isinstance(post, Posterior):
        raise TypeError(f"this plot takes a posterior, not {type(post).__name__}")
    if names is None:
        names = [variable.name for variable in post._parameters()]
    found = []
    for name in [names] if isinstance(names, str) else names:
        variable = post._variable(name if name in post else name.partition("[")[0])
        entries = dict(zip(variable.row_labels(variable.free_entries()), variable.free_entries(), strict=True))
        draws = post[variable.name].reshape(*post[variable.name].shape[:2], -1)
        chosen = entries if name in post else [as_choice("each name", name, entries)]
        found += [(label, draws[..., entries[label]]) for label in chosen]
    if not 0 < len(found) <= _MOST_PANELS:
        raise ValueError(f"that makes {len(found):,} panels; choose from 1 to {_MOST_PANELS} entries with names")
    if axes is None:
        across = min(len(found), 3)
        down = -(-len(found) // across)
        figure = optional("matplotlib.pyplot", "hb.plots").figure(
            figsize=(3.6 * across, 2.2 * down), layout="constrained"
        )
        axes = [figure.add_subplot(down, across, place + 1) for place in range(len(found))]
    if len(axes := np.ravel(axes)) != len(found):
        raise ValueError(f"axes must hold one for each of {len(found)} entries, not {len(axes)}")
    for ax, (label, _) in zip(axes, found, strict=True):
        ax.set_title(label, parse_math=False, usetex=False, fontsize="medium")
        ax.set_xlabel(x)
    return axes, [(ax, draws) for ax, (_, draws) in zip(axes, found, strict=True)]


def _density(values: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """A normal kernel with Silverman's width, reflected at the ends, so that none of it crosses a boundary."""
    from scipy.ndimage import gaussian_filter1d

    counts, edges = np.histogram(values, 256, (low, high))
    step, quartiles = edges[1] - edges[0], np.ptp(np.quantile(values, [0.25, 0.75])) / 1.34
    width = 0.9 * min(values.std(), quartiles or np.inf) * len(values) ** -0.2
    return edges[1:] - step / 2, gaussian_filter1d(counts / (len(values) * step), np.clip(width / step, 0.5, 256))


def _effect(result: Any, group: str, effect: str | None) -> tuple[Any, int]:
    factors = {each.factor.name: each.factor for each in result._form.groups}
    factor = factors[as_choice("group", group, factors)]
    return factor, 0 if effect is None else factor.columns.index(as_choice("effect", effect, factor.columns))


def _level_effects(result: Any, group: str) -> np.ndarray:
    return result.mean(f"u_{group}") if isinstance(result, Posterior) else result.random[group].to_numpy()


def _used(result: Any, values: np.ndarray) -> np.ndarray:
    rows = result._form.design.rows
    return values if rows is None else values[..., rows]


def _label_levels(ax: Any, levels: Sequence[Any]) -> None:
    shown = list(map(str, levels)) if len(levels) <= _MOST_LABELS else []
    ax.set_yticks(range(len(shown)), shown, parse_math=False, usetex=False, fontsize="small")
