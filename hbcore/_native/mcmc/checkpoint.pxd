cdef class Checkpoint:
    cdef readonly bint restoring
    cdef list pieces
    cdef const double[::1] stored
    cdef Py_ssize_t place

    cdef int doubles(self, double* values, Py_ssize_t n) except -1
    cdef double real(self, double value) except? -1
    cdef double between(self, double value, double least, double most) except? -1
    cdef Py_ssize_t count(self, Py_ssize_t value, Py_ssize_t most) except -1
    cdef object whole(self, value, int n_bytes)
