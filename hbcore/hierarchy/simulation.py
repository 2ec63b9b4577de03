"""Simulating a hierarchy downwards, and evaluating its observed nodes at a posterior's draws."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hbcore._checks import RngLike, as_generator
from hbcore._native.base.rng import Stream
from hbcore.hierarchy import ops
from hbcore.hierarchy.expression import Expression
from hbcore.hierarchy.graph import Graph
from hbcore.hierarchy.integrals import require_proper
from hbcore.hierarchy.nodes import Known, Node, Part, fixing
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.tape import Function
from hbcore.mcmc import Posterior


def simulate(
    nodes: Sequence[Node],
    defined: Mapping[str, Expression],
    known: Known,
    held: Sequence[Part],
    rows: np.ndarray,
    rng: RngLike,
) -> dict[str, np.ndarray]:
    """Draw the nodes once for each row of values of the `held` parts."""
    parts = [part for node in nodes for part in node.parts]
    require_proper(parts, "simulation")
    results: dict[str, Expression] = {**{node.name: node for node in nodes}, **defined}
    fix = fixing(known)
    function = Function(
        [part.variable for part in held], [fix(x.op) for x in results.values()], forward_draws(parts, known)
    )
    found = np.split(function(rows, Stream(as_generator(rng))), np.cumsum([x.size for x in results.values()]), axis=1)
    return {
        name: values.reshape(len(rows), *x.shape) for (name, x), values in zip(results.items(), found, strict=False)
    }


def replicate(model: Graph, posterior: Posterior, fresh: Sequence[str], rng: RngLike) -> dict[str, np.ndarray]:
    """The observed nodes for each draw, after drawing anew those named `fresh` and those below them."""
    anew = {node.name for node in model._latent(fresh)}
    for node in model._nodes.values():
        if node.parts[0] not in model._given and not anew.isdisjoint(node.parents):
            anew.add(node.name)
    nodes = [node for node in model._nodes.values() if node.data is not None or node.name in anew]
    held = [node.parts[0] for node in model._free() if node.data is None and node.name not in anew]
    draws = draws_of(model, posterior, held)
    lead = draws[0].shape[:2] if draws else posterior._shape()
    rows = np.concatenate(np.concatenate([np.empty((*lead, 0)), *draws], axis=2))
    found = simulate(nodes, {}, model._given, held, rows, rng)
    return {name: values.reshape(*lead, *values.shape[1:]) for name, values in found.items()}


def draws_of(model: Graph, posterior: Posterior, parts: Sequence[Part]) -> list[np.ndarray]:
    """Shaped (chain, draw, entry), and lined up if some were thinned."""
    step = max((posterior.thinning(part.name) for part in parts), default=1)
    draws = [posterior[part.name][:, :: step // posterior.thinning(part.name)] for part in parts]
    return [
        values[:, :, node.missing] if node.observed else values.reshape(*values.shape[:2], -1)
        for values, node in zip(draws, [model[part.name] for part in parts], strict=True)
    ]


def forward_draws(parts: Iterable[Part], known: Known) -> list[tuple[Op, Op]]:
    fix = fixing(known)
    return [
        (part.variable, ops.spread(fix(part.recipe.draw()), part.variable.size)) for part in parts if part.recipe.draw
    ]
