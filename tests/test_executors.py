import _thread
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import hbcore as hb
from hbcore._executors import map_tasks
from hbcore.mixed.equations.effort import run_job


def test_results_keep_their_order_and_are_reported_as_they_end():
    reported, release = [], threading.Event()

    def task(number):
        assert number or release.wait(30)
        return -number

    def finished(place, result):
        reported.append((place, result))
        release.set()

    with ThreadPoolExecutor(2) as pool:
        assert map_tasks(task, [0, 1], executor=pool, finished=finished) == [0, -1]
    assert reported == [(1, -1), (0, 0)]
    assert map_tasks(pow, [2, 3], [3, 2], executor=None) == [8, 9]
    with pytest.raises(TypeError, match="executor must be"):
        map_tasks(abs, [1], executor=4)


@pytest.mark.parametrize(("fault", "error"), [(_thread.interrupt_main, KeyboardInterrupt), ({}.popitem, KeyError)])
def test_a_fault_cancels_what_has_not_begun(fault, error):
    begun, release = [], threading.Event()

    def task(number):
        begun.append(number)
        if number == 0:
            time.sleep(0.1)
            fault()
        release.wait(30)

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(error):
            map_tasks(task, range(9), executor=pool)
        release.set()
        assert pool.submit(abs, -1).result() == 1
    assert begun in ([0], [0, 1])


def test_a_cluster_outlives_a_worker(dask_client, dying_executor):
    for executor in dask_client, dask_client.get_executor(), dying_executor:
        assert map_tasks(abs, [-1, -2, -2, 3], executor=executor) == [1, 2, 2, 3]


def many_small_jobs(marker):
    marker.touch()
    for _ in range(3000):
        run_job(lambda: time.sleep(0.01), print, 0)
    marker.with_suffix(".finished").touch()


def test_ctrl_c_stops_what_a_process_pool_has_queued_or_begun(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    markers = [tmp_path / str(number) for number in range(5)]

    def press():
        while not markers[0].exists():
            time.sleep(0.01)
        _thread.interrupt_main()

    threading.Thread(target=press, daemon=True).start()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.raises(KeyboardInterrupt):
            map_tasks(many_small_jobs, markers, executor=pool)
        assert pool.submit(abs, -1).result() == 1
    assert list(tmp_path.iterdir()) == markers[:1]


def test_ctrl_c_stops_running_chains_and_keeps_the_finished_ones():
    calls = []

    def step(state, rng):
        calls.append(None)
        if len(calls) == 550:  # in the second chain
            time.sleep(0.1)
            _thread.interrupt_main()
        time.sleep(0.02 * (len(calls) > 550))
        return rng.normal()

    with ThreadPoolExecutor(1) as pool, pytest.warns(hb.ConvergenceWarning, match="after 1 of 4 chains"):
        post = hb.gibbs({"a": step}, {"a": 0.0}, 500, warmup=0, rng=1, executor=pool)
    assert (post.complete, post["a"].shape) == (False, (1, 500))
    assert len(calls) < 1000
