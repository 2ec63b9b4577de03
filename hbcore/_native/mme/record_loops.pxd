from libc.stdint cimport uint8_t

cdef enum:
    NARROW = 3  # effects of a level, up to which the loops over them are unrolled

cdef enum Task:
    FIT, SPREAD, AIM, ADVANCE, GATHER, SCATTER, ABSORB, DRAW, INHERIT, MEASURE


cdef struct Term:
    Py_ssize_t n_levels, k
    const int* traits
    const int* parents   # an unknown one is a last level, whose direction stays zero
    const double* b
    const double* G
    const double* N
    const double* roots  # of inv(N)
    void* direction
    void* image          # the equations times the direction
    void* heading        # inv(N) (I - T) times the direction
    void* residual       # inv(I - T)' times that of the equations
    void* solution


cdef struct Link:
    const int* codes
    const double* Z  # NULL if it is plain: a level has one effect for each trait, with a coefficient of one
    Term* term


cdef struct Step:
    Py_ssize_t first, stop, t  # the records or levels in hand, and the number of traits
    const Link* links          # one, or all that are plain
    Py_ssize_t n_links
    const int* absorbed        # the codes of the absorbed term, if it is plain
    const int* kinds           # NULL if there is one kind, and no weights
    const double* weights
    const double* precisions
    void* fitted               # by the other links; NULL for zeros
    void* weighted
    const uint8_t* octets
    double* sums
    double* blocks             # room for three of k by k
    bint has_length, has_kept
    void* scratch              # it starts with each lane's length, and the share to keep
    double* totals             # by lane


cdef void run(Task task, const Term* f, const Step* s, bint is_single) noexcept nogil
