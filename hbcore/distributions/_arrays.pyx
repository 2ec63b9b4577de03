"""Array entry points to the distribution kernels: they broadcast and release the GIL."""

from hbcore._native.densities cimport N_PARAMETERS, log_density, prepare

import numpy as np


def prepared(int law, shape, arguments):
    """The kernel's parameters for each element of the broadcast arguments, along a last axis."""
    out = np.zeros((*shape, N_PARAMETERS))
    for column, argument in enumerate(arguments):
        out[..., column] = argument
    cdef double[:, ::1] rows = out.reshape(-1, N_PARAMETERS)
    cdef Py_ssize_t i
    with nogil:
        for i in range(rows.shape[0]):
            prepare(law, &rows[i, 0])
    out.flags.writeable = False
    return out


def logpdf(int law, x, parameters):
    cdef const double[:, ::1] rows = parameters.reshape(-1, N_PARAMETERS)
    x, index = np.broadcast_arrays(x, np.arange(rows.shape[0]).reshape(parameters.shape[:parameters.ndim - 1]))
    out = np.array(x, dtype=float, order="C")
    cdef double[::1] values = out.reshape(-1)
    cdef const Py_ssize_t[::1] row = index.flatten()
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            values[i] = log_density(law, values[i], &rows[row[i], 0])
    return out[()]
