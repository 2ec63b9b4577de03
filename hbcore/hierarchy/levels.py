"""One level's own likelihood, prior and posterior, with the other levels integrated out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hbcore._checks import listing
from hbcore.hierarchy.graph import Graph
from hbcore.hierarchy.integrals import Integral, Integrator, conditional_parts
from hbcore.hierarchy.nodes import Known, Node, Part, ancestry
from hbcore.hierarchy.simulation import draws_of
from hbcore.mcmc import Estimate, Posterior, mcse


class Level:
    """Some nodes of a hierarchy. Its methods take their values as keywords or in one dict, and return an `Estimate`.

    `rng`, `method`, `draws` and `collapse` are as for `Hierarchy.log_evidence`.
    """

    def __init__(self, model: Graph, nodes: list[Node]) -> None:
        self._model, self._nodes = model, nodes
        self.names = tuple(node.name for node in nodes)

    def __repr__(self) -> str:
        return f"Level({listing(self.names)})"

    def _read(self, values: Mapping[str, Any] | None, keywords: dict[str, Any]) -> tuple[Known | None, Integrator]:
        """The values, None if they are outside the support, and the options."""
        names = [name for name in ("rng", "method", "draws", "collapse") if name in keywords and name not in self.names]
        integrator = Integrator(**{str(name): keywords.pop(name) for name in names})
        return self._model._values({**(values or {}), **keywords}, self._nodes), integrator

    def log_likelihood(self, values: Mapping[str, Any] | None = None, /, **keywords: Any) -> Estimate:
        """log p(data | level), with the levels below integrated out."""
        known, integrate = self._read(values, keywords)
        if known is None:
            raise ValueError(
                f"the likelihood is not defined, because a value of {listing(self.names)} is outside its support"
            )
        return integrate("the likelihood", self._model._data, {**self._model._given, **known})

    def log_prior(self, values: Mapping[str, Any] | None = None, /, **keywords: Any) -> Estimate:
        """log p(level), with the levels above integrated out."""
        known, integrate = self._read(values, keywords)
        return Estimate(-np.inf) if known is None else integrate("the prior", known, self._model._given)

    def log_posterior(self, values: Mapping[str, Any] | None = None, /, **keywords: Any) -> Estimate:
        """log p(level | data): the joint density integrated over the other levels, divided by that over all."""
        known, integrate = self._read(values, keywords)
        return Estimate(-np.inf) if known is None else integrate("the posterior", known, self._model._known)

    def log_posterior_by_mixing(
        self, posterior: Posterior, values: Mapping[str, Any] | None = None, /, **keywords: Any
    ) -> Estimate:
        """The same quantity, as the mean of p(level | data, level above) over a posterior's draws of the level above.

        Here `draws` is also how many of those are used from each chain, by default 250.
        """
        keywords = keywords if "draws" in self.names else {"draws": 250, **keywords}
        known, integrate = self._read(values, keywords)
        if known is None:
            return Estimate(-np.inf)
        upper = self._above()
        if not upper:
            return integrate("the posterior", known, self._model._known)
        if not isinstance(posterior, Posterior):
            raise TypeError(f"the first argument must be the model's posterior, not {type(posterior).__name__}")
        given: Known = {**self._model._known, **dict.fromkeys(upper)}
        numerator, denominator = conditional_parts(known, given)
        integrals = [
            Integral(numerator, {**known, **given}, integrate.collapse),
            Integral(denominator, given, integrate.collapse),
        ]
        draws = draws_of(self._model, posterior, upper)
        chains, length = draws[0].shape[:2]
        chosen = np.unique(np.linspace(0, length - 1, integrate.draws).astype(int))

        def conditional(place: tuple[int, int]) -> Estimate:
            for integral in integrals:
                integral.set({part.variable: values[place] for part, values in zip(upper, draws, strict=True)})
            top, bottom = (integral.estimate(integrate.generator, integrate.method, 250) for integral in integrals)
            return top - bottom

        estimates = [conditional((chain, draw)) for chain in range(chains) for draw in chosen]
        logs = np.reshape([estimate.value for estimate in estimates], (chains, -1))
        if logs.max() == -np.inf:
            return Estimate(-np.inf, 0.0, "mixture")
        weights = np.exp(logs - logs.max())
        # Monte Carlo errors of the terms show in their spread, but quadrature's may all have one sign.
        bias = max((estimate.se for estimate in estimates if estimate.method == "quadrature"), default=0)
        return Estimate(
            float(logs.max() + np.log(weights.mean())), float(np.hypot(mcse(weights) / weights.mean(), bias)), "mixture"
        )

    def _above(self) -> list[Part]:
        own = [part for node in self._nodes for part in node.parts]
        parents = {parent for part in own for parent in part.parents}.difference(own, self._model._known)
        return [part for part in ancestry(own) if part in parents]
