"""The result of `MixedModel.sample`."""

from itertools import product
from typing import Any

import numpy as np

from hbcore._checks import RngLike, as_generator
from hbcore._report import Report
from hbcore._runtime import require_memory
from hbcore.mcmc import Posterior, Run
from hbcore.mixed import prediction
from hbcore.mixed.engine import Engine
from hbcore.mixed.summaries import describe_data

_BATCH_VALUES = 2**18


class MixedPosterior(Posterior):
    """Holds `beta`, `sigma` or `dispersion`, and for each factor `sd_<group>`, `corr_<group>` and `u_<group>`."""

    def __init__(self, run: Run, engine: Engine, priors: dict[str, str]) -> None:
        super().__init__(run)
        self._engine, self._form = engine, engine.form
        self.priors = dict(priors)

    def predict(self, data: Any = None, *, groups: bool = True) -> np.ndarray:
        """The posterior mean of each row of `data`, by default the training table. See `MixedFit.predict`."""
        rows = prediction.encode(self._form, data, groups)
        names = [f"u_{factor.name}" for factor in rows.factors]
        family = self._engine.family
        if family.link == "identity":
            return prediction.align(
                rows, prediction.linear_predictor(rows, self.mean("beta"), [*map(self.mean, names)])
            )
        beta = self["beta"][:, :: self.thinning(names[0]) if names else 1]
        total, batch = np.zeros(len(rows.X)), max(_BATCH_VALUES // max(len(rows.X), 1), 1)
        for chain, start in product(range(len(beta)), range(0, beta.shape[1], batch)):
            part = np.s_[chain, start : start + batch]
            eta = prediction.linear_predictor(rows, beta[part], [self[name][part] for name in names])
            total += family.mean(eta).sum(axis=0)
        return prediction.align(rows, total / (beta.shape[0] * beta.shape[1]))

    def overall_effects(self, data: Any = None, *, groups: bool = True, rng: RngLike = None) -> np.ndarray:
        """Draws of X beta + Z u, shaped (chain, draw, row), for the draws at which u was kept.

        Each row of an unseen level gets a new effect from that factor's distribution, drawn with `rng`.
        """
        generator, rows = as_generator(rng), prediction.encode(self._form, data, groups)
        kept = np.s_[:, :: self.thinning(f"u_{rows.factors[0].name}") if rows.factors else 1]
        beta = self["beta"][kept]
        count = beta.shape[0] * beta.shape[1]
        require_memory(24 * count * rows.n_input, f"{count:,} draws of {rows.n_input:,} rows", "pass fewer rows")
        total = prediction.linear_predictor(rows, beta, [self[f"u_{factor.name}"] for factor in rows.factors])
        for factor in rows.factors:
            if (unseen := factor.codes < 0).any():
                sd, Z = self[f"sd_{factor.name}"][kept], factor.Z[unseen]
                covariance = sd[..., None] * self[f"corr_{factor.name}"][kept] * sd[..., None, :]
                variance = np.tensordot(covariance, Z.T[:, None] * Z.T, axes=2)
                total[..., unseen] += np.sqrt(np.maximum(variance, 0)) * generator.standard_normal(variance.shape)
        return prediction.align(rows, total)

    def _header(self) -> Report:
        report = describe_data(self._engine, f"Posterior of a {self._engine.title}").heading("Priors")
        width = max(map(len, self.priors))
        for name, description in self.priors.items():
            report.line(f" {name:{width}} ~ {description}")
        return report
