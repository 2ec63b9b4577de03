"""Pointwise log-likelihoods for leave-one-out, with a row's own effects integrated out.

Importance sampling fails for a row that largely determines its own effect: no draw shows where that effect would be
without it. The identity 1 / p(y_i | other rows) = E[1 / p(y_i | other rows, t)] holds for any part t of the parameters,
so such a row's effects are left out of t (Vehtari, Mononen, Tolvanen, Sivula and Winther, 2016).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore.formula import Encoded, EncodedFactor
from hbcore.mcmc.loo import log_sum_exp
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import IN_CACHE, Draws, batches, each_on_threads, some_rows
from hbcore.mixed.analysis.observations import Observations
from hbcore.mixed.analysis.structured import StructuredObservations
from hbcore.mixed.form.related import FieldFactor, RelatedFactor
from hbcore.mixed.priors.tails import Tail

if TYPE_CHECKING:
    from hbcore.mixed.fields.field import Conditionals

# The variance of a row's log-likelihood over the draws. It is at least h^2 / 2 for a normal row of leverage h, and
# importance ratios have a finite variance up to h = 1/2.
_STEADY = 0.125
_TOGETHER = 16  # normal rows of one neighbourhood
_SPACING = 0.25  # of the trapezium rule, in the inverse sinh of the distance from the draw


@dataclass(frozen=True, eq=False)
class Level:
    """The effects of one level, and their prior given all other effects. Arrays start with the draws."""

    Z: np.ndarray  # (trait, row, column), for the rows of its neighbourhood
    effects: np.ndarray
    deviations: np.ndarray  # (draw, term, column): the independent terms of the prior that the effects enter
    coefficients: np.ndarray  # of the effects in each term
    root: np.ndarray  # of a term's covariance
    tail: Tail | None
    is_field: bool


def integrate_own_effects(loglik: np.ndarray, draws: Draws, rows: Encoded, fitted: Observations) -> np.ndarray:
    """Replace the unsteady columns of `loglik`, which is shaped (draw, row), and return their places."""
    factors = {group.factor.name: group.factor for group in draws.engine.form.groups}
    usable = [
        factor
        for factor in rows.factors
        if factor.basis is None
        and (
            not isinstance(whole := factors[factor.name], RelatedFactor)
            or isinstance(whole, FieldFactor)
            or whole.structure.precision is not None
        )
    ]
    if not usable or (isinstance(fitted, StructuredObservations) and fitted.are_coupled):
        return np.empty(0, int)
    is_normal = fitted.family.is_gaussian and fitted.family.is_linear and not draws.engine.tails
    has_field = any(isinstance(factor, FieldFactor) for factor in factors.values())  # whose leverage varies by draw
    with np.errstate(invalid="ignore"):
        variances = np.einsum("dr,dr->r", loglik, loglik) / len(loglik) - loglik.mean(axis=0) ** 2
    unsteady = np.flatnonzero(variances > (_STEADY / 4 if has_field else _STEADY))
    if not len(unsteady):
        return unsteady
    fields = {name: _conditionals(draws, own) for name, own in factors.items() if isinstance(own, FieldFactor)}
    members = [_Members(_untied(factor, fields[factor.name]) if factor.name in fields else factor) for factor in usable]
    tasks: dict[Any, list[tuple[list[EncodedFactor], np.ndarray, list[int]]]] = {}
    for row in unsteady.tolist():
        chosen, near = _neighbourhood(members, row)
        if chosen:
            alike = tasks.setdefault(tuple((id(f), f.codes[row]) for f in chosen) if is_normal else row, [])
            if not alike or len(alike[-1][2]) == _TOGETHER:
                alike.append((chosen, near, []))
            alike[-1][2].append(row)
    whitener = cache(partial(_whitener, draws, fitted))

    def integrate(task: tuple[list[EncodedFactor], np.ndarray, list[int]]) -> None:
        chosen, near, wanted = task
        near = np.concatenate([wanted, near[(near[:, None] != wanted).all(axis=1)]])
        own = some_rows(rows, near)
        levels = [_level(draws, own, factors[each.name], each, near, fields) for each in chosen]
        if is_normal:
            loglik[:, wanted] = _normal(draws, own, levels, fitted, near, len(wanted), whitener).T
        else:
            loglik[:, near[0]] = _along_a_line(draws, own, levels, fitted, near)

    each_on_threads(integrate, [task for alike in tasks.values() for task in alike])
    return unsteady


def _conditionals(draws: Draws, factor: FieldFactor) -> "Conditionals":
    name, field = factor.name, factor.structure
    theta = np.reshape([draws.values[f"{each.name}_{name}"] for each in field.part.parameters], (-1, len(draws))).T
    effects = np.hstack([draws.effects[key] for key in (name, f"hidden_{name}") if key in draws.effects])
    form = draws.engine.form.of_mean
    return field.conditionals(theta, effects, form.has_intercept if form.trait_names else form.constant is not None)


def _untied(factor: EncodedFactor, conditionals: "Conditionals") -> EncodedFactor:
    return replace(factor, codes=np.where(np.isnan(conditionals[1][0, factor.codes]), -1, factor.codes))


class _Members:
    """The rows of each level of a factor."""

    def __init__(self, factor: EncodedFactor) -> None:
        self.factor, self._codes = factor, np.where(factor.Z.any(axis=1), factor.codes, -1)
        self._order = np.argsort(self._codes, kind="stable")
        self._sorted = self._codes[self._order]

    def of(self, code: int) -> np.ndarray:
        return self._order[slice(*self._sorted.searchsorted(np.array([code, code + 1], self._sorted.dtype)))]

    def with_row(self, row: int) -> np.ndarray:
        return self.of(code) if (code := self._codes[row]) >= 0 else self._order[:0]


def _neighbourhood(members: list[_Members], row: int) -> tuple[list[EncodedFactor], np.ndarray]:
    """The factors in which the row's level is smallest, or nearly so, and the rows of those levels."""
    found = {}
    for each in sorted(members, key=lambda each: len(each.with_row(row))):
        if len(each.with_row(row)) and each.factor.name not in found:  # related levels are not independent
            roles = [other for other in members if other.factor.name == each.factor.name]
            found[each.factor.name] = each.factor, np.concatenate([role.of(each.factor.codes[row]) for role in roles])
    least = min((len(near) for _, near in found.values()), default=0)
    chosen = [(factor, near) for factor, near in found.values() if len(near) <= least + 2]
    return [factor for factor, _ in chosen], np.unique(np.concatenate([[row], *(near for _, near in chosen)]))


