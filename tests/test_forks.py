"""A child that is forked while another thread is at work must be able to do the same work."""

import importlib
import multiprocessing
import sys
import threading
import time

import pytest

import hbcore as hb
from hbcore import _runtime
from hbcore.mixed.fitting.estimate import Estimate

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore::hbcore.ConvergenceWarning"),
]


@pytest.fixture
def model():
    return hb.MixedModel("Reaction ~ Days + (Days | Subject)", hb.datasets.sleepstudy())


def assert_child_finishes(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(30)
    code = child.exitcode
    child.kill()
    assert code == 0


def fork_during(owner, name, work, monkeypatch):
    """Fork while another thread's `work` is inside its first call of `owner.name`."""
    inside, original = threading.Event(), getattr(owner, name)

    def slow(*arguments, **keywords):
        if not inside.is_set():
            inside.set()
            time.sleep(0.3)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, slow)
    other = threading.Thread(target=work)
    other.start()
    assert inside.wait(30)
    assert_child_finishes(work)
    other.join()


def test_while_blas_is_being_limited(model, monkeypatch):
    fork_during(_runtime, "_set_blas_threads", lambda: model.sample(10, warmup=10), monkeypatch)


def test_while_a_progress_bar_is_drawn(model, monkeypatch):
    from tqdm import tqdm

    fork_during(tqdm, "display", lambda: model.sample(10, warmup=10, progress=True), monkeypatch)


def test_while_a_result_is_computed_on_first_use(model, monkeypatch):
    fork_during(Estimate, "error_variances", lambda: model.fit().random_se, monkeypatch)


def test_while_a_library_is_imported_on_first_use(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("import time\ntime.monotonic_ns()\nready = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    optional = importlib.import_module("hbcore._extras").optional
    fork_during(time, "monotonic_ns", lambda: optional("slow_library", "this").ready, monkeypatch)
    del sys.modules["slow_library"]


def test_the_child_gets_its_blas_threads_back():
    libraries = _runtime._blas_libraries().lib_controllers
    before = [(library, library.num_threads) for library in libraries]
    entered, release = threading.Event(), threading.Event()

    def hold():
        with _runtime.single_blas_thread():
            entered.set()
            release.wait(30)

    def check():
        assert all(library.num_threads == 2 for library in libraries)

    _runtime._set_blas_threads((library, 2) for library in libraries)
    other = threading.Thread(target=hold)
    other.start()
    try:
        entered.wait(30)
        assert_child_finishes(check)
    finally:
        release.set()
        other.join()
        _runtime._set_blas_threads(before)
