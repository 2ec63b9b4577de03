"""A posterior as ArviZ holds one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore._extras import optional
from hbcore.mcmc.draws import Draws


def to_arviz(post: Draws, names: Sequence[str], log_likelihood: bool) -> Any:
    """The groups are built as xarray datasets, which both generations of ArviZ take; their `from_dict`s differ."""
    arviz, xarray = optional("arviz", "to_arviz"), optional("xarray", "to_arviz")
    step = max(map(post.thinning, post.names if log_likelihood else names), default=1)
    chains, draws = post._shape()
    samples = {"chain": np.arange(chains), "draw": np.arange(0, draws, step)}
    named, coords, arrays = post._dimensions(), dict(samples), {}
    for name in names:
        dims = []
        for axis, labels in enumerate(post._variable(name).axis_labels()):
            dim = named[name][axis] if name in named else f"{name}_dim_{axis}"
            dims.append(_plain(f"{dim}_level" if dim in post or dim in samples else dim))
            coords[dims[-1]] = as_coordinate(labels)
        arrays[_plain(name)] = ([*samples, *dims], post[name][:, :: step // post.thinning(name)].copy())
    attrs = {"inference_library": "hbcore", "inference_library_version": post.version}
    groups = {"posterior": xarray.Dataset(arrays, coords, attrs)}
    if log_likelihood:
        response, axes, y, values = post._pointwise()
        response = _plain(f"{response}_observed" if response in (*samples, *axes) else response)
        axes = {name: as_coordinate(labels) for name, labels in axes.items()}
        rows = {"row": axes["row"]}
        groups["log_likelihood"] = xarray.Dataset({response: ([*samples, "row"], values)}, samples | rows, attrs)
        groups["observed_data"] = xarray.Dataset({response: (list(axes), y.copy())}, axes, attrs)
    return arviz.InferenceData(**groups) if arviz.__version__.startswith("0.") else xarray.DataTree.from_dict(groups)


def _plain(name: str) -> str:
    """A slash would be read as a path."""
    return name.replace("/", "_")


def as_coordinate(labels: Any) -> np.ndarray:
    array = np.asarray(labels)
    return array if array.ndim == 1 and array.dtype != object else np.array([str(label) for label in labels])