def _level(
    draws: Draws, rows: Encoded, factor: Any, chosen: EncodedFactor, near: np.ndarray, fields: dict[str, "Conditionals"]
) -> Level:
    name, code = factor.name, chosen.codes[near[0]]
    Z = sum(each.Z * (each.codes == code)[:, None] for each in prediction.stacked(rows).factors if each.name == name)
    effects, root = draws.effects[name], draws.roots[name]
    tail = next((tail for tail in draws.engine.tails if tail.owner == name), None)
    deviations, coefficients = effects[:, [code]], np.ones(1)
    if tail and tail.is_related:  # the Mendelian sampling terms of the animal and its offspring
        contrasts = factor.structure.root
        own = contrasts[contrasts[:, [code]].nonzero()[0]]
        family = np.unique(own.indices)
        deviations, coefficients = own[:, family].toarray() @ effects[:, family], own[:, [code]].toarray()[:, 0]
    elif name in fields:
        deviations, root = fields[name][0][:, [code]], root * np.sqrt(fields[name][1][:, code, None, None])
    elif isinstance(factor, RelatedFactor):
        precision = factor.structure.precision
        entries = slice(*precision.indptr[code : code + 2])
        relatives, weights = precision.indices[entries], precision.data[entries]
        own = weights[relatives == code].item()
        deviations, root = (weights @ effects[:, relatives] / own)[:, None], root / np.sqrt(own)
    Z = np.reshape(Z, (-1, len(near), root.shape[1]))
    return Level(Z, effects[:, code], deviations, coefficients, root, tail, name in fields)


