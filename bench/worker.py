"""Times one Python job in a process of its own: `python -m bench.worker REQUEST RESULT`. See also worker.R."""

import ctypes
import gc
import importlib.util
import json
import pkgutil
import re
import sys
import time
from pathlib import Path

STATUS = Path("/proc/self/status")


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", STATUS.read_text())[1])


def start_memory_gauge():
    """A function that gives the peak memory added from now on, on Linux; elsewhere it gives None."""
    if not STATUS.exists():
        return lambda: None
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or the job would reuse, unseen, what reading the data freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    return lambda: resident_bytes("VmHWM") - before


def prepare(request, inputs):
    data = None
    if inputs["data"]:
        import pandas as pd

        data = pd.read_csv(inputs["data"], float_precision="round_trip")
    return pkgutil.resolve_name(request["prepare"])(data, **inputs["arguments"])


def measure(request):
    if missing := [package for package in request["requires"] if importlib.util.find_spec(package) is None]:
        return {"missing": missing[0]}
    if request["warm_up"]:
        prepare(request, request["warm_up"])[0]()
    run, figures = prepare(request, request["inputs"])
    gc.collect()
    added_memory = start_memory_gauge()
    times = []
    while not times or (sum(times) < request["repeat_for"] and len(times) < request["most_repeats"]):
        result = None  # freed outside the timing
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            memory = added_memory()
    return {"seconds": min(times), "memory": memory, "repeats": len(times), "figures": figures(result)}


if __name__ == "__main__":
    request_path, result_path = map(Path, sys.argv[1:])
    outcome = measure(json.loads(request_path.read_text()))
    result_path.write_text(json.dumps(outcome, default=lambda array: array.tolist()))
