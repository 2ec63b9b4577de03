"""Runs each job of a case in its own process, and sets the results side by side."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.case import OURS, Case, Inputs, Job, Result, Target
from hbcore._report import Report, format_number
from hbcore._runtime import format_bytes

ROOT = Path(__file__).parent.parent
MOST_REPEATS = 1000


@dataclass(frozen=True)
class Runner:
    pythons: Sequence[str] = (sys.executable,)
    rscripts: Sequence[str] = ()
    time_limit: float = 600
    repeat_for: float = 2

    def run(self, case: Case, jobs: Sequence[Job]) -> dict[str, Result | str]:
        """Each job's result, or the reason that there is none."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            return {job.name: self._run_job(case, job, folder) for job in jobs}

    def _run_job(self, case: Case, job: Job, folder: Path) -> Result | str:
        if isinstance(job.prepare, str):
            prepare, commands = job.prepare, [[rscript, ROOT / "bench" / "worker.R"] for rscript in self.rscripts]
        else:
            prepare = f"{job.prepare.__module__}:{job.prepare.__qualname__}"
            commands = [[python, "-m", "bench.worker"] for python in self.pythons]
        inputs = job.inputs or case.inputs
        request = {
            "prepare": prepare,
            "requires": list(job.requires),
            "inputs": _hand_over(inputs, job, folder),
            "warm_up": _hand_over(case.warm_up or inputs, job, folder) if job.warm_up else None,
            "repeat_for": self.repeat_for,
            "most_repeats": MOST_REPEATS,
        }
        paths = [folder / "request.json", folder / "result.json"]
        paths[0].write_text(json.dumps(request))
        missing = "Rscript"
        for command in commands:
            paths[1].unlink(missing_ok=True)
            try:
                done = subprocess.run([*command, *paths], cwd=ROOT, capture_output=True, timeout=self.time_limit)
            except subprocess.TimeoutExpired:
                return f"stopped after {self.time_limit:g} s"
            if done.returncode:
                last_words = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
                return f"failed with status {done.returncode}: {' '.join(map(str.strip, last_words))}"
            outcome = json.loads(paths[1].read_text())
            if "missing" not in outcome:
                return Result(**outcome)
            missing = outcome["missing"]
        return f"not installed ({missing})"


def _hand_over(inputs: Inputs, job: Job, folder: Path) -> dict[str, object]:
    """Every program reads the same CSV file, written once a case."""
    path = folder / f"{id(inputs)}.csv"
    if inputs.data and not path.exists():
        import pyarrow as pa
        import pyarrow.csv

        pyarrow.csv.write_csv(pa.Table.from_pandas(inputs.data(), preserve_index=False), path)
    return {"data": str(path) if inputs.data else None, "arguments": inputs.arguments | job.arguments}


def compare(title: str, case: Case, outcomes: dict[str, Result | str]) -> Report:
    """A table of the jobs that finished, a line for each that did not, and a verdict on each target."""
    results = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Result)}
    ours = results.get(OURS)
    scores = {name: case.score(result, ours) for name, result in results.items()}
    ratios = {name: cost / scores[OURS][0] for name, (cost, _) in scores.items() if ours and name != OURS}
    report = Report().heading(title)
    if results:
        report.table(
            {
                "": results,
                "time, ms": [format_number(1000 * result.seconds, digits=3) for result in results.values()],
                "peak MB": [None if r.memory is None else f"{r.memory / 1e6:.1f}" for r in results.values()],
                "ratio": [format_number(ratios[name], digits=3) if name in ratios else None for name in results],
                "accuracy": [words for _, words in scores.values()],
            }
        )
    for name, outcome in outcomes.items():
        if name not in results:
            report.line(f" {name}: {outcome}")
    absent = [job.name for job in case.jobs if job.name not in results]
    for target in case.targets:
        report.line(f" target: {_verdict(target, ratios, absent)}")
    if case.memory_target and ours and ours.memory is not None:
        verdict = "met" if ours.memory < case.memory_target else "MISSED"
        report.line(f" target: under {format_bytes(case.memory_target)}: {verdict}")
    return report


def _verdict(target: Target, ratios: dict[str, float], absent: list[str]) -> str:
    goal = f"at {'most' if target.at_most else 'least'} {target.ratio:g}x for {target.over or 'the fastest peer'}"
    peer = target.over or min(ratios, key=ratios.__getitem__, default=None)
    if peer not in ratios:
        return f"{goal}: not measured"
    met = ratios[peer] <= target.ratio if target.at_most else ratios[peer] >= target.ratio
    caveat = f" (without {', '.join(absent)})" if absent and target.over is None else ""
    return f"{goal}: {'met' if met else 'MISSED'} at {format_number(ratios[peer], digits=3)}x{caveat}"