def _whitener(draws: Draws, fitted: Observations, group: int, present: tuple[bool, ...]) -> np.ndarray:
    """Shaped (trait, trait, draw): the inverse root of the residual covariance of the traits that are `present`."""
    if not isinstance(fitted, StructuredObservations):
        return 1 / draws.values.get("sigma", np.ones(len(draws))).reshape(1, 1, -1)
    covariances = np.where(np.outer(present, present), draws.values["residual"][:, group], np.eye(len(present)))
    return np.ascontiguousarray(np.linalg.inv(np.linalg.cholesky(covariances)).transpose(1, 2, 0))


def _normal(
    draws: Draws,
    rows: Encoded,
    levels: list[Level],
    fitted: Observations,
    near: np.ndarray,
    count: int,
    whitener: Callable[[int, tuple[bool, ...]], np.ndarray],
) -> np.ndarray:
    """For each of the first `count` rows: the ratio of the neighbourhood's marginal densities with and without it.

    The draws come last in every array, since all the other axes are short.
    """
    traits, ends = len(levels[0].Z), np.cumsum([level.root.shape[2] for level in levels])
    y, width = fitted.y[..., near].reshape(traits, -1).T, ends[-1] + 1
    present, system = ~np.isnan(y), np.empty((len(near), traits, width, len(draws)))
    scales = present * np.sqrt(fitted.weights[near])[:, None]
    np.subtract(np.nan_to_num(y)[..., None], draws.predictor(rows).reshape(len(draws), traits, -1).T, system[:, :, -1])
    system[:, :, -1] *= scales[..., None]
    for level, end in zip(levels, ends, strict=True):
        Z = level.Z.swapaxes(0, 1) * scales[..., None]
        system[:, :, -1] += np.tensordot(Z, level.deviations[:, 0].T, 1)
        system[:, :, end - level.root.shape[2] : end] = np.tensordot(Z, level.root.transpose(1, 2, 0), 1)
    groups = fitted.groups[near] if isinstance(fitted, StructuredObservations) else 0 * near
    inverses = [whitener(group, tuple(own)) for group, own in zip(groups.tolist(), present.tolist(), strict=True)]
    for own, inverse in zip(system, inverses, strict=True):
        own[:] = own * inverse if traits == 1 else np.einsum("std,tad->sad", inverse, own)

    # The cross-products without each row, and then with all. To take a row's away instead would cancel digits.
    each = np.einsum("rtad,rtbd->rabd", system[:count], system[:count])
    squares = np.tensordot(1 - np.eye(count + 1, count), each, 1)
    squares += np.einsum("rtad,rtbd->abd", system[count:], system[count:]) + np.eye(width)[..., None]
    marginals = np.zeros((count + 1, len(draws)))
    for j in range(width - 1):  # elimination leaves the least penalised sum of squares in the corner
        marginals -= np.log(squares[:, j, j]) / 2
        for i in range(j + 1, width):
            squares[:, i, j + 1 : i + 1] -= (squares[:, i, j] / squares[:, j, j])[:, None] * squares[
                :, j + 1 : i + 1, j
            ]
    marginals -= squares[:, -1, -1] / 2
    peaks = present[:count].sum(axis=1) * np.log(fitted.weights[near[:count]] / (2 * np.pi)) / 2
    volumes = [np.log(inverse.diagonal()).sum(axis=1) for inverse in inverses[:count]]
    return marginals[-1] - marginals[:-1] + peaks[:, None] + volumes


