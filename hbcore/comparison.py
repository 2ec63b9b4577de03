"""The comparison of several models of the same data."""

from typing import TYPE_CHECKING, Any

from hbcore.mixed.fit import MixedFit

if TYPE_CHECKING:
    import pandas as pd


def compare(*results: Any, **named: Any) -> "pd.DataFrame":
    """Compare fits by AIC, BIC and likelihood-ratio tests. Rows are labelled by keyword, or else by formula.

    REML fits that differ in their fixed effects are refitted by ML. Fits to different rows are refused.
    """
    from hbcore.mixed.inference.comparison import compare_fits

    everything = [*results, *named.values()]
    if len(everything) < 2 or not all(isinstance(result, MixedFit) for result in everything):
        raise TypeError("compare takes two or more fits")
    labels = [result._form.design.formula for result in results] + list(named)
    if len(set(labels)) < len(labels):
        labels = [f"{place + 1}: {label}" for place, label in enumerate(labels)]
    return compare_fits(dict(zip(labels, everything, strict=True)))
