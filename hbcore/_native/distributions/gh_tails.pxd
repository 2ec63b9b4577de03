from hbcore._native.distributions.tails cimport Tails


cdef Tails gig_tails(double lam, double chi, double psi)
cdef Tails gh_tails(double lam, double chi, double psi, double mu, double beta)
