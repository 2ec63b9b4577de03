"""From a model and its priors to the chain loop."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hbcore.mcmc import Run, Source, Variable
from hbcore.mcmc.source import MakeSampler
from hbcore.mixed.engines.engine import make_setup
from hbcore.mixed.form.blocks import plan_blocks
from hbcore.mixed.form.loadings import expand_draws, fingerprint
from hbcore.mixed.form.standard import Group
from hbcore.mixed.posterior import MixedPosterior

if TYPE_CHECKING:
    from hbcore.mixed.model import MixedModel


@dataclass(frozen=True, eq=False)
class MixedSource(Source):
    model: "MixedModel"

    def variables(self) -> list[Variable]:
        return self._variables(by_id=False)

    def shown(self) -> list[Variable]:
        return self._variables(by_id=True)

    def _variables(self, by_id: bool) -> list[Variable]:
        engine = self.model._engine
        scalar = self.model._priors.units.scalar
        names = engine.form.fixed_names
        return [
            Variable("beta", (len(names),), [names]),
            *([] if scalar is None else [Variable(scalar.name)]),
            *engine.variables(),
            *(variable for group in engine.form.groups for variable in _group_variables(group, by_id)),
            *(Variable(name) for tail in engine.tails for name in tail.names),
        ]

    def prepare(self) -> MakeSampler:
        engine = self.model._engine
        plan = plan_blocks(engine.form, engine.constant_weights)
        return partial(engine.sampler, make_setup(engine.form, self.model._priors, plan))

    def basis(self) -> np.ndarray:
        loadings = [group.loadings for group in self.model._form.groups if group.loadings is not None]
        return np.concatenate([np.empty(0), *map(fingerprint, loadings)])

    def present(self, run: Run) -> Run:
        for group in self.model._form.groups:
            if group.loadings is not None:
                run = expand_draws(run, f"u_{group.factor.name}", group.loadings)
        return replace(run, variables=self.shown())

    def posterior(self, run: Run) -> MixedPosterior:
        return MixedPosterior(run, self)


def _group_variables(group: Group, by_id: bool) -> list[Variable]:
    """A relation's ids may be more than the effects in the equations."""
    factor, k = group.factor, len(group.factor.columns)
    n_levels = len(group.loadings) if by_id and group.loadings is not None else factor.n_levels
    term = np.repeat(np.arange(len(factor.blocks)), factor.blocks)
    independent = term[:, None] != term
    return [
        Variable(f"sd_{factor.name}", (k,), [factor.columns]),
        Variable(f"corr_{factor.name}", (k, k), [factor.columns] * 2, matrix="correlation", constant=independent),
        Variable(f"u_{factor.name}", (n_levels, k), lambda: [factor.levels, factor.columns], latent=True),
    ]
