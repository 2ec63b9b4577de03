"""Laws, by their constructors' arguments."""

from hbcore import distributions
from hbcore.storage.kinds import Kind

_LAWS = """
    Bernoulli Beta BetaBinomial Binomial Categorical Cauchy Dirichlet DirichletMultinomial Exponential GH GIG Gamma
    HalfCauchy HalfNormal HalfStudentT InverseGamma InverseWishart LKJ Laplace LogNormal Lomax MultivariateGH
    MultivariateNormal MultivariateNormalInverseGamma MultivariateT NegativeBinomial Normal NormalInverseGamma
    NormalInverseWishart Poisson PolyaGamma StudentT Uniform
"""

KINDS = {
    name: Kind(getattr(distributions, name), lambda law: dict(law.parameters), getattr(distributions, name))
    for name in _LAWS.split()
}
