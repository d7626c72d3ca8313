"""Calls preserve the process's BLAS thread counts and garbage collector state."""

import contextlib
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from sage_svm import ClassificationProblem, GaussianKernel, blobs, tune
from sage_svm.estimators import SVC
from sage_svm.utils import progress, threads


def get_blas_thread_counts():
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return {library.filepath: library.num_threads for library in libraries}


def get_numpy_thread_count():
    return max(
        count for path, count in get_blas_thread_counts().items() if "passagemath" not in path
    )


def generate_data(row_count, feature_count):
    X = np.random.default_rng(0).normal(size=(row_count, feature_count))
    return X, X[:, 0] > X[:, 1]


def fit_linear_svc(_=None):
    SVC(kernel="linear").fit(*generate_data(600, 10))


def fit_in_two_threads():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fit_linear_svc, range(16)))


CALLS = {
    "solve": lambda: ClassificationProblem(*blobs()).solve().verify(),
    "two threads": fit_in_two_threads,
    "wide fit": lambda: SVC().fit(*generate_data(1500, 200)),
    "tune": lambda: tune(ClassificationProblem(*blobs(300), kernel=GaussianKernel())),
}


@pytest.fixture(autouse=True)
def require_threaded_blas():
    threads.get_thread_count()  # loads SciPy's BLAS
    if get_numpy_thread_count() < 2:
        pytest.skip("NumPy's BLAS is single-threaded")


def run_in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def limit_numpy_blas(count):
    paths = [path for path in get_blas_thread_counts() if "passagemath" not in path]
    return ThreadpoolController().select(filepath=paths).limit(limits=count)


def get_limited_thread_count():
    with limit_numpy_blas(1):
        return get_numpy_thread_count()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("in_main_thread", [True, False])
def test_call_preserves_blas_thread_counts(name, in_main_thread):
    initial_state = get_blas_thread_counts()
    CALLS[name]() if in_main_thread else run_in_thread(CALLS[name])
    assert initial_state.items() <= get_blas_thread_counts().items()
    assert run_in_thread(get_limited_thread_count) == get_limited_thread_count() == 1


@contextlib.contextmanager
def run_blas_limit_in_thread():
    """Yield a function that enters a BLAS limit in another thread, which leaves it on exit."""
    entered, released = threading.Event(), threading.Event()

    def acquire_limit_and_wait():
        with threads.limit_blas_threads():
            entered.set()
            released.wait()

    def start_thread():
        thread.start()
        entered.wait()

    thread = threading.Thread(target=acquire_limit_and_wait)
    try:
        yield start_thread
    finally:
        released.set()
    thread.join()


def test_blas_counts_are_restored_after_overlapping_contexts():
    initial_state = get_blas_thread_counts()
    with run_blas_limit_in_thread() as start_thread, threads.limit_blas_threads():
        assert get_numpy_thread_count() == 1 < threads.get_thread_count()
        start_thread()
    assert get_blas_thread_counts() == initial_state


def test_expired_external_blas_limit_is_not_restored():
    initial_state = get_blas_thread_counts()
    with run_blas_limit_in_thread() as start_thread, limit_numpy_blas(7):
        start_thread()
    assert get_blas_thread_counts() == initial_state


def test_blas_counts_are_restored_after_exception():
    initial_state = get_blas_thread_counts()
    with pytest.raises(KeyboardInterrupt), threads.limit_blas_threads():
        raise KeyboardInterrupt
    assert get_blas_thread_counts() == initial_state


def get_collector_state():
    settings = gc.isenabled(), gc.get_debug(), gc.get_threshold()
    return *settings, list(gc.callbacks), list(gc.garbage)


@pytest.mark.parametrize("name", CALLS)
def test_call_preserves_garbage_collector(name, monkeypatch):
    import sage.numerical.backends.glpk_backend  # noqa: F401

    monkeypatch.setattr(progress, "DELAY", 0)
    thresholds, frozen = gc.get_threshold(), [[]]
    gc.set_threshold(20)  # triggers collections in the worker threads
    gc.freeze()
    try:
        initial_state = get_collector_state()
        CALLS[name]()
        assert get_collector_state() == initial_state
        assert not any(item is frozen for item in gc.get_objects())
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)


GLPK_SCRIPT = """
import gc, threading, sage.all
from sage_svm.utils.threads import WorkerPool
def count_programmes():
    return sum(type(item) is sage.all.MixedIntegerLinearProgram for item in gc.get_objects())
gc.disable()
programme = sage.all.MixedIntegerLinearProgram(solver="GLPK")
programme.add_constraint(programme.new_variable()[0] <= 1)
programme.solve()
cycle = [programme]
cycle.append(cycle)
del programme, cycle
barrier = threading.Barrier(2)
def collect_in_worker(_):
    barrier.wait()
    if threading.current_thread() is not threading.main_thread():
        gc.collect()
with WorkerPool(2) as pool:
    pool.map(collect_in_worker, [0, 1])
print(count_programmes(), gc.collect() > 0, count_programmes())
"""


def test_collection_in_worker_thread_frees_no_linear_programme():
    """Use a subprocess: GLPK aborts if a problem is freed outside the thread that created it."""
    result = subprocess.run([sys.executable, "-c", GLPK_SCRIPT], capture_output=True, text=True)
    assert result.stdout == "1 True 0\n", result.stdout + result.stderr
