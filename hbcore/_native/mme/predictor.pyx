"""Z u for many draws of u at once."""

from cpython.exc cimport PyErr_CheckSignals

from hbcore._native.base.simd cimport dot

import numpy as np

cdef Py_ssize_t BETWEEN_CHECKS = 1 << 22  # products


cdef inline void add_draw(Py_ssize_t n, const int* codes, const double* Z, Py_ssize_t k, const double* u,
                          double* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if codes[i] >= 0:
            out[i] += dot(Z + i * k, u + codes[i] * k, k)


def add_effects(double[:, ::1] total, const double[:, :, :] u, level_codes, columns):
    """total[s, i] += columns[i] @ u[s, level_codes[i]], except where the code is negative."""
    cdef const int[::1] codes = np.ascontiguousarray(level_codes, np.intc)
    cdef const double[:, ::1] Z = np.ascontiguousarray(columns, float)
    cdef Py_ssize_t n = codes.shape[0], k = Z.shape[1], first, step, s, i
    if total.shape[0] != u.shape[0] or total.shape[1] != n or Z.shape[0] != n or u.shape[2] != k:
        raise ValueError("the effects do not match the rows")
    if (k > 1 and u.strides[2] != 8) or (u.shape[1] > 1 and u.strides[1] != k * 8):
        u = np.ascontiguousarray(u)  # only the draws may lie apart
    for i in range(n):
        if codes[i] >= u.shape[1]:
            raise ValueError(f"a level code is outside 0 .. {u.shape[1] - 1}")
    if not (n and k and u.shape[1]):
        return
    step = 1 + BETWEEN_CHECKS // (n * k)
    for first in range(0, total.shape[0], step):
        PyErr_CheckSignals()
        with nogil:
            for s in range(first, min(first + step, total.shape[0])):
                if k == 1:  # a constant width is unrolled
                    add_draw(n, &codes[0], &Z[0, 0], 1, &u[s, 0, 0], &total[s, 0])
                elif k == 2:
                    add_draw(n, &codes[0], &Z[0, 0], 2, &u[s, 0, 0], &total[s, 0])
                else:
                    add_draw(n, &codes[0], &Z[0, 0], k, &u[s, 0, 0], &total[s, 0])
