"""The Bayesian fit of a GH distribution: its priors, and the set-up of _native/mcmc/gh_sampler.pyx."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from .._checks import RngLike, as_choice, as_integer
from .._labels import name_of, refuse_other_name
from .._native.mcmc.gh_sampler import GHSampler
from .._protected import protected
from .._report import Report
from ..mcmc import ChainOptions, Posterior, Run, Source, Variable, run_chains
from ..mcmc.source import Draw, MakeSampler
from .base import Continuous, Distribution, numbers
from .fitting import observations, warn_if_rescaled
from .gh_problem import Family, Sample
from .half_line import HalfStudentT
from .labels import checked_names, column_names, in_order
from .multivariate import InverseWishart
from .priors import as_priors
from .real_line import Normal, StudentT

_KINDS = {"lam": Continuous, "omega": Continuous, "mu": Normal, "skew": Normal, "cov": InverseWishart}


@protected("family priors")
class GHPosterior(Posterior):
    """Draws of a GH distribution's parameters, and of each row's mixing variable `w`."""

    def __init__(self, run: Run, source: "GHSource") -> None:
        super().__init__(run, source)
        self.family, self.priors = source.family.name, dict(source.priors)
        self._kind, self._components = source.kind, source.names

    @property
    def dist(self) -> Any:
        """A GH or MultivariateGH for each draw, shaped (chain, draw), so that its methods give posterior draws."""
        values = {name: self[name] for name in ("lam", "chi", "psi", "mu", "beta")}
        if self["mu"].ndim == 2:
            return self._kind(**values)
        return self._kind(**values, dispersion=self["dispersion"], names=self._components)

    def simulate(self, n: int = 1, *, rng: RngLike = None) -> np.ndarray:
        """New observations from the posterior predictive distribution, each under one of n evenly spaced draws."""
        dist, (chains, draws) = self.dist, self._shape()
        places = np.divmod(np.arange(as_integer("n", n, minimum=1)) * (chains * draws) // n, draws)
        return dist.replace(**{name: values[places] for name, values in dist.parameters.items()}).rvs(rng=rng)

    def _header(self) -> Report:
        report = Report().heading(f"Posterior of a GH distribution, family {self.family}")
        return report.table([("parameter", self.priors), ("prior", self.priors.values())])


def _priors(given: Mapping[str, Distribution] | None, family: Family, sample: Sample) -> dict[str, Any]:
    """The user's priors, and weak ones on the data's scale for the rest."""
    d = sample.dimension
    centre, spread = sample.centre.squeeze(), sample.spread.squeeze()
    priors: dict[str, Distribution] = {}
    if family.lam is None:
        priors["lam"] = StudentT(3, 0, 5)
    if family.has_chi and family.has_psi:
        priors["omega"] = HalfStudentT(3, 2)
    priors["mu"] = Normal(centre, 10 * spread)
    if not family.symmetric:
        priors["skew"] = Normal(0, spread)
    priors["cov"] = InverseWishart(d, np.diag(sample.spread**2) / 100)

    for name, prior in as_priors(given).items():
        kind = _KINDS[as_choice("a name in priors", name, priors)]
        if not isinstance(prior, kind):
            raise TypeError(f"the prior of {name} must be a {kind.__name__} distribution, not {prior!r}")
        if prior.batch_shape not in ([(), (d,)] if kind is Normal else [()]) or getattr(prior, "dimension", d) != d:
            raise ValueError(f"the prior of {name}, {prior!r}, does not match the shape of that parameter")
        priors[name] = prior
    return priors


def _start(prior: Continuous, usual: float, lower: float, upper: float, name: str) -> float:
    """The usual start if the prior allows it, and else the middle of the prior's mass between the bounds."""
    if prior.logpdf(usual) > -np.inf:
        return usual
    below, above = prior.cdf([lower, upper])
    if below == above:
        raise ValueError(f"the prior of {name}, {prior!r}, has no mass between {lower:g} and {upper:g}")
    return float(prior.ppf((below + above) / 2))


