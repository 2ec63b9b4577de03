"""Graphical models by enumeration and by general optimisers."""

from itertools import combinations, product

import numpy as np
from scipy import optimize


def random_network(rng, n, most_parents=3, most_states=3, zeros=0.0):
    """Parents and tables, with nodes and parents in no particular order."""
    order, sizes = rng.permutation(n).tolist(), rng.integers(1, most_states + 1, n) if zeros else None
    sizes = rng.integers(2, most_states + 1, n) if sizes is None else sizes
    parents, tables = {}, {}
    for v in range(n):
        earlier = order[: order.index(v)]
        parents[v] = rng.permutation(earlier)[: rng.integers(most_parents + 1)].astype(int).tolist()
        table = rng.gamma(1, size=sizes[[*parents[v], v]])
        table[(rng.random(table.shape) < zeros) & (table < table.max(axis=-1, keepdims=True))] = 0
        tables[v] = table / table.sum(axis=-1, keepdims=True)
    return parents, tables


def joint(parents, tables):
    operands = [x for v in parents for x in (tables[v], [*parents[v], v])]
    return np.einsum(*operands, list(range(len(parents))))


def design(shape, margins):
    """An indicator for every cell of every margin."""
    cells = np.indices(shape).reshape(len(shape), -1)
    columns = [
        (levels == cells[list(margin)].T).all(axis=1)
        for margin in margins
        for levels in product(*(range(shape[axis]) for axis in margin))
    ]
    return np.array(columns, float).T


def fillable(table, margins, possible):
    """The cells that are positive in some table with the same margins: one linear programme for each."""
    x, counts = design(table.shape, margins)[possible.ravel()], table[possible]
    most = [
        count or -optimize.linprog(-unit, A_eq=x.T, b_eq=x.T @ counts).fun
        for count, unit in zip(counts, np.eye(len(x)), strict=True)
    ]
    result = possible.copy()
    result[possible] = np.array(most) > 1e-7
    return result


def poisson_fit(table, margins, cells):
    """Newton's method for the Poisson regression on the marked cells: the fit and its degrees of freedom."""
    x, y = design(table.shape, margins)[cells.ravel()], table[cells]
    mu = y + 0.5
    for _ in range(40):
        root = np.sqrt(mu)
        mu = np.exp(x @ np.linalg.lstsq(x * root[:, None], (np.log(mu) + y / mu - 1) * root, rcond=1e-11)[0])
    fitted = np.zeros(table.shape)
    fitted[cells] = mu
    return fitted, len(y) - np.linalg.matrix_rank(x)


def normal_loglik(x, mean, cov):
    """Of the observed part of each row."""
    total = 0.0
    for seen in np.unique(~np.isnan(x), axis=0):
        rows, block = (x - mean)[(~np.isnan(x) == seen).all(axis=1)][:, seen], cov[np.ix_(seen, seen)]
        total -= (
            len(rows) * np.linalg.slogdet(2 * np.pi * block)[1] + np.sum(rows.T * np.linalg.solve(block, rows.T))
        ) / 2
    return total


def gaussian_fit(x, edges):
    """BFGS over the mean and the free entries of the precision: the log-likelihood, mean and precision."""
    p = x.shape[1]
    rows, columns = np.array([*zip(range(p), range(p), strict=True), *edges]).T

    def precision(theta):
        matrix = np.zeros((p, p))
        matrix[rows, columns] = matrix[columns, rows] = theta[p:]
        return matrix

    def cost(theta):
        if np.linalg.eigvalsh(precision(theta))[0] <= 0:
            return 1e6
        return -normal_loglik(x, theta[:p], np.linalg.inv(precision(theta))) / len(x)

    start = np.r_[np.nanmean(x, axis=0), 1 / np.nanvar(x, axis=0), np.zeros(len(edges))]
    best = optimize.minimize(cost, start, method="BFGS", options={"gtol": 1e-6})
    return -best.fun * len(x), best.x[:p], precision(best.x)


def all_graphs(nodes):
    pairs = list(combinations(nodes, 2))
    return [list(edges) for k in range(len(pairs) + 1) for edges in combinations(pairs, k)]
