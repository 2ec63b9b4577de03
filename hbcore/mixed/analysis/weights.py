"""The weights that heavy-tailed distributions give to rows and levels, as fits and posteriors report them."""

from typing import TYPE_CHECKING

import numpy as np

from hbcore.mixed.fitting.likelihood import Weights
from hbcore.mixed.form.standard import StandardForm

if TYPE_CHECKING:
    import pandas as pd


class Weighted:
    _form: StandardForm
    _weights: Weights

    @property
    def row_weights(self) -> np.ndarray:
        """For each row of the table, the posterior mean of 1 / w, where w multiplies its variance; NaN if unused.

        An outlier's is small, and under Gaussian errors all are one. For the Laplace distribution it is 1 / the mean of
        w.
        """
        design = self._form.design
        weights = np.full(design.n_input, np.nan)
        weights[slice(None) if design.rows is None else design.rows] = self._weights.get(None, 1.0)
        return weights

    @property
    def level_weights(self) -> dict[str, "pd.Series"]:
        """The same for the levels of each grouping factor."""
        import pandas as pd

        factors = [group.factor for group in self._form.groups]
        return {f.name: pd.Series(self._weights.get(f.name, 1.0), f.levels, name="weight", copy=True) for f in factors}