class _Setup:
    """What a chain reads."""

    def __init__(self, sample: Sample, family: Family, priors: dict[str, Any]) -> None:
        d = sample.dimension
        self.x, self.centre = sample.data.reshape(-1, d) - sample.centre, sample.centre
        self.symmetric, self.multivariate = family.symmetric, sample.data.ndim == 2
        mu, skew = priors["mu"], priors.get("skew", Normal())
        self.prior_mean = np.r_[mu.mu - sample.centre, skew.mu * np.ones(d)]
        self.prior_precision = np.r_[mu.sd * np.ones(d), skew.sd * np.ones(d)] ** -2
        self.cov_df, self.prior_root = priors["cov"].df, np.linalg.cholesky(priors["cov"].scale)
        self.lam_prior, self.omega_prior = priors.get("lam"), priors.get("omega")
        self.lam_sign = family.has_psi - family.has_chi
        # With tied values the spike would make the posterior improper.
        self.least_chi = sample.least_chi * sample.scale**2 if sample.most_ties > 1 else 0.0

        self.lam, self.omega = family.lam or 0.0, 0.0
        if self.lam_prior is not None:
            bounds = (0 if self.lam_sign > 0 else -np.inf, 0 if self.lam_sign < 0 else np.inf)
            self.lam = _start(self.lam_prior, sample.safe_lam + 1 if self.lam_sign > 0 else -2.0, *bounds, "lam")
        if self.omega_prior is not None:
            self.omega = _start(self.omega_prior, 1.0, 0, np.inf, "omega")
        if not family.has_chi and self.least_chi > 0 and self.lam < sample.safe_lam:
            raise ValueError(f"x has tied values, so a variance-gamma posterior needs lam >= {sample.safe_lam:g}")
        self.root, self.size = sample.root, sample.scale**2
        # Skew is what parts the mean from the robust centre.
        direction = sample.x.mean(axis=1) + 1e-9
        direction /= np.linalg.norm(direction)
        self.axis = sample.scale * sample.root @ direction
        self.dual = np.linalg.solve(sample.scale * sample.root.T, direction)


class GHSource(Source):
    """`kind` is the class GH or MultivariateGH."""

    def __init__(
        self,
        kind: type,
        x: ArrayLike,
        family: str,
        symmetric: bool,
        lam: float | None,
        priors: Any,
        names: Any = None,
    ) -> None:
        self.kind, univariate = kind, issubclass(kind, Continuous)
        self.sample = Sample(numbers("x", x).copy(), univariate)  # a posterior outlives the call
        own = column_names(x) if not univariate else None if (name := name_of(x)) is None else [name]
        self.names = checked_names(names or own, self.sample.dimension)
        self.family = Family.chosen(family, symmetric, lam, self.sample.dimension)
        self.priors = _priors(priors, self.family, self.sample)

    def variables(self) -> list[Variable]:
        family, d, univariate = self.family, self.sample.dimension, self.sample.data.ndim == 1
        vector = () if univariate else (d,)
        free = {
            "lam": family.lam is None,
            "chi": family.has_chi,
            "psi": family.has_psi,
            "omega": "omega" in self.priors,
        }
        labels = [self.names] * len(vector)
        dispersion = Variable(
            "dispersion", (d, d), [self.names] * 2, matrix="symmetric", constant=np.full((d, d), d == 1)
        )
        return [
            *(Variable(name, constant=np.array(not varies)) for name, varies in free.items()),
            Variable("mu", vector, labels),
            Variable("beta", vector, labels, constant=np.full(vector, family.symmetric)),
            *([] if univariate else [dispersion]),
            Variable("w", (self.sample.n,), latent=True),
        ]

    def prepare(self) -> MakeSampler:
        return partial(GHSampler, setup=_Setup(self.sample, self.family, self.priors))

    @property
    def update_warmup(self) -> int:
        return 60

    def with_data(self, new_data: Any) -> "GHSource":
        earlier, family = self.sample.data, self.family
        if earlier.ndim == 1:
            refuse_other_name(self.names and self.names[0], new_data, "new_data")
        later = numbers("new_data", new_data if earlier.ndim == 1 else in_order("new_data", new_data, self.names))
        later = later[None] if later.shape == earlier.shape[1:] else later
        later = observations(later, earlier.ndim)
        if later.shape[1:] != earlier.shape[1:]:
            raise ValueError(f"new_data must have {earlier.shape[1]} columns, as before; got shape {later.shape}")
        for before, after in zip(np.atleast_2d(earlier.T), np.atleast_2d(later.T), strict=True):
            warn_if_rescaled(np.abs(before), np.abs(after))
        x = np.concatenate([earlier, later])
        return GHSource(self.kind, x, family.name, family.symmetric, family.stated_lam, self.priors, self.names)

    def responses(self) -> list[np.ndarray]:
        return [self.sample.data]

    def start_at(self, sampler: Any, draw: Draw) -> None:
        root = np.linalg.cholesky(draw.get("dispersion", np.ones((1, 1))))
        sampler.start_at(draw["lam"], draw["chi"], draw["psi"], draw["mu"].ravel(), draw["beta"].ravel(), root)

    def posterior(self, run: Run) -> GHPosterior:
        return GHPosterior(run, self)


def sample_gh(
    kind: type,
    x: ArrayLike,
    *,
    family: str = "gh",
    symmetric: bool = False,
    lam: float | None = None,
    priors: Mapping[str, Distribution] | None = None,
    draws: int,
    warmup: int = 300,
    **options: Unpack[ChainOptions],
) -> GHPosterior:
    options.setdefault("latent_memory", 32e6)
    return run_chains(GHSource(kind, x, family, symmetric, lam, priors), draws, warmup, **options)
