"""Worker threads for compiled loops, and their effect on BLAS and the garbage collector."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import LibController, ThreadpoolController

_MIN_PARALLEL_ENTRIES = 2**22
# Multiplication counts that take about twice as long as waking the threads, and as starting them.
_MIN_TASK_WORK, _MIN_TOTAL_WORK = 2**22, 2**25
_GLPK_MODULE = "sage.numerical.backends.glpk_backend"


class _BlasLibraries:
    """
    The BLAS libraries of NumPy and SciPy, by the scope of their thread counts.

    ``saved_counts`` holds the user's process-wide counts while the holder of ``lock`` limits them.
    """

    def __init__(self) -> None:
        import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)
        from threadpoolctl import ThreadpoolController

        controller = ThreadpoolController()
        self.no_libraries: ThreadpoolController = controller.select(user_api=[])
        # NumPy and SciPy do not use the OpenBLAS in Sage's wheels, and it is unsafe to touch: after
        # a fork, setting its threads gives it buffers that vanish when the calling thread ends.
        libraries = [
            library
            for library in controller.select(user_api="blas").lib_controllers
            if not Path(library.filepath).parent.name.startswith("passagemath")
        ]
        self.per_thread = [library for library in libraries if _is_per_thread(library)]
        self.process_wide = [library for library in libraries if not _is_per_thread(library)]
        self.lock = threading.Lock()
        self.saved_counts: dict[LibController, int] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_after_fork)

    def _reset_after_fork(self) -> None:
        """The thread that set a limit may not exist in the child, to restore the counts."""
        self.lock = threading.Lock()
        with self.no_libraries.limit():
            _restore_thread_counts(self.saved_counts)


class _ThreadState(threading.local):
    """The user's per-thread counts, while this thread limits them."""

    def __init__(self) -> None:
        self.saved_counts: dict[LibController, int] = {}


_THREAD_STATE, _LOADING_LOCK = _ThreadState(), threading.Lock()
_blas_libraries: _BlasLibraries | None = None


def _get_blas_libraries() -> _BlasLibraries:
    global _blas_libraries
    if _blas_libraries is None:
        with _LOADING_LOCK:
            _blas_libraries = _blas_libraries or _BlasLibraries()
    return _blas_libraries


def _is_per_thread(library: LibController) -> bool:
    """Return whether threadpoolctl sets a library's thread count for the calling thread alone."""
    return library.internal_api == "mkl" or (
        library.internal_api == "openblas" and library.threading_layer == "openmp"
    )


def get_thread_count() -> int:
    """Return the number of threads that the user allows BLAS, which is our limit too."""
    blas = _get_blas_libraries()
    saved = blas.saved_counts | _THREAD_STATE.saved_counts
    counts = (saved.get(lib) or lib.num_threads for lib in blas.process_wide + blas.per_thread)
    return max(counts, default=os.cpu_count() or 1)  # not the least: cvxopt's own BLAS is serial


def _restore_thread_counts(saved_counts: dict[LibController, int]) -> None:
    for library, count in saved_counts.items():
        library.set_num_threads(count)
    saved_counts.clear()


@contextlib.contextmanager
def _limit_libraries(
    libraries: Sequence[LibController], saved_counts: dict[LibController, int]
) -> Iterator[None]:
    """Set some libraries to one thread, and restore those that accepted the change."""
    try:
        for library in libraries:
            if (count := library.num_threads) > 1:
                saved_counts[library] = count
                library.set_num_threads(1)
                if library.num_threads != 1:  # another thread is inside threadpool_limits
                    del saved_counts[library]
        yield
    finally:
        _restore_thread_counts(saved_counts)


def _limit_per_thread_blas() -> contextlib.AbstractContextManager[None]:
    libraries, saved_counts = _get_blas_libraries().per_thread, _THREAD_STATE.saved_counts
    if saved_counts or not libraries:
        return contextlib.nullcontext()
    return _limit_libraries(libraries, saved_counts)


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """
    Limit BLAS to one thread, for small matrices or while our own threads use the cores.

    threadpoolctl lets only one thread at a time change a process-wide count, and silently ignores
    the others. So the thread that lowers a count is always the one that restores it, and any
    other leaves it alone. Leaving a ``limit()`` block gives up that exclusive right.
    """
    blas = _get_blas_libraries()
    lock = blas.lock
    with _limit_per_thread_blas():
        if not lock.acquire(blocking=False):
            yield
            return
        try:
            with blas.no_libraries.limit(), _limit_libraries(blas.process_wide, blas.saved_counts):
                yield
        finally:
            lock.release()


