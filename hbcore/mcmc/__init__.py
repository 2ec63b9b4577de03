"""What every sampler shares: running chains, their diagnostics and the posterior that they return."""

from hbcore.mcmc.chains import ChainOptions, run_chains
from hbcore.mcmc.custom import gibbs, metropolis
from hbcore.mcmc.diagnostics import Diagnostics, diagnose, ess_bulk, ess_tail, mcse, r_hat
from hbcore.mcmc.evidence import BayesFactor, Estimate, ImproperPriorError, bayes_factor, bridge_sampling
from hbcore.mcmc.posterior import Posterior
from hbcore.mcmc.run import Run
from hbcore.mcmc.source import Source
from hbcore.mcmc.variable import Variable

__all__ = [
    "BayesFactor",
    "ChainOptions",
    "Diagnostics",
    "Estimate",
    "ImproperPriorError",
    "Posterior",
    "Run",
    "Source",
    "Variable",
    "bayes_factor",
    "bridge_sampling",
    "diagnose",
    "ess_bulk",
    "ess_tail",
    "gibbs",
    "mcse",
    "metropolis",
    "r_hat",
    "run_chains",
]
