"""Time every public call on a small and a large input. A ratio is the baseline's time over hbcore's."""

import argparse
import contextlib
import inspect
import re
import tempfile
import time
import warnings

import numpy as np
import pandas as pd
import scipy

import hbcore as hb
from bench.calls import Fresh, distributions, mixed, models, options, series
from bench.worker import start_memory_gauge
from hbcore._report import format_number

_LINE = "{:>9} {:>8} {:>7}  {}"

TOPICS = {
    name: topic
    for module in (mixed, options, series, distributions, models)
    for name, topic in inspect.getmembers(module, inspect.isfunction)
    if topic.__module__ == module.__name__ and not name.startswith("_")
}


def measure(expression, variables, repeat_for, clock):
    """The best time, and the peak memory that the first call adds. A call that was repeated was also warmed up."""
    code, times = compile(expression, expression, "eval"), []
    fresh = {name: x for name in code.co_names if isinstance(x := variables.get(name), Fresh)}
    scope, deadline = dict(variables), 0
    while len(times) < 1 or (len(times) < 2 and times[0] < 1) or time.perf_counter() < deadline:
        scope |= {name: x.make() for name, x in fresh.items()}
        gauge = None if times else start_memory_gauge()
        start = clock()
        eval(code, scope)
        times.append(clock() - start)
        if gauge:
            memory, deadline = gauge(), time.perf_counter() + repeat_for
    return min(times), memory


def survey(topic, large, pattern="", repeat_for=0.02, clock=time.perf_counter):
    variables, table = topic(large)
    variables |= {"hb": hb, "np": np, "pd": pd, "scipy": scipy}
    for row in table:
        call, baseline = (row, None) if isinstance(row, str) else row
        if re.search(pattern, call):
            seconds, memory = measure(call, variables, repeat_for, clock)
            ratio = baseline and measure(baseline, variables, repeat_for, clock)[0] / seconds
            shown = format_number(1000 * seconds, digits=3), f"{memory / 1e6:.0f}" if memory else ""
            yield _LINE.format(*shown, format_number(ratio, digits=2) if ratio else "", call)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m bench.calls", description=__doc__)
    parser.add_argument("--topic", nargs="+", choices=TOPICS, default=list(TOPICS))
    parser.add_argument("--size", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--call", default="", metavar="PATTERN", help="only the calls that match")
    parser.add_argument("--cpu", action="store_true", help="count this process's CPU time, as on a busy machine")
    chosen = parser.parse_args(argv)
    clock = time.process_time if chosen.cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warnings.catch_warnings(action="ignore"):
        for name in chosen.topic:
            for size in chosen.size:
                print(f"\n== {name}, {size}. {TOPICS[name].__doc__}")
                print(_LINE.format("ms", "peak MB", "ratio", "call"))
                for line in survey(TOPICS[name], size == "large", chosen.call, clock=clock):
                    print(line, flush=True)


if __name__ == "__main__":
    main()
