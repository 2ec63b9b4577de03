from hbcore._native.base.arena cimport Arena
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.layout cimport Batch, Layout


cdef class Coefficients:
    cdef Arena arena
    cdef Layout layout
    cdef Gram gram
    cdef double* diagonal  # the absorbed levels' own blocks, indexed [a][b][slot]
    cdef double* prior     # their prior precisions, by slot
    cdef double* couplings
    cdef double* moments

    cdef void gather(self) noexcept nogil
    cdef int pool(self, const Batch* batch) except -1