class _DeferringCallback:
    """
    The ``gc.callbacks`` entry that stops the threads ``thread_ids`` from freeing linear programmes.

    The collector runs in whichever thread happens to allocate, and GLPK aborts the process if a
    programme is freed in another thread than created it. Sage's programmes are freed only by the
    collector, and many of its graph invariants leave one behind. So once GLPK is loaded, a
    collection in one of our threads runs with ``gc.DEBUG_SAVEALL``, under which it frees nothing.
    The unreachable cycles remain for a later collection in the user's thread.

    The callback is registered only while such a thread runs, and the debug flags are restored after
    each collection.
    """

    def __init__(self) -> None:
        self.thread_ids: set[int] = set()
        self.lock = threading.Lock()
        self._garbage_length: int | None = None

    def __call__(self, phase: str, _: object) -> None:
        if phase == "stop":
            self._end_deferral()
        elif (
            threading.get_ident() in self.thread_ids
            and _GLPK_MODULE in sys.modules
            and not gc.get_debug() & gc.DEBUG_SAVEALL
        ):
            self._garbage_length = len(gc.garbage)
            gc.set_debug(gc.get_debug() | gc.DEBUG_SAVEALL)

    def _end_deferral(self) -> None:
        if self._garbage_length is not None:
            gc.set_debug(gc.get_debug() & ~gc.DEBUG_SAVEALL)
            del gc.garbage[self._garbage_length :]
            self._garbage_length = None

    def unregister(self) -> None:
        """Leave ``gc.callbacks``, if no thread needs the callback."""
        if not self.thread_ids and self in gc.callbacks:
            gc.callbacks.remove(self)

    def reset_after_fork(self) -> None:
        """Forget the threads, which the child does not have."""
        self.thread_ids, self.lock = set(), threading.Lock()
        self._end_deferral()
        self.unregister()


_GC_CALLBACK = _DeferringCallback()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_GC_CALLBACK.reset_after_fork)


@contextlib.contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Free no cycles in the current thread once GLPK is loaded, unless it is the main thread."""
    thread_id = threading.get_ident()
    if (
        threading.current_thread() is threading.main_thread()
        or thread_id in _GC_CALLBACK.thread_ids
    ):
        yield
        return
    try:
        with _GC_CALLBACK.lock:
            _GC_CALLBACK.thread_ids.add(thread_id)
            if _GC_CALLBACK not in gc.callbacks:
                gc.callbacks.append(_GC_CALLBACK)
        yield
    finally:
        with _GC_CALLBACK.lock:
            _GC_CALLBACK.thread_ids.discard(thread_id)
            _GC_CALLBACK.unregister()


class WorkerPool:
    """
    The worker threads of one fit or prediction.

    No thread outlives the ``with`` block, so a later fork inherits none. A nested ``map`` runs
    serially in the worker that calls it. Setting ``cancel_event`` cancels the pool's work.
    """

    def __init__(
        self, size: int | None = None, cancel_event: threading.Event | None = None
    ) -> None:
        self._size, self._cancel_event = size, cancel_event
        self._executor: ThreadPoolExecutor | None = None
        self._is_busy = self._is_stopped = False
        self._total_work = 0.0

    @classmethod
    def from_entry_count(cls, entry_count: int) -> WorkerPool:
        """Return a pool for one pass over an array; it is serial for a small ``entry_count``."""
        return cls(None if entry_count >= _MIN_PARALLEL_ENTRIES else 1)

    @property
    def size(self) -> int:
        """Return the number of threads that a ``map`` would use now."""
        if self._size is None:
            self._size = get_thread_count()
        return 1 if self._is_busy else self._size

    def should_parallelize(self, multiplications: float) -> bool:
        """Return whether a task repays waking the threads, and all tasks so far starting them."""
        if multiplications < _MIN_TASK_WORK:
            return False
        self._total_work += multiplications
        return self._total_work >= _MIN_TOTAL_WORK

    def raise_if_cancelled(self) -> None:
        """Raise ``CancelledError`` if another worker has failed or the pool was cancelled."""
        if self._is_stopped or (self._cancel_event and self._cancel_event.is_set()):
            raise CancelledError

    def map[S, T](self, function: Callable[[S], T], items: Sequence[S]) -> list[T]:
        """Apply a function to every item, with the calling thread as one of the workers."""
        results: dict[int, T] = {}
        queue, lock = iter(enumerate(items)), threading.Lock()

        def process_items() -> None:
            while True:
                self.raise_if_cancelled()
                with lock:
                    entry = next(queue, None)
                if entry is None:
                    return
                index, item = entry
                results[index] = function(item)

        if len(items) < 2 or self.size < 2:
            process_items()
        else:
            self._run_in_parallel(process_items, min(self.size, len(items)))
        return [results[index] for index in range(len(items))]

    def _run_in_parallel(self, process_items: Callable[[], None], worker_count: int) -> None:
        failures: list[BaseException] = []

        def run_guarded(task: Callable[[], object]) -> None:
            try:
                task()
            except BaseException as error:
                failures.append(error)
                self._is_stopped = True

        def run_worker() -> None:
            with defer_garbage_collection(), _limit_per_thread_blas():
                run_guarded(process_items)

        self._executor = self._executor or ThreadPoolExecutor(self.size - 1)
        self._is_busy = True
        futures = [self._executor.submit(run_worker) for _ in range(worker_count - 1)]
        run_guarded(process_items)
        for future in futures:
            run_guarded(future.result)
        self._is_busy = False
        if failures:
            raise failures[0]

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *error: object) -> None:
        self._is_stopped = True
        if self._executor:
            self._executor.shutdown()
