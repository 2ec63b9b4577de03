"""Raw pointers into NumPy arrays that live as long as their owner."""

cimport numpy as cnp
from libc.string cimport memcpy

import numpy as np

cnp.import_array()

cdef extern from *:
    """
    #ifdef __SANITIZE_ADDRESS__
    #define HB_SANITISED 1
    #else
    #define HB_SANITISED 0
    #endif
    """
    const bint SANITISED "HB_SANITISED"  # then every request gets exact bounds of its own


cdef class Arena:
    """Owns a kernel's memory. New memory is zeroed; `hold_*` borrows an array of n items, converting if it must."""

    def __cinit__(self):
        self.held = []

    cdef void* zeros(self, Py_ssize_t n_bytes) except NULL:
        """Small requests share a page. Each starts on a cache line, so that vector loads are aligned."""
        cdef cnp.npy_intp size = n_bytes if SANITISED else max(n_bytes + 128, 4096)
        cdef cnp.ndarray array
        cdef char* start
        if SANITISED or n_bytes >= self.n_spare:
            array = cnp.PyArray_ZEROS(1, &size, cnp.NPY_UINT8, 0)
            self.held.append(array)
            start = <char*>cnp.PyArray_DATA(array)
            self.spare, self.n_spare = start + (0 if SANITISED else -<size_t>start & 63), size - 64
        start, n_bytes = self.spare, (n_bytes + 64) & ~63
        self.spare += n_bytes
        self.n_spare -= n_bytes
        return start

    cdef double* doubles(self, Py_ssize_t n) except NULL:
        return <double*>self.zeros(n * sizeof(double))

    cdef int* ints(self, Py_ssize_t n) except NULL:
        return <int*>self.zeros(n * sizeof(int))

    cdef Py_ssize_t* offsets(self, Py_ssize_t n) except NULL:
        return <Py_ssize_t*>self.zeros(n * sizeof(Py_ssize_t))

    cdef double* hold_doubles(self, values, Py_ssize_t n) except NULL:
        return <double*>self.hold(values, cnp.NPY_DOUBLE, n)

    cdef int* hold_ints(self, values, Py_ssize_t n) except NULL:
        return <int*>self.hold(values, cnp.NPY_INT, n)

    cdef Py_ssize_t* hold_offsets(self, values, Py_ssize_t n) except NULL:
        return <Py_ssize_t*>self.hold(values, cnp.NPY_INTP, n)

    cdef void* hold(self, values, int dtype, Py_ssize_t n) except NULL:
        cdef cnp.ndarray array = cnp.PyArray_FROM_OTF(values, dtype, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)
        if cnp.PyArray_SIZE(array) != n:
            raise ValueError(f"expected {n} values, got {cnp.PyArray_SIZE(array)}")
        self.held.append(array)
        return cnp.PyArray_DATA(array)


cdef double* data_of(array) noexcept:
    """The memory of a C-contiguous float64 array that the caller has just made."""
    return <double*>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef object copy_of(const double* values, shape):
    cdef cnp.ndarray array = np.empty(shape)
    memcpy(cnp.PyArray_DATA(array), values, cnp.PyArray_NBYTES(array))
    return array
