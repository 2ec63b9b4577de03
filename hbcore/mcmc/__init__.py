"""What every sampler shares: running chains, their diagnostics and the posterior that they return."""

from hbcore.mcmc.chains import run_chains
from hbcore.mcmc.diagnostics import Diagnostics, diagnose, ess_bulk, ess_tail, mcse, r_hat
from hbcore.mcmc.posterior import Posterior, Run
from hbcore.mcmc.variable import Variable

__all__ = [
    "Diagnostics",
    "Posterior",
    "Run",
    "Variable",
    "diagnose",
    "ess_bulk",
    "ess_tail",
    "mcse",
    "r_hat",
    "run_chains",
]
