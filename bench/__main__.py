"""Time hbcore beside the other programs that are installed. A ratio is the other program's cost over hbcore's."""

import argparse
import importlib
import os
import pkgutil
import platform
import shutil
import sys

import hbcore
from bench import suites
from bench.case import OURS, Case, Job
from bench.runner import Runner, compare
from hbcore._checks import hint
from hbcore._runtime import available_cores


def load_suites():
    return {
        module.name: importlib.import_module(f"{suites.__name__}.{module.name}")
        for module in pkgutil.iter_modules(suites.__path__)
    }


def parse_options(modules, argv):
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the short cases, in about a minute")
    parser.add_argument("--list", action="store_true", help="show what would run")
    many = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--suite", metavar="NAME", help=", ".join(modules), **many)
    parser.add_argument("--case", metavar="NAME", **many)
    parser.add_argument("--peer", metavar="NAME", help=f"{OURS} always runs; name it to run it alone", **many)
    parser.add_argument("--time-limit", type=float, default=600, metavar="SECONDS", help="for each job's process (600)")
    parser.add_argument("--python", metavar="PATH", help="other Pythons with peers; or HBCORE_BENCH_PYTHON", **many)
    parser.add_argument("--rscript", metavar="PATH", help="tried before PATH's; or HBCORE_BENCH_RSCRIPT", **many)
    options = parser.parse_args(argv)

    cases = [case for module in modules.values() for case in module.CASES]
    known = {"suite": modules, "case": {c.name for c in cases}, "peer": {job.name for c in cases for job in c.jobs}}
    for kind, names in known.items():
        for name in getattr(options, kind):
            if name not in names:
                parser.error(f"there is no {kind} {name!r}{hint(name, names)}")
    for kind in ("python", "rscript"):
        given = getattr(options, kind) + os.environ.get(f"HBCORE_BENCH_{kind.upper()}", "").split(os.pathsep)
        found = [shutil.which(path) or parser.error(f"cannot run {path}") for path in given if path]
        setattr(options, kind, list(map(os.path.abspath, found)))
    return options


def choose_jobs(case: Case, options) -> list[Job]:
    if (options.case and case.name not in options.case) or (options.quick and not case.quick):
        return []
    peers = options.peer or (case.quick if options.quick and case.quick is not True else None)
    return [job for job in case.jobs if peers is None or job.name in (OURS, *peers)]


def main(argv=None):
    modules = load_suites()
    options = parse_options(modules, argv)
    runner = Runner(
        pythons=[sys.executable, *options.python],
        rscripts=[*options.rscript, *filter(None, [shutil.which("Rscript")])],
        time_limit=options.time_limit,
        repeat_for=0.3 if options.quick else 2,
    )
    machine = f"{available_cores()} {platform.machine()} cores"
    print(f"hbcore {hbcore.__version__}, Python {platform.python_version()}, {machine}")
    failed = False
    for suite in options.suite or modules:
        chosen = [(case, jobs) for case in modules[suite].CASES if (jobs := choose_jobs(case, options))]
        if chosen:
            print(f"\n== {suite}. {modules[suite].__doc__}", flush=True)
        for case, jobs in chosen:
            if options.list:
                print(f"{case.name}: {', '.join(job.name for job in jobs)}")
                continue
            outcomes = runner.run(case, jobs)
            print(f"\n{compare(case.name, case, outcomes)}", flush=True)
            failed |= isinstance(outcomes[OURS], str)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
