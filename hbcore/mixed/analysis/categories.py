"""Predictions of ordinal and categorical responses: the probability of each category, and its uncertainty."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from scipy import special

from hbcore.families.conditional import Parameters
from hbcore.formula import Encoded
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import Draws, batches, some_rows
from hbcore.mixed.analysis.observations import GeneralisedObservations, Scalars
from hbcore.mixed.families import Family
from hbcore.mixed.families.categories import CategoryFamily, Ordinal, category_family
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.contrasts import diagonal_at
from hbcore.mixed.form.predictors import MEAN
from hbcore.mixed.form.standard import StandardForm

NODES = 2048  # of a quasi-Monte Carlo integral, whose error is then under 1e-3 in a few dimensions
_NODES_OF_DRAW = 32  # for each draw of a posterior

Predictors = dict[str, np.ndarray]  # by name, the first under MEAN
Sample = Callable[[slice], tuple[np.ndarray, Scalars]]  # draws of eta and of the other parameters, for some rows


class CategoryObservations(GeneralisedObservations):
    family: CategoryFamily

    def log_density(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        return self.weights * self.family.categories.log_probability(self.y, self._at(eta, scalars))

    def _upper_tails(self, at: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Unordered categories are taken in the order of their labels."""
        categories = self.family.categories
        shares, places = categories.probabilities(at), np.arange(len(categories.names))
        codes = categories.codes(self.y)[:, None]
        return np.vecdot(shares, places >= codes), np.vecdot(shares, places > codes)

    def deviance_residuals(self, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        """The saturated model makes each row's category certain. With no order there is no sign."""
        sizes = np.sqrt(-2 * np.minimum(self.log_density(eta, scalars), 0))
        return np.copysign(sizes, self.y - self.mean(eta, scalars)) if self.family.is_ordinal else sizes

    def residuals(self, kind: str, eta: np.ndarray, scalars: Scalars) -> np.ndarray:
        """Unordered categories have one each, shaped (draw, category, row)."""
        if self.family.is_ordinal or kind == "deviance":
            return super().residuals(kind, eta, scalars)
        shares = self.family.categories.probabilities(self._at(eta, scalars)).mT
        raw = (self.y == self.family.categories.scores[:, None]) - shares
        return raw if kind == "response" else raw * np.sqrt(self.weights / np.maximum(shares, 1e-300))


def by_predictor(rows: Encoded) -> dict[str, Encoded]:
    return {MEAN: rows, **prediction.further_of(rows)}


def _probabilities(family: CategoryFamily, predictors: Predictors, scalars: Scalars) -> np.ndarray:
    further = prediction.row_parameters({name: eta for name, eta in predictors.items() if name != MEAN})
    return family.categories.probabilities(family.at(predictors[MEAN], scalars | further))


@cache
def _normal_nodes(dimensions: int) -> np.ndarray:
    """Scrambled Sobol points, always the same."""
    from scipy.stats import qmc

    return special.ndtri(qmc.Sobol(dimensions, seed=0).random(NODES) + 2.0**-31)


def marginal_probabilities(draws: Draws, rows: Encoded) -> np.ndarray:
    """Shaped (draw, row, category): the mean over the effects of unseen levels."""
    predictors = {name: draws.predictor(own) for name, own in by_predictor(rows).items()}
    result = _probabilities(category_family(draws.engine.family), predictors, draws.scalars)
    if len(unseen := np.flatnonzero(np.any([factor.codes < 0 for factor in rows.factors], axis=0))):
        centres = {name: eta[:, unseen] for name, eta in predictors.items()}
        result[:, unseen] = _over_new_effects(draws, some_rows(rows, unseen), centres)
    return result


def mean_probabilities(draws: Draws, rows: Encoded) -> np.ndarray:
    """Shaped (category, row): the mean of those over the draws."""
    result = np.empty((rows.n, count := len(category_family(draws.engine.family).labels)))
    for part in batches(rows.n, len(draws) * max([count, *(factor.Z.shape[1] for factor in rows.factors)])):
        result[part] = marginal_probabilities(draws, some_rows(rows, part)).mean(axis=0)
    return result.T


def _symmetric(roots: np.ndarray) -> np.ndarray:
    """Other roots of the same covariances, which change smoothly with those."""
    axes, sizes, _ = np.linalg.svd(roots)
    return axes * sizes[:, None] @ axes.mT


def _over_new_effects(draws: Draws, rows: Encoded, centres: Predictors) -> np.ndarray:
    family, tails = category_family(draws.engine.family), {tail.owner: tail for tail in draws.engine.tails}
    places = [place for place, factor in enumerate(rows.factors) if (factor.codes < 0).any()]
    names = [rows.factors[place].name for place in places]
    roots = {name: draws.roots[name] if name in tails else _symmetric(draws.roots[name]) for name in names}
    loadings = {  # each shaped (draw, row, standard effect)
        name: np.concatenate(
            [f.Z * (f.codes < 0)[:, None] @ roots[f.name] for f in map(own.factors.__getitem__, places)], axis=-1
        )
        for name, own in by_predictor(rows).items()
    }
    if family.is_ordinal and not tails and not any(loadings[name].any() for name in list(loadings)[1:]):
        further = prediction.row_parameters({name: centres[name][..., None] for name in list(centres)[1:]})
        scale, variance = further.get("dispersion", 1.0), np.square(loadings[MEAN]).sum(axis=-1, keepdims=True)
        bounds = (draws.scalars["thresholds"] - centres[MEAN][..., None]) / scale
        below = family.link_function.normal_mean(*np.broadcast_arrays(bounds, variance / scale**2))
        return np.maximum(np.diff(below, prepend=0, append=1), 0)

    count, ends = (
        NODES if len(draws) == 1 else _NODES_OF_DRAW,
        np.cumsum([draws.roots[name].shape[2] for name in names]),
    )
    nodes = np.resize(_normal_nodes(int(ends[-1])), (len(draws), count, ends[-1]))
    for name, own in zip(names, np.split(nodes, ends[:-1], axis=-1), strict=True):
        if tail := tails.get(name):
            own[:] = tail.draw([draws.values[each] for each in tail.names], own, np.random.default_rng(0))
    total, scalars = 0, {name: values[:, None] for name, values in draws.scalars.items()}
    for part in batches(count, len(draws) * rows.n * len(family.labels)):
        moved = {name: centres[name][:, None] + nodes[:, part] @ loadings[name].mT for name in centres}
        total += _probabilities(family, moved, scalars).sum(axis=1)
    return np.asarray(total) / count


def moves_of_beta(estimate: Estimate) -> np.ndarray:
    """How the error along each row of `Information.errors_of`, but the last, moves the coefficients."""
    form, information = estimate.form, estimate.information
    if not form.flat:
        return form.fixed.to_user @ information.parts_of_dense()[1]
    from hbcore.mixed.fitting.sparse_covariance import moves_of_fixed

    return form.fixed.to_user @ moves_of_fixed(estimate.fixed_covariance(estimate.fixed_root), information)[0]


def gap_errors(estimate: Estimate) -> np.ndarray:
    """How those same errors move the gaps between the thresholds: a row for each, and a column for each gap."""
    names = category_family(estimate.engine.family).ordinal.gap_names
    return estimate.information.errors_of(lambda at: np.array([at.extras[name] for name in names]))[:-1]


def sample_of_fit(estimate: Estimate, rows: Encoded, tail: float) -> Sample:
    """From the normal approximation to the errors, widened so that its quantiles at `tail` are those of Student's t."""
    from hbcore.mixed.analysis.errors import predictor_errors

    point, parts, family = Draws.of_estimate(estimate), by_predictor(rows), category_family(estimate.engine.family)
    centres, m = np.stack([point.predictor(own)[0] for own in parts.values()], axis=-1), len(parts)
    covariance = np.empty((rows.n, m, m))
    for (a, first), (b, second) in combinations_with_replacement(enumerate(parts.values()), 2):
        factors = [replace(f, Z=(f.Z + g.Z) / 2) for f, g in zip(first.factors, second.factors, strict=True)]
        variances, added, df = predictor_errors(
            estimate, replace(first, X=(first.X + second.X) / 2, factors=factors), None
        )
        covariance[:, a, b] = covariance[:, b, a] = variances + added  # of the mean of the two
        if a == b == 0:
            widening = special.stdtrit(np.minimum(df, 1e12), tail) / special.ndtri(tail)
    own = covariance.diagonal(axis1=1, axis2=2)
    covariance = 2 * covariance - (own[:, :, None] + own[:, None]) / 2

    # The errors of the gaps move the predictors too, through beta.
    gaps, by_gaps, shared = np.empty(0), np.empty((0, 0)), np.empty((rows.n, m, 0))
    if family.is_ordinal:
        gaps = np.array([estimate.extras[name] for name in family.ordinal.gap_names])
        by_gaps = np.empty((0, len(gaps)))
        if len(gaps) and not estimate.given:
            axes, by_gaps = np.linalg.qr(np.nan_to_num(gap_errors(estimate)))
            moves = np.nan_to_num(moves_of_beta(estimate)) @ axes
            shared = np.stack([each.X @ moves for each in parts.values()], axis=1)
            is_new = ~np.any([np.zeros(rows.n, bool), *(factor.codes >= 0 for factor in rows.factors)], axis=0)
            covariance[is_new] -= (shared @ shared.mT)[is_new]  # the errors of fitted levels are at known gaps
    sizes, axes = np.linalg.eigh(covariance)
    roots = np.concatenate([axes * (np.sqrt(sizes.clip(0)) * widening[:, None])[:, None], shared], axis=-1)
    nodes, scalars = _normal_nodes(roots.shape[-1]), {}
    if family.is_ordinal:
        scalars["thresholds"] = family.ordinal.thresholds(gaps * np.exp(nodes[:, m:] @ by_gaps / gaps))[:, None]

    def sample(part: slice) -> tuple[np.ndarray, Scalars]:
        eta, *further = (centres[part, :, None] + roots[part] @ nodes.T).transpose(1, 2, 0)
        return eta, scalars | prediction.row_parameters(dict(zip(list(parts)[1:], further, strict=True)))

    return sample


def interval_draws(chosen: Family, sample: Sample, part: slice, link: bool) -> np.ndarray:
    """For some rows: draws of the probabilities, or of the log odds, shaped (draw, category, row)."""
    family, (eta, values) = category_family(chosen), sample(part)
    if link:
        return np.stack([eta, *(values[name] for name in family.predictors[1:])], axis=1)
    return family.categories.probabilities(family.at(eta, values)).mT


def observation_limits(distribution: Ordinal, shares: np.ndarray, tails: np.ndarray) -> np.ndarray:
    """The mean, the sd and the limits of the scores, from probabilities shaped (category, row)."""
    scores, below = distribution.scores, shares[:-1].cumsum(axis=0)
    mean = scores @ shares
    sd = np.sqrt(np.sum(shares * np.square(scores[:, None] - mean), axis=0))
    return np.array([mean, sd, *(scores[np.count_nonzero(below < tail, axis=0)] for tail in tails)])


def without_intercept(form: StandardForm, rows: Encoded) -> Encoded:
    """For an ordinal model's linear predictor, in which the thresholds stand for the intercept."""
    if (held := form.held_beta.get("Intercept")) is not None:
        return replace(rows, offset=rows.offset - held)
    X = rows.X * (np.arange(rows.X.shape[1]) > 0)
    return replace(rows, X=X if isinstance(X, np.ndarray) else X.tocsr())


def thresholds_of(estimate: Estimate) -> np.ndarray:
    ordinal, held = category_family(estimate.engine.family).ordinal, estimate.form.held_beta
    intercept = held["Intercept"] if "Intercept" in held else estimate.beta[0]
    return ordinal.thresholds_at(estimate.extras, intercept)


def threshold_errors(estimate: Estimate) -> np.ndarray:
    """The standard errors of an ordinal fit's thresholds: those of the intercept and of the gaps, together."""
    ordinal, is_held = category_family(estimate.engine.family).ordinal, "Intercept" in estimate.form.held_beta
    variances, first = np.zeros(len(ordinal.threshold_names)), np.arange(1)
    if not is_held:
        variances += estimate.with_level(diagonal_at(first, estimate.form.p, estimate.beta_covariance), first)
    if ordinal.gap_names and not estimate.given:
        own = ordinal.thresholds(gap_errors(estimate))
        variances += np.square(own).sum(axis=0) - (0 if is_held else 2 * moves_of_beta(estimate)[0] @ own)
    return np.sqrt(variances)
