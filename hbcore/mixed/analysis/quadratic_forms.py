"""a' inv(C) a for many sparse rows a, each of which reaches a few neighbouring levels of one large factor."""

from functools import partial
from typing import Any

import numpy as np
import scipy

from hbcore._native.mme.gram import Gram
from hbcore._native.mme.layout import Layout, lay_out
from hbcore._native.mme.solver import Solver
from hbcore.mixed.analysis.draws import batches
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.standard import StandardForm

_MANY = 100  # solutions, which cost about as much as a new layout and its selected inverse


def quadratic_forms(form: StandardForm, roots: list[np.ndarray], gram: Gram, rows: Any) -> np.ndarray:
    """With s for a row's part in that factor and r for the rest, this is r' inv(C) (r + 2 s) + s' inv(C) s.

    The first term takes a solution for each column that r uses, and the second comes from a selected inverse.
    """
    rows, solver = scipy.sparse.csr_array(rows), _factored(form.layout, roots, gram)
    solve = partial(_run, form.layout, solver)
    used, result = np.flatnonzero(np.bincount(rows.indices)), np.zeros(rows.shape[0])
    lead = max(
        form.by_size, key=lambda group: np.diff(used.searchsorted([group.equations.start, group.equations.stop]))
    )
    in_lead = np.zeros(rows.shape[1])
    in_lead[lead.equations] = len(lead.to_user) == 1 and (lead.index, lead.index) not in gram.patterns
    if len(used) < len(result) and len(used) ** 2 < 10 * form.layout.pattern.n_values:  # the factor is small
        in_lead[:] = 0
    others = used[in_lead[used] == 0]
    if len(result) < len(others) + _MANY:
        for part in batches(len(result), gram.size):
            sides = rows[part].toarray()
            result[part] = np.einsum("ij,ij->i", sides, solve(partial(solver.solve, sides)))
        return result
    if 5 * rows.nnz > np.prod(rows.shape):  # as when new points are kriged from all the levels
        by_column = rows.toarray()
        doubled = by_column * (1 + in_lead)
    else:
        doubled, by_column = rows.multiply(1 + in_lead).tocsr(), rows.tocsc()
    for part in batches(len(others), max(gram.size, len(result))):
        sides = scipy.sparse.eye_array(gram.size, format="csr")[others[part]].toarray()
        result += (by_column[:, others[part]] * (doubled @ solve(partial(solver.solve, sides)).T)).sum(axis=1)
    del solver, solve
    return result + _within(form, roots, gram, lead, rows[:, lead.equations]) if in_lead.any() else result


def _within(form: StandardForm, roots: list[np.ndarray], gram: Gram, group: Group, rows: Any) -> np.ndarray:
    """From equations with explicit zeros between the levels that share a row, so that the inverse covers those."""
    f, pattern = group.index, scipy.sparse.csr_array((np.ones(rows.nnz, bool), rows.indices, rows.indptr), rows.shape)
    pairs = scipy.sparse.csr_array(pattern.T @ pattern)
    pairs = scipy.sparse.csr_array(scipy.sparse.tril(pairs, -1) + scipy.sparse.triu(pairs, 1))
    own = {g: (*relation, gram.precision(g)) for g, relation in gram.varying_relations().items()}
    patterns = gram.patterns | {(f, f): (pairs.indptr, pairs.indices)}
    wider = Gram(gram.shapes, gram.n_rows, patterns, [own.get(g, each) for g, each in enumerate(gram.relations)])
    for g in range(gram.n_factors + 1):
        for h in range(g, gram.n_factors + 1):
            wider.part(g, h)[:] = gram.part(g, h)
        if (g, g) in gram.patterns:
            wider.part(g, g, True)[:] = gram.part(g, g, True)
    layout = lay_out(wider, range(gram.n_factors))
    assert layout is not None
    solver = _factored(layout, roots, wider)
    inverse = _run(layout, solver, solver.invert)
    covariance = scipy.sparse.csr_array((inverse.part(f, f, True).ravel(), pairs.indices, pairs.indptr), pairs.shape)
    covariance += scipy.sparse.diags_array(inverse.part(f, f).ravel())
    return np.concatenate([(rows[part] @ covariance * rows[part]).sum(axis=1) for part in batches(rows.shape[0], 500)])


def _factored(layout: Layout, roots: list[np.ndarray], gram: Gram) -> Solver:
    solver = Solver(layout, roots, gram)
    _run(layout, solver, solver.factor)
    return solver


def _run(layout: Layout, solver: Solver, job: Any) -> Any:
    return run_job(job, solver.cancel, layout.cost)
