"""Small classic data sets and a simulated dairy population, for examples."""

from importlib.resources import files
from typing import Any

from .herd import Herd, simulate_herd

__all__ = ["Herd", "eight_schools", "simulate_herd", "sleepstudy"]


def sleepstudy() -> Any:
    """Mean reaction time in ms (`Reaction`) of 18 people (`Subject`) on ten `Days` of a sleep restriction study.

    Belenky et al. (2003), Patterns of performance degradation and restoration during sleep restriction and subsequent
    recovery: a sleep dose-response study, Journal of Sleep Research 12, 1-12. As distributed with the R package lme4.
    """
    return _read("sleepstudy")


def eight_schools() -> Any:
    """The estimated effect `y` of coaching on SAT scores in each `school`, with its standard error `se`.

    Rubin (1981), Estimation in parallel randomized experiments, Journal of Educational Statistics 6, 377-401.
    Rounded as in Gelman et al., Bayesian Data Analysis.
    """
    return _read("eight_schools")


def _read(name: str) -> Any:
    import pandas as pd

    with (files(__name__) / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)
