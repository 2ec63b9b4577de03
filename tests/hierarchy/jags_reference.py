"""Writes jags_reference.json from long JAGS runs: `python -m tests.hierarchy.jags_reference`."""

import json
from pathlib import Path

import numpy as np

import hbcore as hb
from bench.runner import Runner
from bench.suites.hierarchies import hierarchy_case

if __name__ == "__main__":
    found = {}
    for name, count in {"growth": 100_000, "logistic": 80_000, "mixture": 40_000}.items():
        case = hierarchy_case(name, jags_draws=count)
        draws = np.array(Runner(rscripts=["Rscript"], repeat_for=0).run(case, case.jobs[1:])["JAGS"].figures["draws"])
        found[name] = {"mean": draws.mean(axis=(0, 1)).tolist(), "error": hb.mcse(draws).tolist()}
    Path(__file__).with_suffix(".json").write_text(json.dumps(found, indent=1) + "\n")
