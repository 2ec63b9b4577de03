"""An extension as another package would write it."""

from hbcore.capi cimport Rng, Stream, fill_gig_rows, gig, log_kv

import numpy as np


def draws(generator, const double[:] lam, const double[:] chi, const double[:] psi):
    cdef Stream stream = Stream(generator)
    cdef Rng* rng = &stream.state
    cdef double[::1] out = np.empty(chi.shape[0])
    cdef Py_ssize_t i
    with nogil:
        for i in range(chi.shape[0]):
            out[i] = gig(rng, lam[i], chi[i], psi[i])
    return np.asarray(out)


def draws_in_place(generator, double lam, double[::1] chi, double psi):
    cdef Stream stream = Stream(generator)
    with nogil:
        fill_gig_rows(&stream.state, lam, &chi[0], psi, &chi[0], chi.shape[0])


def bessel(double nu, double x):
    cdef double value
    with nogil:
        value = log_kv(nu, x)
    return value
