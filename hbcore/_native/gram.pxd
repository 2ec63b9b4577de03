from hbcore._native.arena cimport Arena


cdef struct Block:
    # Z_f' W Z_g for f <= g, sparse by level: level l of f meets the levels columns[start[l]:start[l + 1]] of g, each
    # in a k_f x k_g matrix of values. On the diagonal and against the fixed effects that is one matrix per level,
    # and start and columns are NULL.
    Py_ssize_t n_entries
    Py_ssize_t* start
    int* columns
    double* values
    bint all_ones


cdef class Gram:
    cdef Arena arena
    cdef readonly Py_ssize_t n_rows
    cdef readonly Py_ssize_t n_factors  # grouping factors; the fixed effects follow them, as a factor with one level
    cdef readonly Py_ssize_t size
    cdef Py_ssize_t* n_levels
    cdef Py_ssize_t* width
    cdef Py_ssize_t* first              # a factor's first equation; its equations run level by level
    cdef Block* blocks
    cdef int** codes
    cdef double** columns
    cdef double* weights

    cdef Block* block(self, Py_ssize_t f, Py_ssize_t g) noexcept nogil
    cdef int find_pairs(self, Py_ssize_t f, int* entry_of_row) except -1
    cdef void accumulate(self, Py_ssize_t f, Py_ssize_t g, const int* entry_of_row) noexcept nogil
    cdef void multiply(self, Py_ssize_t f, Py_ssize_t g, double scale, const double* x, double* out) noexcept nogil
    cdef void project(self, const double* y, double* out) noexcept nogil
