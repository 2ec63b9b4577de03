from hbcore._native.families.density cimport BATCH, MOST_PREDICTORS, MOST_SHAPES, Batch, Density

cdef enum:  # the operands, in order: y, the trials, each predictor and each shape
    FIRST_PREDICTOR = 2
    FIRST_SHAPE = FIRST_PREDICTOR + <int>MOST_PREDICTORS
    N_OPERANDS = FIRST_SHAPE + <int>MOST_SHAPES


cdef class FamilyRows:
    cdef Density density
    cdef bint is_normaliser, has_faults
    cdef Batch batch
    cdef double[BATCH] faults
    cdef const double* operands[N_OPERANDS]
    cdef Py_ssize_t[N_OPERANDS] sizes

    cdef void load(self, Py_ssize_t start, Py_ssize_t n) noexcept nogil
    cdef double usable(self, double x, Py_ssize_t row) noexcept nogil
    cdef void write(self, double* out, Py_ssize_t n) noexcept nogil
