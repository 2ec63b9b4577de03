from hbcore._native.base.arena cimport Arena
from hbcore._native.linalg.cholesky cimport Cholesky
from hbcore._native.linalg.pattern cimport Pattern


cdef class SparseSystem:
    cdef Arena arena
    cdef readonly Pattern pattern
    cdef Cholesky cholesky
    cdef Py_ssize_t size
    cdef int* column_of
    cdef volatile bint cancelled
