from . import datasets as datasets
from ._runtime import ConvergenceWarning as ConvergenceWarning
from .distributions import LKJ as LKJ
from .distributions import Cauchy as Cauchy
from .distributions import Exponential as Exponential
from .distributions import Gamma as Gamma
from .distributions import HalfCauchy as HalfCauchy
from .distributions import HalfNormal as HalfNormal
from .distributions import HalfStudentT as HalfStudentT
from .distributions import InverseGamma as InverseGamma
from .distributions import InverseWishart as InverseWishart
from .distributions import Laplace as Laplace
from .distributions import LogNormal as LogNormal
from .distributions import MultivariateNormal as MultivariateNormal
from .distributions import Normal as Normal
from .distributions import StudentT as StudentT
from .distributions import Uniform as Uniform
from .mcmc import Posterior as Posterior
from .mcmc import diagnose as diagnose
from .mcmc import ess_bulk as ess_bulk
from .mcmc import ess_tail as ess_tail
from .mcmc import mcse as mcse
from .mcmc import r_hat as r_hat
from .mixed import MixedModel as MixedModel

__version__: str
