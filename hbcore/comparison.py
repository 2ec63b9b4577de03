"""The comparison of several models of the same data."""

from typing import TYPE_CHECKING, Any

from hbcore.mixed.fit import MixedFit
from hbcore.mixed.posterior import MixedPosterior

if TYPE_CHECKING:
    import pandas as pd


def compare(*results: Any, **named: Any) -> "pd.DataFrame":
    """Compare fits by AIC, BIC and likelihood-ratio tests, or posteriors by ArviZ's leave-one-out estimates.

    Rows are labelled by keyword, or else by formula. REML fits that differ in their fixed effects are refitted by ML.
    Models of different rows are refused.
    """
    from hbcore.mixed.analysis.comparison import compare_posteriors
    from hbcore.mixed.inference.comparison import compare_fits

    everything = [*results, *named.values()]
    are_fits = all(isinstance(result, MixedFit) for result in everything)
    if len(everything) < 2 or not (are_fits or all(isinstance(result, MixedPosterior) for result in everything)):
        raise TypeError("compare takes two or more fits, or two or more posteriors, of mixed models")
    labels = [result._form.design.formula for result in results] + list(named)
    if len(set(labels)) < len(labels):
        labels = [f"{place + 1}: {label}" for place, label in enumerate(labels)]
    return (compare_fits if are_fits else compare_posteriors)(dict(zip(labels, everything, strict=True)))
