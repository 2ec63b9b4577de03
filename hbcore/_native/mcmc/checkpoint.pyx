"""A sampler's lasting state as one vector. One method of the sampler lists it, both for taking and for restoring."""

from libc.string cimport memcpy

from hbcore._native.base.arena cimport copy_of

import numpy as np


class CheckpointError(ValueError):
    def __init__(self, message="the state that was kept of the chains does not belong to this sampler; sample anew"):
        super().__init__(message)


cdef class Checkpoint:
    """Without `stored` it notes each value that it is shown. With it, it replaces each, and so returns single ones.

    A stored vector may come from a file, so whatever bounds a loop or indexes memory must be given its range.
    """

    def __init__(self, stored=None):
        self.restoring, self.pieces = stored is not None, []
        if self.restoring:
            self.stored = np.ascontiguousarray(stored, float)

    cdef int doubles(self, double* values, Py_ssize_t n) except -1:
        if not n:
            return 0
        if not self.restoring:
            self.pieces.append(copy_of(values, n))
        elif self.place + n > self.stored.shape[0]:
            raise CheckpointError()
        else:
            memcpy(values, &self.stored[self.place], n * sizeof(double))
        self.place += n
        return 0

    cdef double real(self, double value) except? -1:
        self.doubles(&value, 1)
        return value

    cdef double between(self, double value, double least, double most) except? -1:
        self.doubles(&value, 1)
        if self.restoring and not least <= value <= most:
            raise CheckpointError()
        return value

    cdef Py_ssize_t count(self, Py_ssize_t value, Py_ssize_t most) except -1:
        """From zero to `most`, and at most to 2^53."""
        return <Py_ssize_t>self.between(value, 0, min(<double>most, 2.0 ** 53))

    cdef object whole(self, value, int n_bytes):
        """An unsigned integer, in pieces that a double holds exactly."""
        total = 0
        for shift in list(range(0, 8 * n_bytes, 32)):
            total += int(self.between(value >> shift & 0xFFFFFFFF, 0, 4294967295.0)) << shift
        return total

    def finish(self):
        """The vector."""
        if not self.restoring:
            return np.concatenate(self.pieces)
        if self.place != self.stored.shape[0]:
            raise CheckpointError()
        return np.asarray(self.stored)
