"""Cluster-robust errors: the sandwich CR2 of Bell and McCaffrey (2002), with the degrees of freedom of Pustejovsky and
Tipton (2018).

The fitted covariance V is only a working model. Cluster j, with the residuals e = y - X beta, adds s s' to the meat,
where s = G'e and G = A inv(V) X. The adjustment A makes the sum unbiased if V is right:

    V = L L',   A = L (L' (V - X X') L)^(-1/2) L'

Here X is scaled so that X' inv(V) X = I over all the clusters, and so the bread is the identity. A smooth's
coefficients join beta with their penalty, which then adds to the bread and, as a cluster that is known, to the meat.

A GLM or a GLMM is first linearised at its estimates, on the scale of the response. With D for the slopes of the inverse
link, X and Z become D X and D Z, and e is the response less its mean, plus D Z u. That working model overstates
what a GLMM's small clusters say of beta, and takes the variances for known. So the sandwich gains the excess of the
likelihood's own sandwich over the working model's.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from hbcore._runtime import require_memory, single_blas_thread
from hbcore.formula.smooths import row_products
from hbcore.formula.sparse import Matrix, to_dense
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import Draws, batches
from hbcore.mixed.analysis.observed_rows import fitted_observations
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.support import MOST_UNSEEN
from hbcore.mixed.form.contrasts import DenseCovariance, covariance_of, stored_like
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.traits import TraitForm
from hbcore.mixed.inference.asymptotic import Asymptotic
from hbcore.mixed.inference.clusters import read_clusters
from hbcore.mixed.parameters.table import hyperparameters_of, triangle

_MOST_WEIGHTED_ROWS = 200  # in a cluster whose A is that of the rows as they are, not scaled by their weights
_MOST_UNEVEN = 100  # likewise, the ratio of its rows' sds, whose fourth power would cost A its digits


class Clusters(NamedTuple):
    """Some of one shape. Each array is shaped (cluster, row, ...)."""

    root: np.ndarray  # L
    X: np.ndarray
    residuals: np.ndarray


class ClusterRobust(Asymptotic):
    is_robust = True

    def __init__(self, estimate: Estimate, y: np.ndarray, cluster: Any) -> None:
        self.estimate, form = estimate, estimate.form
        _check(estimate)
        self._name = cluster if isinstance(cluster, str) else "the given labels"
        codes = read_clusters(form, getattr(estimate.engine.response, "titles", {}), cluster, "cluster")[0]
        self._count = int(codes.max()) + 1
        if self._count < 2:
            raise ValueError("cluster-robust errors need at least two clusters")
        is_glmm = bool(form.groups) and estimate.engine.family.is_generalised
        with single_blas_thread():
            X, coefficients = _columns(estimate)
            parts, m = list(_working_model(estimate, X, y, codes)), len(coefficients)
            whitened = [np.linalg.solve(part.root, part.X) for part in parts]
            penalty = np.diag(np.arange(X.shape[1]) < m)
            root = np.linalg.cholesky(penalty + sum(np.tensordot(own, own, ([0, 1], [0, 1])) for own in whitened))
            scaling = solve_triangular(root, np.eye(len(root)), lower=True).T  # beta needs only its last p columns
            self._parts, scores, unadjusted, shift = [], [], [], np.zeros(len(root))
            if is_glmm:  # whose beta is not quite the working model's
                sides = [np.linalg.solve(part.root, part.residuals[..., None])[..., 0] for part in parts]
                shift = scaling @ ((sum(map(np.tensordot, sides, whitened)) - coefficients @ penalty[:m]) @ scaling)
            for (L, columns, residuals), own in zip(parts, whitened, strict=True):
                H, gram, residuals = own @ scaling, L.mT @ L, residuals - columns @ shift
                across = gram @ H
                sizes, axes = np.linalg.eigh(gram @ gram - across @ across.mT)
                inverse_roots = np.where(sizes > 1e-11 * sizes[:, -1:], np.abs(sizes) + 1e-300, np.inf) ** -0.5
                half = axes @ (inverse_roots[..., None] * (axes.mT @ H[..., m:]))  # G = L half
                scores.append(np.einsum("cnp,cn->cp", L @ half, residuals))
                if is_glmm:
                    unadjusted.append(np.einsum("cnp,cn->cp", np.linalg.solve(L.mT, H[..., m:]), residuals))
                self._parts.append((gram @ half, H))  # L'G, and inv(L) X
        self._to_user, self._of_penalty = to_dense(form.fixed.to_user) @ scaling[m:, m:], scaling[:m, m:]
        errors = np.vstack([*scores, self._of_penalty])
        self.covariance = DenseCovariance(self._to_user, errors.T @ errors)
        if is_glmm and form.p and not estimate.fault():
            unscaling, working = np.linalg.inv(scaling[m:, m:]), np.vstack(unadjusted)
            errors = _influences(estimate, X @ (scaling[:, m:] @ unscaling) / form.unit, codes) @ unscaling.T
            sizes, axes = np.linalg.eigh(errors.T @ errors - working.T @ working)
            self.covariance = self.covariance.plus(axes * sizes.clip(0) @ axes.T)

    def describe(self) -> str:
        return f"Errors are robust (CR2) to {self._count:,} clusters of {self._name}, with Satterthwaite's df."

    def _pieces(self, contrasts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For some clusters at a time: L'G c and X'G c, each with a column for every contrast c."""
        for G, H in self._parts:
            for part in batches(len(G), max(G.shape[1:]) * contrasts.shape[1]):
                yield (g := G[part] @ contrasts), H[part].mT @ g

    def of_each(self, L: Matrix) -> np.ndarray:
        """A variance is a quadratic form with the matrix O = diag(g'g) - h'h, so its df is tr(O)^2 / tr(O^2)."""
        contrasts, found = (L @ self._to_user).T, np.empty(L.shape[0])
        has_few = self._count < len(contrasts)  # then h h' is the smaller matrix, and has the norm of h'h
        for some in batches(len(found), len(contrasts) * min(self._count, len(contrasts))):
            kept = []
            trace, squares, moments = np.square(self._of_penalty @ contrasts[:, some]).sum(axis=0), 0.0, 0.0
            for g, h in self._pieces(contrasts[:, some]):
                own, shared = np.square(g).sum(axis=1), np.square(h).sum(axis=1)
                trace, squares = trace + (own - shared).sum(axis=0), squares + (own * (own - 2 * shared)).sum(axis=0)
                if has_few:
                    kept.append(h.T)
                else:
                    moments = moments + h.T @ h.T.mT
            if has_few:
                moments = (h := np.concatenate(kept, axis=2)).mT @ h
            with np.errstate(invalid="ignore", divide="ignore"):
                df = trace**2 / (squares + np.square(moments).sum(axis=(1, 2)))
            # An effect that lies within one cluster leaves no residual from which to judge it.
            found[some] = np.where(trace > (1 - MOST_UNSEEN) * np.square(contrasts[:, some]).sum(axis=0), df, np.nan)
        return found

    def of_all(self, L: Matrix) -> tuple[float, float]:
        """Hotelling's T^2, for the Wishart matrix that has the total variance of the sandwich."""
        q, p = L.shape[0], sum(self._of_penalty.shape)
        if np.isnan(self.of_each(L)).any():
            return np.nan, np.nan
        require_memory(16 * (q * p) ** 2, f"a cluster-robust test of {q:,} contrasts", "test fewer at once")
        contrasts, total, moments = np.linalg.qr((L @ self._to_user).T).Q, 0.0, np.zeros((p * q, p * q))
        for g, h in self._pieces(contrasts):
            for sign, own in (1, g.mT @ g - h.mT @ h), (-1, h.mT @ h):
                total += sign * (np.square(own).sum() + np.square(own.trace(axis1=1, axis2=2)).sum())
            moments += h.reshape(len(h), -1).T @ h.reshape(len(h), -1)
        moments = moments.reshape(p, q, p, q)
        wishart = q * (q + 1) / (total + np.square(moments).sum() + np.einsum("asbt,bsat", moments, moments))
        return (wishart - q + 1, (wishart - q + 1) / wishart) if wishart > q - 1 + 1e-6 else (np.nan, np.nan)


