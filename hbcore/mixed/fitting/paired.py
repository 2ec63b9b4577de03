"""Log-likelihoods of several fits, some of them iterative, whose differences have negligible numerical errors."""

import zlib
from collections.abc import Sequence
from copy import copy

import numpy as np

from hbcore._native.linalg.pcg import N_LANES
from hbcore._native.mme.iterative import TOLERANCE, IterativeLayout
from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.iterative import Aliases, log_forms
from hbcore.mixed.form.solvers import factored_if_cheap, lay_out_iteratively
from hbcore.mixed.form.standard import StandardForm

_ACCURACY = 0.025  # the numerical error of a difference to aim for, as a share of its statistical one
_TOLERABLE = 0.1
_FEWEST_PROBES, _MOST_PROBES = 32, 4096


def with_comparable_logliks(estimates: Sequence[Estimate]) -> list[Estimate]:
    """The same estimates, but for the `loglik` of the iterative ones.

    That is exact if one factorisation is affordable. The rest share probes, as many as their differences need.
    """
    found, probed = [copy(estimate) for estimate in estimates], []
    for estimate in found:
        if estimate.solver.name == "iterative":
            if (exact := _exact_loglik(estimate)) is None:
                probed.append(estimate)
            else:
                estimate.loglik = exact
    if probed:
        _probe_together(probed, [estimate for estimate in found if estimate not in probed])
    return found


def _exact_loglik(estimate: Estimate) -> float | None:
    if (layout := factored_if_cheap(estimate.form)) is None:
        return None
    objective = estimate.likelihood.new_objective(layout)
    value = run_job(lambda: objective.settle(estimate.point), objective.cancel, layout.cost)
    return value + estimate.likelihood.constant


def _probe_together(probed: list[Estimate], exact: list[Estimate]) -> None:
    """Set the `loglik` of those `probed`. The probes' known errors on the `exact` ones are control variates."""
    controls = [estimate for estimate in exact if _can_iterate(estimate)]
    members = [(each, _iterative_layout(each), _aliases(each.form)) for each in (*probed, *controls)]
    samples = np.empty((0, len(members)))
    while True:
        probes = range(len(samples), max(2 * len(samples), _FEWEST_PROBES))
        samples = np.r_[samples, np.column_stack([_sample_loglik(*member, probes) for member in members])]
        own, misses = samples[:, : len(probed)], samples[:, len(probed) :] - [each.loglik for each in controls]
        misses = misses[:, misses.std(axis=0) > 1e-4]  # the preconditioner of the others is exact
        own = own - misses @ np.linalg.lstsq(misses - misses.mean(axis=0), own - own.mean(axis=0), rcond=1e-3)[0]
        error = _worst_error(np.c_[own, np.tile([each.loglik for each in exact], (len(own), 1))])
        if error <= _ACCURACY or len(samples) >= _MOST_PROBES:
            break
    if error > _TOLERABLE:
        warn(
            f"The differences of these log-likelihoods have numerical errors of up to {error:.2g} of their statistical "
            "ones; if that matters, use solver='direct'.",
            ConvergenceWarning,
        )
    for estimate, loglik in zip(probed, own.mean(axis=0).tolist(), strict=True):
        estimate.loglik = loglik


def _worst_error(samples: np.ndarray) -> float:
    """Over all pairs of columns. A difference d, half a noncentral chi-squared, has a variance of about 1/2 + 2 d."""
    differences = samples[:, :, None] - samples[:, None]
    statistical = 0.5 + 2 * np.abs(differences.mean(axis=0))
    return float(np.sqrt(differences.var(axis=0, ddof=1) / len(samples) / statistical).max())


def _can_iterate(estimate: Estimate) -> bool:
    return (
        estimate.likelihood.is_plain
        and bool(estimate.form.groups)
        and all(group.loadings is None for group in estimate.form.groups)
    )


def _iterative_layout(estimate: Estimate) -> IterativeLayout:
    layout = estimate.form.layout
    return layout if isinstance(layout, IterativeLayout) else lay_out_iteratively(estimate.form)


def _aliases(form: StandardForm) -> Aliases:
    """Know each factor by how it groups the rows, so that neither its name nor its labels matter."""
    found: dict[str, tuple[str, np.ndarray]] = {}
    for factor in [group.factor for group in form.by_size if group.factor.is_plain]:
        first_rows = np.full(factor.n_levels, len(factor.codes))
        np.minimum.at(first_rows, factor.codes, np.arange(len(factor.codes)))
        name = str(zlib.crc32(first_rows[factor.codes].tobytes()))
        if name not in [taken for taken, _ in found.values()]:  # two factors of one model need independent probes
            found[factor.name] = name, first_rows.argsort()
    return found


def _sample_loglik(estimate: Estimate, layout: IterativeLayout, aliases: Aliases, probes: range) -> np.ndarray:
    objective = estimate.likelihood.new_objective(layout)
    objective.equations.use_probes(N_LANES, TOLERANCE)
    estimate.solver.prepared(objective)

    def job() -> np.ndarray:
        value = objective.settle(estimate.point) + objective.equations.excess / 2
        return value - log_forms(estimate.form, layout.order, objective, probes, aliases) / 2

    return run_job(job, objective.cancel, layout.cost) + estimate.likelihood.constant
