from hbcore._native.base.rng cimport Rng, normal
from hbcore._native.linalg cimport dense


cdef inline bint draw_canonical(Rng* rng, double* precision, double* side, Py_ssize_t n) noexcept nogil:
    """Replace `side` by a draw from N(inv(precision) side, inv(precision)). False if that is not positive definite."""
    cdef Py_ssize_t i
    if not dense.cholesky(precision, n):
        return False
    dense.solve_lower(precision, n, side, 1)
    for i in range(n):
        side[i] += normal(rng)
    dense.solve_upper(precision, n, side, 1)
    return True
