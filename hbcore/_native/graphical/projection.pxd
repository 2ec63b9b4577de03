from hbcore._native.base.arena cimport Arena


cdef struct Projection:
    # Sends each cell of a C-ordered table to its cell in a margin. The table is walked in blocks of its last axes.
    Py_ssize_t n_cells, n_margin, n_block, n_outer
    Py_ssize_t* lengths  # of the axes outside the block
    Py_ssize_t* strides  # theirs in the margin; 0 where an axis is summed out
    Py_ssize_t* places   # in the margin, of a block's cells; NULL if they are `step` apart
    Py_ssize_t step


cdef enum Operation:
    SUM       # margin += table
    MULTIPLY  # table *= margin
    LOG_SUM   # the same two, on logarithms
    ADD


cdef int plan(Projection* projection, Arena arena, sizes, axes, kept) except -1
cdef int walk(const Projection* projection, Operation operation, double* table, double* margin) except -1
cdef int breathe(Py_ssize_t work) except -1


cdef inline void fill(double* x, Py_ssize_t n, double value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        x[i] = value
