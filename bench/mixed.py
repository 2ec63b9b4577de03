"""How mixed-model fits and posteriors become cases, and how they are scored."""

import numpy as np

import hbcore as hb
from bench.case import Case
from bench.peers import gpboost, lme4, lme_python, mixedlm, ours
from bench.problems import WARM_UP
from hbcore._runtime import available_cores


def by_time_and_likelihood(result, ours):
    """A peer's log-likelihood is shown less hbcore's under the same criterion: above zero, the peer did better."""
    criterion = "reml" if "reml" in result.figures else "ml"
    loglik = result.figures[criterion]
    if loglik is None:
        words = "no log-likelihood"
    elif ours is None or ours is result or criterion not in ours.figures:
        words = f"{criterion.upper()} {loglik:.4f}"
    else:
        words = f"{criterion.upper()} gap {loglik - ours.figures[criterion]:+.1e}"
    return result.seconds, words + ("" if result.figures.get("converged", True) else ", NOT CONVERGED")


def by_effective_draws(result, ours):
    """The cost of one effective draw of the worst quantity in `figures["draws"]`, shaped (chain, draw, quantity).

    A program that ran one chain on one core is credited with the cores that four chains could use.
    """
    draws = np.array(result.figures["draws"], float)
    found = hb.diagnose(draws)
    ess = found.ess_bulk.min()
    copies = min(available_cores(), 4) if len(draws) == 1 else 1
    rate = copies * ess / result.seconds
    note = f"rate x{copies}" if len(draws) == 1 else f"R-hat {found.r_hat.max():.3f}"
    return 1 / rate, f"{rate:,.1f} ESS/s (worst ESS {ess:,.0f}, {note})"


def fit_case(name, problem, peers=None, **options):
    """A fit beside `peers`, by default all that can express the model."""
    if peers is None:
        peers = [lme4.FIT, lme_python.FIT, mixedlm.FIT, *gpboost.fits_for(**problem.parts)]
    jobs = [ours.FIT, *peers]
    return Case(name, problem.inputs(), jobs, score=by_time_and_likelihood, warm_up=WARM_UP.inputs(), **options)


def posterior_case(name, problem, peers=(), **options):
    jobs = [ours.SAMPLE, *peers]
    return Case(name, problem.inputs(), jobs, score=by_effective_draws, warm_up=WARM_UP.inputs(), **options)
