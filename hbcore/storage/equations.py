"""A `HendersonSolution`, with the equations from which its error variances come.

`lower` is their lower triangle, and `order` the unknown in each of its rows. `to_u` takes the first unknowns to u, and
`to_beta` the rest to beta.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from hbcore._checks import as_choice
from hbcore.mixed.equations.arrays import HendersonSolution
from hbcore.storage.kinds import expect, expect_codes, expect_numbers


def write_solution(solution: HendersonSolution) -> dict[str, Any]:
    maps = {"to_u": solution._loadings, "to_beta": solution._to_user}
    return {
        "beta": solution.beta,
        "u": solution.u,
        "solver": solution.solver,
        "numerical_error": solution.numerical_error,
        "lower": solution._lower,
        "order": solution._order,
        **{name: sparse.csr_array(matrix) if sparse.issparse(matrix) else matrix for name, matrix in maps.items()},
        "most_cost": solution._most_cost,  # of a factorisation for the variances
    }


def read_solution(
    beta: np.ndarray,
    u: np.ndarray,
    solver: str,
    numerical_error: float,
    lower: Any,
    order: np.ndarray,
    to_u: Any,
    to_beta: Any,
    most_cost: float,
) -> HendersonSolution:
    p, q = len(beta), len(u)
    expect_codes(order, p + q, p + q, "places of the equations")
    expect(len(np.unique(order)) == p + q and sparse.issparse(lower) and 0 <= most_cost <= math.inf, "equations")
    for matrix, size in [(lower, p + q), (to_u, q), (to_beta, p)]:
        values = matrix.data if sparse.issparse(matrix) else matrix
        expect_numbers(values, values.shape, "equations")
        expect(matrix.shape == (size, size), "equations")
    solution = HendersonSolution.__new__(HendersonSolution)
    solution.beta, solution.u, solution.numerical_error = beta, u, float(numerical_error)
    solution.solver, solution._most_cost = as_choice("solver", solver, ["direct", "iterative"]), most_cost
    solution._lower, solution._order, solution._loadings, solution._to_user = lower, order, to_u, to_beta
    solution._p, solution._q = p, q
    return solution
