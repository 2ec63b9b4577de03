import _thread
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hbcore._executors import map_tasks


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