def _check(estimate: Estimate) -> None:
    form, engine = estimate.form, estimate.engine
    if estimate.likelihood.survey:
        raise ValueError("the errors are design-based already; name the clusters in the model, as sampling_clusters=")
    if engine.tails or form.trait_names:
        raise ValueError("cluster= is for one response, without heavy tails")
    if not engine.family.is_exponential or form.predictors:
        raise ValueError(
            "cluster= is for an exponential family with one linear predictor; for this model, name the clusters in "
            "MixedModel as sampling_clusters="
        )
    if related := [f.name for f in form.design.factors if isinstance(f, RelatedFactor) and not f.is_smooth]:
        raise ValueError(f"the levels of {related[0]} are related, so no clusters of rows are independent")


def _columns(estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """Those of the smooths, under which their coefficients are standard normal, and then X; and those coefficients."""
    form, columns, coefficients = estimate.form, [], [np.empty(0)]
    for group in form.groups:
        if (basis := group.factor.basis) is None:
            continue
        factor, sds = group.factor, np.abs(estimate.root(group).diagonal()) * np.ones((group.factor.n_levels, 1))
        if (part := form.gram.precision(group.index)) is not None:
            theta = [estimate.hyperparameters[name] for name in hyperparameters_of(form, group)]
            sds /= np.sqrt(part.at(theta).relation()[0].diagonal())[:, None]
        require_memory(24 * form.n * sds.size, f"the columns of {factor.name} for cluster=", "lower k")
        columns.append(row_products(basis[factor.codes], factor.Z) * sds.ravel())
        coefficients.append((estimate.effects(group) / np.where(sds > 0, sds, np.inf)).ravel())
    X = to_dense(form.fixed.columns, "the model matrix for cluster=", "write a factor with many levels as (1 | g)")
    unit = form.scales[0] if isinstance(form, TraitForm) else form.unit
    return np.hstack([*columns, unit * X]), np.concatenate(coefficients)


def _influences(estimate: Estimate, X: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """What each cluster's score, by beta and by the variances, adds to a GLMM's standard beta.

    X is less what any smooths take up of it. A score is the mean, given the data, of that with the effects known
    (Fisher's identity).
    """
    from hbcore.mixed.fitting.sparse_covariance import moves_of_fixed

    form, information, point, count = estimate.form, estimate.information, estimate.point, codes.max() + 1
    for method in "ep", "laplace":  # counts may be too large for the first, and then the second is accurate
        likelihood: Any = estimate.likelihood.with_options({"method": method, "quadrature": None})
        likelihood.merges = False  # replicates may be in different clusters
        objective = likelihood.objective()
        if np.isfinite(estimate.run(objective, partial(objective.evaluate, point))[0]):
            break
    (scores, v, blocks), roots = objective.posterior(), objective.state()[2]
    by_point = np.zeros((count, len(point)))
    for term in [term for term in estimate.table.terms if not form.by_size[term.index].factor.is_smooth]:
        group, k = form.by_size[term.index], len(term.columns)
        levels, inverse = v[group.equations].reshape(group.factor.n_levels, -1), np.linalg.inv(roots[term.index])
        slopes = (
            inverse.T @ (levels[:, :, None] * levels[:, None] + blocks[term.index] - np.eye(len(inverse))) @ inverse
        )
        cluster_of = np.zeros(len(levels), int)
        cluster_of[group.factor.codes] = codes
        own = slopes[:, term.span, term.span] * (1 - np.eye(k) / 2)
        np.add.at(by_point[:, term.entries], cluster_of, own[:, triangle(k)])
    by_beta = np.zeros((count, form.p))
    np.add.at(by_beta, codes, scores[:, None] * X)
    to_standard = stored_like(form.fixed.to_user, np.linalg.inv(to_dense(form.fixed.to_user)))
    moves = moves_of_fixed(estimate.fixed_covariance(estimate.fixed_root), information)[0] if form.flat else None
    moves = information.parts_of_dense()[1] if moves is None else moves
    errors = np.nan_to_num(information.errors_of(lambda at: at.point))[:-1]
    found = by_beta @ covariance_of(to_standard, estimate.beta_covariance) + by_point @ errors.T @ moves.T
    return found - found.mean(axis=0)


def _linearised(estimate: Estimate, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """D, e, and each row's sd given the effects. Those of a binomial response are for one trial."""
    form, point, fitted = estimate.form, Draws.of_estimate(estimate), fitted_observations(estimate.engine, y)
    fixed = point.predictor(prediction.encode(form, None, False))[0]
    if not fitted.family.is_generalised:
        return np.ones(len(y)), y - fixed, np.sqrt(fitted.noise(estimate.residuals))
    rows = prediction.encode(form, None, True)
    eta, values, trials = point.predictor(rows), point.parameters(rows), np.maximum(fitted.trials, 1)
    slopes = fitted.family.link_function.slope(eta)[0] * (fitted.trials > 0)
    residuals = fitted.residuals("response", eta, values)[0] + slopes * (eta[0] - fixed)
    return slopes, residuals, np.sqrt(np.maximum(fitted.variance(eta, values)[0], 1e-200)) / trials


def _coupling(estimate: Estimate, codes: np.ndarray) -> Any:
    """inv(R) as a CSR array, if it is not diagonal."""
    if not (form := estimate.form).records:
        return None
    precision = sparse.coo_array(form.records.precision(estimate.residuals, estimate.phi))
    if not np.isfinite(precision.data).all():
        raise ValueError("the residual covariance is singular, so cluster= has no working model")
    rows, columns = precision.row, precision.col
    if (codes[rows] != codes[columns]).any():
        raise ValueError("the errors are correlated across the clusters; cluster by a factor that holds each subject")
    roots = np.sqrt(form.mean_weight * form.weighted(np.ones(form.n)))
    return (precision * roots[:, None] * roots).tocsr() if (rows != columns).any() else None


def _working_model(estimate: Estimate, X: np.ndarray, y: np.ndarray, codes: np.ndarray) -> Iterator[Clusters]:
    """A cluster with more rows than columns in [Z X e] is replaced by the triangle of that matrix's QR."""
    p = X.shape[1]
    places, loadings, widths = _local_columns(estimate, codes)
    slopes, residuals, sds = _linearised(estimate, y)
    coupling = _coupling(estimate, codes)
    most = _MOST_WEIGHTED_ROWS if coupling is None else len(codes)  # rows, beyond which a cluster is made smaller
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    starts = sizes.cumsum() - sizes
    shapes, shape_of = np.unique(np.c_[sizes, widths], axis=0, return_inverse=True)
    require_memory(
        48 * int(np.sum(np.minimum(sizes, widths + p + most) ** 2.0) + np.max(sizes * widths)),
        "the clusters' covariance matrices",
        "use smaller clusters",
    )
    for shape, (n, q) in enumerate(shapes.tolist()):
        firsts = starts[shape_of.ravel() == shape]
        for part in batches(len(firsts), n * (q + p + min(n, most))):
            rows = order[firsts[part, None] + np.arange(n)]
            columns, noise = np.zeros((*rows.shape, q + p + 1)), sds[rows]
            np.put_along_axis(columns, places[rows], loadings[rows], axis=2)
            columns[..., q:-1] = X[rows]
            columns *= slopes[rows, None]
            columns[..., -1] = residuals[rows]
            if coupling is not None:
                blocks = coupling[rows.repeat(n), np.tile(rows, n).ravel()].reshape(-1, n, n)
                V = columns[..., :q] @ columns[..., :q].mT + np.linalg.inv(blocks)
                yield Clusters(np.linalg.cholesky(V), columns[..., q:-1], columns[..., -1])
                continue
            is_uneven = noise.max(axis=1) > _MOST_UNEVEN * noise.min(axis=1)
            columns[is_uneven], noise[is_uneven] = columns[is_uneven] / noise[is_uneven, :, None], 1
            if n > columns.shape[2] and (n > _MOST_WEIGHTED_ROWS or not np.ptp(noise, axis=1).any()):
                columns = np.asarray(np.linalg.qr(columns / noise[..., None], mode="r"))
                noise = np.ones(columns.shape[:2])
            V = columns[..., :q] @ columns[..., :q].mT + np.eye(noise.shape[1]) * np.square(noise)[..., None]
            yield Clusters(np.linalg.cholesky(V), columns[..., q:-1], columns[..., -1])


def _local_columns(estimate: Estimate, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Z Lambda, as each row's places among its cluster's columns and its values there; and the clusters' widths."""
    n, widths = len(codes), np.zeros(codes.max() + 1, int)
    places, values = [np.empty((n, 0), int)], [np.empty((n, 0))]
    for group in [group for group in estimate.form.groups if not group.factor.is_smooth]:
        factor, k = group.factor, group.factor.Z.shape[1]
        if factor.members:
            raise ValueError(f"{factor.name} ties rows of several clusters, which are then not independent")
        cluster_of = np.zeros(factor.n_levels, int)
        cluster_of[factor.codes] = codes
        if (is_split := cluster_of[factor.codes] != codes).any():
            level = factor.levels.tolist()[factor.codes[is_split.argmax()]]
            raise ValueError(
                f"the level {level!r} of {factor.name} is in several clusters, which are then not independent; "
                "cluster by a factor that holds every random term's levels, or remove that term"
            )
        counts, ranks = np.bincount(cluster_of, minlength=len(widths)), np.empty(factor.n_levels, int)
        ranks[np.argsort(cluster_of, kind="stable")] = np.arange(factor.n_levels) - (counts.cumsum() - counts).repeat(
            counts
        )
        places.append((widths[codes] + k * ranks[factor.codes])[:, None] + np.arange(k))
        values.append(factor.Z @ estimate.root(group))
        widths += k * counts
    return np.hstack(places), np.hstack(values), widths
