"""Kenward and Roger's (1997) corrected covariance of beta and degrees of freedom, without the n x n matrix V.

V is linear in the entries of each G, with derivative Z E_i Z'. So all that is needed is M = Z'P Z, whose columns come
from solving Henderson's equations, and T = Z' inv(V) X Phi, where Phi is the plain covariance of beta. The last
parameter is log sigma^2. Everything here is in standard form and in units of sigma.

That serves unstructured terms with independent errors, and uses the expected information, as pbkrtest does. Any other
model takes products with V from its rows, and the observed information, as mmrm and SAS do. Second derivatives of V are
left out, so that the result does not depend on the parameters in which a structure is written.
"""

import numpy as np
from scipy.linalg import block_diag, pinvh

from hbcore._native.fitting.reml import Likelihood
from hbcore._native.mme.solver import Solver
from hbcore._runtime import require_memory
from hbcore.formula.sparse import to_dense
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.contrasts import DenseCovariance
from hbcore.mixed.form.group import Group
from hbcore.mixed.inference.asymptotic import Asymptotic
from hbcore.mixed.parameters.table import triangle

_FEW_EFFECTS = 500  # each costs a solve; for more, the information comes from differences of a gradient
_STEP = 1e-4  # of those, relative to a variance plus its level's sampling variance
_BATCH_VALUES = 2**19
_ADVICE = 'use df="satterthwaite"'


