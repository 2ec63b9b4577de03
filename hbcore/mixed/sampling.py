"""From a model and its priors to the chain loop."""

from functools import partial
from typing import Any

import numpy as np

from hbcore._checks import as_real
from hbcore._native.iterative import IterativeLayout
from hbcore._native.layout import Layout
from hbcore._native.mixed_sampler import Setup
from hbcore.mcmc import Variable, run_chains
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.form.blocks import plan_blocks
from hbcore.mixed.form.standard import Group, StandardForm
from hbcore.mixed.posterior import MixedPosterior
from hbcore.mixed.priors.stated import Priors


def make_setup(form: StandardForm, priors: Priors, plan: list[tuple[Layout, int, int]]) -> Setup:
    units = priors.units
    to_user = [units.scale * part for part in [*(group.to_user for group in form.by_size), form.fixed.to_user]]
    return Setup(plan, priors, to_user, form.fixed.to_user @ units.origin, [group.index for group in form.groups])


def sample(engine: Engine, priors: Priors, **settings: Any) -> MixedPosterior:
    form, units = engine.form, priors.units
    engine.before_sampling()
    plan = plan_blocks(form, engine.constant_weights)
    setup, solver = make_setup(form, priors, plan), "iterative" if isinstance(plan[0][0], IterativeLayout) else "direct"
    variables = [Variable("beta", (len(form.fixed_names),), [form.fixed_names])]
    variables += [] if units.scalar is None else [Variable(units.scalar.name)]
    variables += engine.variables()
    variables += [variable for group in form.groups for variable in _group_variables(group)]
    if loaded := [(group.factor, len(group.loadings)) for group in form.groups if group.loadings is not None]:
        drawn = form.fixed_equations.start  # but the effects of the ids are what is kept
        kept = drawn + sum((n_ids - factor.n_levels) * len(factor.columns) for factor, n_ids in loaded)
        settings["latent_memory"] = as_real("latent_memory", settings["latent_memory"], above=0) * drawn / kept
    if engine.tails:
        from hbcore.mixed.engines.robust import sample_with_tails

        return sample_with_tails(engine, setup, priors, variables, **settings)
    result = partial(MixedPosterior, engine=engine, priors=priors, solver=solver)
    return run_chains(partial(engine.sampler, setup), variables, result=result, **settings)


def _group_variables(group: Group) -> list[Variable]:
    factor, k = group.factor, len(group.factor.columns)
    term = np.repeat(np.arange(len(factor.blocks)), factor.blocks)
    independent = term[:, None] != term
    return [
        Variable(f"sd_{factor.name}", (k,), [factor.columns]),
        Variable(f"corr_{factor.name}", (k, k), [factor.columns] * 2, matrix="correlation", constant=independent),
        Variable(f"u_{factor.name}", (factor.n_levels, k), lambda: [factor.levels, factor.columns], latent=True),
    ]
