cdef class Arena:
    cdef list held
    cdef char* spare
    cdef Py_ssize_t n_spare

    cdef void* zeros(self, Py_ssize_t n_bytes) except NULL
    cdef double* doubles(self, Py_ssize_t n) except NULL
    cdef int* ints(self, Py_ssize_t n) except NULL
    cdef Py_ssize_t* offsets(self, Py_ssize_t n) except NULL
    cdef double* hold_doubles(self, values, Py_ssize_t n) except NULL
    cdef int* hold_ints(self, values, Py_ssize_t n) except NULL
    cdef Py_ssize_t* hold_offsets(self, values, Py_ssize_t n) except NULL
    cdef void* hold(self, values, int dtype, Py_ssize_t n) except NULL


cdef double* data_of(array) noexcept
cdef object copy_of(const double* values, shape)