class KenwardRoger(Asymptotic):
    def __init__(self, estimate: Estimate) -> None:
        super().__init__(estimate)
        form = self._form = estimate.form
        _check(estimate)
        if estimate.table.is_constrained or not estimate.likelihood.is_plain:
            self._prepare_from_rows()
            return
        self._entries = [
            (group, a, b)
            for group in form.by_size
            for term in group.terms
            for a in range(term.start, term.stop)
            for b in range(term.start, a + 1)
        ]
        require_memory(24 * (len(self._entries) + 2) * form.p * form.gram.size, "Kenward-Roger", _ADVICE)
        has_many = form.fixed_equations.start > max(_FEW_EFFECTS, 10 * len(self._entries))
        information = _differenced_information(estimate) if has_many else None
        self._solver = Solver(form.layout, estimate.roots)
        run_job(lambda: self._prepare(information), self._solver.cancel, form.layout.cost * form.gram.size)

    def _prepare_from_rows(self) -> None:
        """Along each independent error of the variances V A changes by some B, and Phi by A'B. B'P B counts twice."""
        from hbcore.mixed.inference.marginal_covariance import MarginalCovariance  # it imports scipy.sparse

        estimate, form = self.estimate, self._form
        size = np.size(form.design.y) * form.p * (estimate.table.n_free + 2)
        require_memory(32 * size, "Kenward-Roger", _ADVICE)
        V = MarginalCovariance(estimate)
        A, self._plain = V.estimator()
        changes = estimate.information.errors_of(lambda at: V.times(at, A).ravel())
        changes = np.nan_to_num(changes, copy=False).reshape(len(changes), *A.shape)
        self._slopes, self._weights = A.T @ changes, np.eye(len(changes))
        corrected = self._plain + 2 * sum(map(V.projected_square, changes))
        self.covariance = DenseCovariance(to_dense(form.fixed.to_user), corrected)

    def _project(self, vectors: np.ndarray) -> np.ndarray:
        """M x for each row x."""
        products = self._solver.multiply(vectors)
        return products - self._solver.multiply(self._solver.solve(products))

    def _prepare(self, information: np.ndarray | None) -> None:
        form, size, p = self._form, self._form.gram.size, self._form.p
        self._solver.factor()
        solved = self._solver.solve(np.eye(p, size, k=size - p))
        plain, T = solved[:, form.fixed_equations], self._solver.multiply(solved)
        spread = np.zeros((len(self._entries), p, size))  # E_i T
        for out, (group, a, b) in zip(spread, self._entries, strict=True):
            for row, column in ((a, b), (b, a)):
                out[:, _equations(group, row)] = T[:, _equations(group, column)]
        slopes = [*(spread @ T.T), *[plain] * self.estimate.engine.has_sigma]  # of Phi
        information = (self._expected_information() if information is None else information)[
            : len(slopes), : len(slopes)
        ]
        scales = np.sqrt(information.diagonal())
        self._weights = pinvh(information / scales / scales[:, None]) / scales / scales[:, None]
        mixed = np.tensordot(self._weights[: len(spread), : len(spread)], spread, axes=1)
        correction = sum(self._project(own) @ other.T for own, other in zip(spread, mixed, strict=True))
        self._slopes, self._plain = np.reshape(slopes, (-1, p, p)), plain
        to_user = self.estimate.variance**0.5 * to_dense(form.fixed.to_user)
        self.covariance = DenseCovariance(to_user, plain + 2 * correction)

    def _expected_information(self) -> np.ndarray:
        """trace(M E_i M E_j) / 2, from a batch of M's columns at a time."""
        form, size, count = self._form, self._form.gram.size, len(self._entries)
        information = np.zeros((count + 1, count + 1))
        information[-1, -1] = (form.n - form.p) / 2
        bases = {group: np.zeros((count, *group.to_user.shape)) for group in form.groups}
        for i, (group, a, b) in enumerate(self._entries):
            bases[group][i, a, b] = bases[group][i, b, a] = 1
        for group, basis in bases.items():
            k = basis.shape[1]
            step = k * max(_BATCH_VALUES // (k * size), 1)
            for start in range(group.equations.start, group.equations.stop, step):
                M = self._project(np.eye(min(step, group.equations.stop - start), size, k=start))
                own = np.einsum("lalb->ab", M[:, start : start + len(M)].reshape(-1, k, len(M) // k, k))
                information[-1, :-1] += np.tensordot(basis, own) / 2
                for other, other_basis in bases.items():
                    c = other_basis.shape[1]
                    blocks = M[:, other.equations].reshape(len(M) // k, k, -1, c).swapaxes(1, 2).reshape(-1, k * c)
                    moments = (blocks.T @ blocks).reshape(k, c, k, c)
                    half = np.tensordot(basis, moments, axes=([1, 2], [0, 2]))
                    information[:-1, :-1] += np.tensordot(half, other_basis, axes=([1, 2], [1, 2])) / 2
        information[:-1, -1] = information[-1, :-1]
        return information

    def of_each(self, L: np.ndarray) -> np.ndarray:
        L = L @ self.covariance.to_user
        slopes = (L @ self._slopes * L).sum(axis=2) / (L @ self._plain * L).sum(axis=1)
        return 2 / (self._weights @ slopes * slopes).sum(axis=0)

    def of_all(self, L: np.ndarray) -> tuple[float, float]:
        if (q := L.shape[0]) == 1:
            return float(self.of_each(L)[0]), 1.0
        L = L @ self.covariance.to_user
        slopes = np.linalg.solve(L @ self._plain @ L.T, L @ self._slopes @ L.T)
        traces = np.trace(slopes, axis1=1, axis2=2)
        A1, A2 = traces @ self._weights @ traces, np.einsum("ij,iab,jba", self._weights, slopes, slopes)
        if abs(A1 - q * A2) < 1e-9 * A1:  # an exact F test, where the general formula may be 0 / 0
            return float(2 * q / A2), 1.0
        B, g = (A1 + 6 * A2) / (2 * q), ((q + 1) * A1 - (q + 4) * A2) / ((q + 2) * A2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        mean, variance = 1 / (1 - A2 / q), 2 / q * (1 + c1 * B) / ((1 - c2 * B) ** 2 * (1 - c3 * B))
        freedom = 4 + (q + 2) / (q * variance / (2 * mean**2) - 1)
        return float(freedom), float(freedom / (mean * (freedom - 2)))


def _differenced_information(estimate: Estimate) -> np.ndarray:
    """For a response of zero and a known sigma, the likelihood's Hessian is trace(M E_i M E_j) / 2.

    The gradient loses its digits at a singular G. So it is differenced at G + t B, and that is extrapolated to t = 0.
    """
    form, shifts, directions = estimate.form, [], []
    for matrix in estimate.table.terms:
        root, lower = estimate.roots[matrix.index][matrix.span], triangle(len(matrix.columns))
        sizes = form.gram.part(matrix.index, matrix.index).diagonal(axis1=1, axis2=2)[:, matrix.span]
        B = root @ root.T + np.diag(sizes.sum(axis=0) / np.square(sizes).sum(axis=0))
        axes = np.linalg.cholesky(B).T
        shifts.append(B[lower])
        directions.append([((D := np.outer(axes[a], axes[b])) + D.T)[lower] / 4 for a, b in np.argwhere(lower)])
    shift, moves = np.concatenate(shifts), block_diag(*directions)
    objective = Likelihood(form.layout, form.blocks, np.zeros(form.gram.size), 0.0, True, 1.0)

    def expand(t: float) -> np.ndarray:
        above, below = (
            np.array([objective.evaluate(estimate.point + t * (shift + move))[1] for move in sign * moves])
            for sign in (1, -1)
        )
        hessian = np.linalg.solve(moves, above - below) / (2 * t)
        traces = -(above + below).mean(axis=0) / 2
        return np.block([[(hessian + hessian.T) / 2, traces[:, None]], [traces, (form.n - form.p) / 2]])

    return estimate.run(objective, lambda: 2 * expand(_STEP) - expand(2 * _STEP))


def _equations(group: Group, column: int) -> slice:
    return slice(group.equations.start + column, group.equations.stop, len(group.to_user))


def _check(estimate: Estimate) -> None:
    is_normal = estimate.engine.family.is_linear and not estimate.engine.tails
    if not is_normal or estimate.solver.name != "direct" or estimate.method != "reml":
        raise ValueError(f"Kenward-Roger needs a direct REML fit with normal errors and effects; {_ADVICE}")
    if estimate.given:
        raise ValueError(f"Kenward-Roger corrects for estimated variances, and here all are given; {_ADVICE}")
    form = estimate.form
    if any(own is not None for own in form.gram.relations[: len(form.groups)]):
        raise ValueError(f"Kenward-Roger does not cover related levels; {_ADVICE}")
