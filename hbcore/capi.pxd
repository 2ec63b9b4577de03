# For other Cython packages: `from hbcore.capi cimport gig, log_kv`. None of the functions needs the GIL.

from hbcore._native.base.rng cimport Rng, Stream, normal, uniform
from hbcore._native.distributions.bessel cimport BesselTable, log_kv, log_kve, look_up, reset_table
from hbcore._native.distributions.gig cimport fill_gig, fill_gig_each, fill_gig_rows, gig
