from libc.stdint cimport uint8_t

cdef enum:
    NARROW = 3  # effects of a level, up to which the loops over them are unrolled

cdef enum Task:
    RELAY, CLIMB, DESCEND, AIM, ADVANCE, GATHER, SCATTER, ABSORB, LIFT, LOWER, FORM, DRAW, INHERIT, MEASURE


cdef struct Term:
    Py_ssize_t n_levels, k
    Py_ssize_t n_kept    # the first levels, which are not absorbed
    const int* traits
    const int* parents   # an unknown one is a last level, whose direction stays zero
    const double* b
    const void* G        # these blocks have the precision of the vectors
    const void* N
    const void* ties     # NULL, or the records' block between each level and its dam
    const void* roots    # of inv(N)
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
    const Link* source         # what a relay gathers and scatters, if they are plain; the others use the source
    const Link* target
    Py_ssize_t first_tied      # the ties to earlier dams are in the images already
    const int* depths          # of a pedigree's levels
    const int* owners          # NULL, or the animal of each absorbed plain level, if the links to both are plain
    const int* kinds           # NULL if there is one kind, and no weights
    const double* weights
    const void* precisions
    void* fitted               # by the other links; NULL for zeros
    void* weighted
    void* relayed              # those, with the fitted values weighted and added; it may be the same memory
    void* of_lines             # the images of the absorbed animals in hand, by their levels; then their directions
    const uint8_t* octets
    double* sums
    bint has_length, has_kept
    void* scratch              # it starts with each lane's length, and the share to keep
    double* totals             # by lane


cdef void run(Task task, const Term* f, const Step* s, bint is_single) noexcept nogil