def _along_a_line(
    draws: Draws, rows: Encoded, levels: list[Level], fitted: Observations, near: np.ndarray
) -> np.ndarray:
    """By quadrature, in the direction in which the effects move with the first row's predictor in the posterior."""
    eta, parameters = draws.predictor(rows).reshape(len(draws), -1, len(near)), draws.parameters(rows)
    first = eta[:, trait := np.isnan(fitted.y[..., near[0]]).argmin(), 0]  # of its first trait
    own = first - first.mean()
    directions = [own @ level.effects / (own @ own) for level in levels]
    if len(levels) > 1 and any(level.is_field for level in levels):  # whose neighbours may hold it far more tightly
        directions = [np.median(level.root @ level.root.mT, axis=0) @ level.Z[trait, 0] for level in levels]
        size = sum(level.Z[trait, 0] @ direction for level, direction in zip(levels, directions, strict=True))
        directions = [direction / size for direction in directions]
    if prediction.further_of(rows):  # whose effects stay as they are
        directions = [direction * level.Z[0].any(axis=0) for level, direction in zip(levels, directions, strict=True)]
    slopes = np.sum([level.Z @ direction for level, direction in zip(levels, directions, strict=True)], axis=0)
    standard = []  # the terms and their change along the direction, in units of the prior
    for level, direction in zip(levels, directions, strict=True):
        inverse = np.linalg.inv(level.root).mT
        standard.append((level.deviations @ inverse, np.outer(level.coefficients, direction) @ inverse))
    prior_sd = sum(np.square(step).sum(axis=(1, 2)) for _, step in standard) ** -0.5
    inner = np.minimum(prior_sd, first.std()) / 2
    outer = prior_sd * (8 + np.sqrt(sum(np.square(at).sum(axis=(1, 2)) for at, _ in standard)))
    outer *= 10 if any(level.tail for level in levels) else 1
    reach = np.arcsinh(outer / inner)
    nodes = np.linspace(-1, 1, 2 * int(np.quantile(reach, 0.99) / _SPACING) + 3)
    observations, result = fitted[near], np.empty(len(draws))  # type: ignore[index]
    copies = 1 if (counts := draws.engine.response.frequencies) is None else max(counts[near[0]], 1)
    for part in batches(len(draws), IN_CACHE * len(nodes) * max(eta[0].size, *(at[0].size for at, _ in standard))):
        x = reach[part, None] * nodes
        moves, weights = inner[part, None] * np.sinh(x), np.log(np.cosh(x))
        scalars = {name: values[part, None] for name, values in parameters.items()}
        for level, (at, step) in zip(levels, standard, strict=True):
            moved = at[part, None] + moves[..., None, None] * step[part, None]
            if level.tail is None:
                weights -= np.square(moved).sum(axis=(2, 3)) / 2
            else:
                weights += level.tail.log_kernel([scalars[name] for name in level.tail.names], moved).sum(axis=2)
        moved = np.dot(moves.reshape(-1, 1), slopes.reshape(1, -1)).reshape(*moves.shape, *slopes.shape)
        moved += eta[part, None]
        np.minimum(moved, _top(fitted), out=moved)
        if isinstance(fitted, StructuredObservations):  # which has no axis for the nodes
            scalars = {name: values[part].repeat(len(nodes), axis=0) for name, values in parameters.items()}
            terms = observations.log_density(moved.reshape(-1, *observations.y.shape), scalars).reshape(*x.shape, -1)
        else:
            terms = observations.log_density(moved[:, :, 0], scalars)
        left_out = terms[..., 0] / copies
        weights += np.einsum("...r->...", terms[..., 1:]) + ((copies - 1) * left_out if copies > 1 else 0)
        result[part] = log_sum_exp(weights + left_out) - log_sum_exp(weights)
    return result


def _top(fitted: Observations) -> float:
    """A linear predictor past which a mean would overflow."""
    return 600.0 if fitted.family.link == "log" else np.inf
