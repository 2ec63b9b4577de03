"""From a model and its priors to the chain loop."""

from functools import partial
from typing import Any

import numpy as np

from hbcore._native.gaussian_sampler import GaussianSampler, Setup
from hbcore.mcmc import Variable, run_chains
from hbcore.mixed.blocks import plan_blocks
from hbcore.mixed.posterior import MixedPosterior
from hbcore.mixed.priors import Priors
from hbcore.mixed.standard import Group, Response, StandardForm


def sample_gaussian(form: StandardForm, response: Response, priors: Priors, **settings: Any) -> MixedPosterior:
    to_user = [group.to_user for group in form.by_size] + [form.fixed.to_user]
    setup = Setup(
        plan_blocks(form),
        response.right_side,
        response.total_squares,
        priors.terms,
        priors.sigma,
        priors.fixed_precision,
        priors.fixed_side,
        [response.scale * matrix for matrix in to_user],
        form.fixed.to_user @ response.origin,
    )
    variables = [Variable("beta", (form.p,), [form.fixed_names])] + [Variable("sigma")] * (not form.known_scale)
    variables += [variable for group in form.groups for variable in _group_variables(group)]
    return run_chains(
        partial(GaussianSampler, setup, [group.index for group in form.groups]),
        variables,
        result=partial(MixedPosterior, form=form, priors=priors.descriptions),
        **settings,
    )


def _group_variables(group: Group) -> list[Variable]:
    factor, k = group.factor, len(group.factor.columns)
    term = np.repeat(np.arange(len(factor.blocks)), factor.blocks)
    independent = term[:, None] != term
    return [
        Variable(f"sd_{factor.name}", (k,), [factor.columns]),
        Variable(f"corr_{factor.name}", (k, k), [factor.columns] * 2, matrix="correlation", constant=independent),
        Variable(f"u_{factor.name}", (factor.n_levels, k), lambda: [factor.levels, factor.columns], latent=True),
    ]
