from hbcore._native.base.arena cimport Arena
from hbcore._native.linalg.ordering cimport Lists
from hbcore._native.linalg.pattern cimport Pattern
from hbcore._native.mme.gram cimport Block, Gram


cdef struct Batch:
    # Absorbed levels that meet the same columns of the reduced matrix.
    int first, count   # their places in the absorbed order
    int slot           # the first one's place among the stored diagonal blocks
    int n_rows
    int* rows
    int* stencil
    Py_ssize_t coupling  # where their cross-products with those columns start, indexed [row][column of a level][level]
    Py_ssize_t moments   # if pooled, where these start: for each a >= b, B_a B_b' + B_b B_a' (only once if a = b)


cdef struct Meetings:
    # The Gram's block between the absorbed factor and another, by the absorbed factor's levels.
    Block block
    int* entries  # where each entry is among the Gram's own, if this is their transpose; otherwise NULL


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
    cdef Py_ssize_t n_couplings, n_moments
    cdef int* coupling_sources          # where the Gram holds each coupling
    cdef int* equation_of_column
    cdef int* factor_of_column
    cdef int* column_of_equation
    cdef Py_ssize_t n_entries           # the cross-products among the other factors, and where the factor stores each
    cdef Py_ssize_t* places
    cdef int* entry_sources
    cdef Py_ssize_t** prior_places      # for a factor with a relation: where the factor stores each entry times I
    cdef object shared                  # the Coefficients of `gram`
    cdef Layout random_part

    cdef Meetings* find_meetings(self, list rest, Arena scratch) except NULL
    cdef Lists find_cliques(self, list rest, const Meetings* meetings, const Py_ssize_t* first_node,
                            Arena scratch) except *
    cdef int number_columns(self, list rest, const Py_ssize_t* first_node) except -1
    cdef int place_entries(self, list rest) except -1
    cdef int form_batches(self, Lists met, bint pool, Arena scratch) except -1
    cdef int fill_batches(self, Lists met, list rest, const Meetings* meetings, Arena scratch) except -1
    cdef int place_block(self, const Block* block, Py_ssize_t f, Py_ssize_t g) except -1
    cdef int place_prior(self, Py_ssize_t f) except -1
