import _thread
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hbcore as hb


@pytest.mark.parametrize(
    ("kind", "hook", "method"),
    [(hb.Gamma, "_quantile", "ppf"), (hb.Gamma, "_tail", "sf"), (hb.Poisson, "_tail", "cdf")],
)
def test_ctrl_c_does_not_wait_for_scipy(kind, hook, method, monkeypatch):
    shapes = np.arange(1, 301.0)[:, None]
    points, call = np.linspace(0.1, 0.9, 200), getattr(kind(shapes), method)
    assert_array_equal(call(points)[:, :3], call(points[:3]))
    release, finished = threading.Event(), threading.Event()

    def slow(*arguments, **keywords):
        threading.Timer(0.01, _thread.interrupt_main).start()
        release.wait(5)
        finished.set()

    monkeypatch.setattr(kind, hook, slow)
    with pytest.raises(KeyboardInterrupt):
        call(points)
    assert not finished.is_set()
    release.set()
