import _thread
import sys
import threading

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info

import hbcore as hb
from hbcore import _runtime
from hbcore._runtime import require_memory, run_interruptibly, run_on_threads, single_blas_thread


def blas_threads():
    return {library["num_threads"] for library in _runtime._blas_libraries().info()}


def test_the_controller_covers_every_loaded_blas():
    covered = {library["filepath"] for library in _runtime._blas_libraries().info()}
    assert covered == {library["filepath"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_the_blas_limit_lasts_until_the_last_holder_leaves():
    libraries = _runtime._blas_libraries().lib_controllers
    if not libraries or any(map(_runtime._limit_is_per_thread, libraries)):
        pytest.skip("this BLAS has no limit for the whole process")
    entered, release = threading.Event(), threading.Event()

    def hold():
        with single_blas_thread():
            entered.set()
            release.wait(10)

    other = threading.Thread(target=hold)
    original = max(blas_threads())
    _runtime._set_blas_threads((library, 2) for library in libraries)
    try:
        with single_blas_thread():
            with single_blas_thread():
                other.start()
                entered.wait(10)
            assert blas_threads() == {1}
        assert blas_threads() == {1}
        release.set()
        other.join()
        assert blas_threads() == {2}
    finally:
        _runtime._set_blas_threads((library, original) for library in libraries)


def test_a_factor_too_large_is_refused_before_it_is_made(monkeypatch):
    monkeypatch.setattr(_runtime, "available_memory", lambda: 10**7)
    a, b = np.random.default_rng(0).integers(4000, size=(2, 80_000))
    with pytest.raises(MemoryError, match=r"would take .* MB .* available; \w+"):
        hb.MixedModel("y ~ (1 | a) + (1 | b)", {"y": np.cos(a + b), "a": a, "b": b}, solver="direct").fit()


def test_a_request_too_large_is_refused_with_its_size_and_the_way_out():
    require_memory(4e7, "the factor", "use fewer levels")
    with pytest.raises(ValueError, match=r"the factor would take 8 PB .* available; use fewer levels") as caught:
        require_memory(8e15, "the factor", "use fewer levels")
    assert isinstance(caught.value, MemoryError)


@pytest.mark.parametrize(
    ("membership", "mount", "limited"),
    [
        ("0::/jobs/7/step", "/ {} rw - cgroup2 cgroup2 rw", "jobs/7/step"),
        ("0::/jobs/7/step", "/ {} rw shared:4 - cgroup2 cgroup2 rw", "jobs"),
        ("0::/", "/ {} rw - cgroup2 cgroup2 rw", "."),
        ("5:cpu:/other\n4:memory:/jobs/7/step\n0::/", "/ {} rw - cgroup cgroup rw,memory", "jobs/7"),
        ("4:cpu,memory:/docker/a1/jobs", "/docker/a1 {} rw - cgroup cgroup rw,cpu,memory", "jobs"),
        ("4:memory:/hidden", "/docker/a1 {} rw - cgroup cgroup rw,memory", "."),
    ],
)
def test_the_tightest_control_group_counts(tmp_path, monkeypatch, membership, mount, limited):
    tree, is_v2 = tmp_path / "tree", "cgroup2" in mount
    limit, usage = ("memory.max", "memory.current") if is_v2 else ("memory.limit_in_bytes", "memory.usage_in_bytes")
    for group in ".", "jobs", "jobs/7", "jobs/7/step", "other":
        (tree / group).mkdir()
        (tree / group / limit).write_text("1\n" if group == "other" else "max\n" if is_v2 else f"{2**63 - 4096}\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 {mount.format(tree)}\n")
    monkeypatch.setattr("hbcore._cgroups._PROCESS", tmp_path)
    require_memory(7e7, "it", "no")
    (tree / limited / limit).write_text("100000000\n")
    (tree / limited / usage).write_text("90000000\n")
    (tree / limited / "memory.stat").write_text(f"anon 5\n{'' if is_v2 else 'total_'}inactive_file 50000000\n")
    with pytest.raises(MemoryError, match="60 MB is available"):
        require_memory(7e7, "it", "no")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize(("name", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_ulimit_counts(name, field):
    process, resource = psutil.Process(), getattr(psutil, name)
    model, before = hb.MixedModel("Reaction ~ Days", hb.datasets.sleepstudy()), process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), field) + 200 * 10**6, before[1]))
    try:
        assert _runtime.available_memory() == pytest.approx(200e6, rel=0.1)
        with pytest.raises(ValueError, match=r"would take .* fewer draws"):
            model.sample(5_000_000)
    finally:
        process.rlimit(resource, before)


def test_results_come_back_in_order_and_errors_unchanged():
    assert run_on_threads([lambda: 1, lambda: 2]) == [1, 2]
    error, cancelled = KeyError("mine"), threading.Event()

    def fail():
        raise error

    with pytest.raises(KeyError) as caught:
        run_on_threads([lambda: cancelled.wait(10), fail], cancelled.set)
    assert caught.value is error
    assert cancelled.is_set()


def test_ctrl_c_cancels_and_does_not_wait_for_the_worker():
    cancelled, release, finished = threading.Event(), threading.Event(), threading.Event()

    def work():
        _thread.interrupt_main()
        release.wait(10)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        run_interruptibly(work, cancelled.set)
    assert cancelled.is_set()
    assert not finished.is_set()
    release.set()


def test_warnings_point_at_the_callers_line():
    inside = {"__name__": "hbcore.model", "warn": _runtime.warn, "category": hb.ConvergenceWarning}
    exec("def fit(): warn('stuck', category)", inside)
    with pytest.warns(hb.ConvergenceWarning, match="stuck") as caught:
        inside["fit"]()
    assert caught[0].filename == __file__
