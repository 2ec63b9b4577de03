"""An extension as another package would write it. It avoids memoryviews only because they are slow to compile."""

from hbcore.capi cimport BesselTable, Rng, Stream, fill_gig_rows, gig, log_kv, look_up, reset_table

import numpy as np


cdef double* data(array) except NULL:
    assert array.dtype == np.float64 and array.flags.c_contiguous
    return <double*><size_t>array.ctypes.data


def draws(generator, lam, chi, psi):
    table, out = np.column_stack([lam, chi, psi]), np.empty(len(chi))
    cdef Stream stream = Stream(generator)
    cdef Rng* rng = &stream.state
    cdef const double* rows = data(table)
    cdef double* values = data(out)
    cdef Py_ssize_t i, n = len(out)
    with nogil:
        for i in range(n):
            values[i] = gig(rng, rows[3 * i], rows[3 * i + 1], rows[3 * i + 2])
    return out


def draws_in_place(generator, double lam, chi, double psi):
    cdef Stream stream = Stream(generator)
    cdef double* values = data(chi)
    cdef Py_ssize_t n = len(chi)
    with nogil:
        fill_gig_rows(&stream.state, lam, values, psi, values, n)


def bessel(double nu, double x):
    cdef BesselTable table
    cdef double direct, tabulated
    with nogil:
        reset_table(&table, nu, 0)
        direct, tabulated = log_kv(nu, x), look_up(&table, x) - x
    return direct, tabulated
