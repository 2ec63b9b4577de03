from hbcore._native.arena cimport Arena
from hbcore._native.gram cimport Gram
from hbcore._native.ordering cimport Lists
from hbcore._native.pattern cimport Pattern


cdef struct Batch:
    # Absorbed levels that meet the same columns of the reduced matrix.
    int first, count   # their places in the absorbed order
    int slot           # the first one's place among the stored diagonal blocks
    int n_rows
    int* rows
    int* stencil
    double* coupling   # their cross-products with those columns, indexed [row][column of the level][level]
    double* moments    # if pooled: for each a >= b, the square B_a B_b' + B_b B_a' (once if a = b), else NULL


cdef class Layout:
    cdef Arena arena
    cdef readonly Gram gram
    cdef readonly Pattern pattern
    cdef readonly tuple members
    cdef readonly double cost
    cdef Py_ssize_t lead                # the absorbed factor, or -1
    cdef Py_ssize_t k, n_levels, n_slots
    cdef Py_ssize_t n_batches, n_pooled, n_pooled_levels  # pooled batches come first, and have one slot each
    cdef Py_ssize_t largest_panel, largest_update
    cdef Batch* batches
    cdef int* level_at
    cdef double* diagonal               # the absorbed levels' own blocks, indexed [a][b][slot]
    cdef int* equation_of_column
    cdef int* factor_of_column
    cdef int* column_of_equation
    cdef Py_ssize_t n_entries           # the cross-products among the other factors, and where the factor stores each
    cdef Py_ssize_t* places
    cdef double* entries

    cdef Lists find_cliques(self, list rest, const Py_ssize_t* first_node, Arena scratch) except *
    cdef int number_columns(self, list rest, const Py_ssize_t* first_node) except -1
    cdef int place_entries(self, list rest) except -1
    cdef int form_batches(self, Lists met, bint pool, Arena scratch) except -1
    cdef int fill_batches(self, Lists met, list rest, Arena scratch) except -1
    cdef int pool_batch(self, Batch* batch) except -1
