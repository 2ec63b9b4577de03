from libc.stdint cimport int64_t, uint64_t

from hbcore._native.base.chebyshev cimport N_NODES, piece_of, place_in_piece, polynomial


cdef enum:
    N_PIECES = 256
    FIRST_PIECE = 2 * (1023 - 80)  # the table covers 2^-80 to 2^48
    TABLE_REPAID = 256             # the number of calls from which a table is usually the faster way


cdef struct BesselTable:
    # log(x^power e^x K_nu(x)) for one order. Each piece is interpolated when it is first needed.
    double nu, power
    char[N_PIECES] ready
    double[N_PIECES][N_NODES] pieces


cdef double log_kv(double nu, double x) noexcept nogil
cdef double log_kve(double nu, double x) noexcept nogil
cdef void reset_table(BesselTable* table, double nu, double power) noexcept nogil
cdef double extend_table(BesselTable* table, double x) noexcept nogil


cdef inline double look_up(BesselTable* table, double x) noexcept nogil:
    cdef uint64_t slot = piece_of(x) - <int64_t>FIRST_PIECE
    if slot < N_PIECES and table.ready[slot]:
        return polynomial(table.pieces[slot], place_in_piece(x))
    return extend_table(table, x)
