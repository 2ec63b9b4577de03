"""lme4 as the judge of a fit: its own maximum, its likelihood at our estimate, and its search onwards from there."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

SLACK = 1e-4


class Job(NamedTuple):
    """A model as both programs state it. The table's column `.weight`, if it has one, holds the weights."""

    formula: str
    table: pd.DataFrame
    family: str = "gaussian"
    link: str | None = None
    method: str | None = None


class Verdict(NamedTuple):
    """Three log-likelihoods from lme4, each NaN if it failed."""

    own: float
    at_ours: float
    onwards: float

    def fault(self, fit) -> str | None:
        if self.own > fit.loglik + SLACK:
            return f"lme4 is higher by {self.own - fit.loglik:.2g}"
        if fit.converged and abs(self.at_ours - fit.loglik) > SLACK + 1e-8 * abs(fit.loglik):  # glmer's precision
            return f"lme4's likelihood at our estimate differs from ours by {self.at_ours - fit.loglik:.2g}"
        if not fit.converged and abs(self.at_ours - fit.loglik) < 1e-6 and self.onwards < fit.loglik + 1e-6:
            return "not converged, but lme4 cannot climb from there"
        if fit.converged and self.onwards > fit.loglik + SLACK:
            return f"converged, but lme4 climbs {self.onwards - fit.loglik:.2g} from there"
        return None


def _stated(job: Job, fit) -> dict:
    names = {"formula": job.formula, "family": job.family, "method": fit.method}
    return names | {
        "link": job.link or ("logit" if job.family == "binomial" else "log"),
        "dispersion": fit.family_parameters.get("dispersion", 0),
        "fixed": {"names": list(fit.fixed.index), "values": list(fit.fixed), "se": list(fit.se.fillna(1).clip(0, 1e9))},
        "cov": {
            group: {"names": list(cov.index), "values": (cov.to_numpy() / fit.sigma**2).tolist()}
            for group, cov in fit.cov.items()
        },
    }


def verdicts(jobs: list[Job], fits: list) -> list[Verdict]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "jobs.json").write_text(json.dumps([_stated(*pair) for pair in zip(jobs, fits, strict=True)]))
        for index, job in enumerate(jobs):
            job.table.to_csv(folder / f"{index}.csv", index=False, na_rep="NA")
        rscript = os.environ.get("HBCORE_BENCH_RSCRIPT", "Rscript").split(os.pathsep)[0]
        command = [rscript, Path(__file__).with_suffix(".R"), folder]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [Verdict(*row) for row in np.array(printed.split(), float).reshape(len(jobs), 3)]
