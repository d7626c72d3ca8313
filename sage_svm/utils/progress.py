"""A progress bar that appears only after a call has run for ``DELAY`` seconds."""

from __future__ import annotations

import functools
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

from sage_svm.utils.threads import defer_garbage_collection

DELAY = 1.5
_REFRESH_SECONDS = 0.25
_QUICK_STAGE_SECONDS = 0.05  # a quick stage that ends within this time starts no thread

_CURRENT_STAGE: ContextVar[Progress | None] = ContextVar("progress", default=None)


class Progress:
    """
    One stage of work, as a context manager. Nested stages share the outermost stage's bar.

    A separate thread renders the bar, so that it updates during a library call. A ``quick`` stage
    starts that thread only if it is still counting steps after ``_QUICK_STAGE_SECONDS``.
    """

    def __init__(self, title: str, enabled: bool = True, quick: bool = False) -> None:
        self.title, self.completed_fraction = title, 0.0
        self._enabled, self._quick = enabled, quick
        self._inner: Progress | None = None
        self._render_thread: threading.Thread | None = None
        self._counting_stage: Progress | None = None
        self._step_count = 0

    def __enter__(self) -> Self:
        self._outer = _CURRENT_STAGE.get()
        self._root: Progress = self._outer._root if self._outer else self
        self._start_time, self._lock = time.monotonic(), threading.Lock()
        if self._outer:
            self._outer._inner = self
        self._token = _CURRENT_STAGE.set(self)
        if not self._quick:
            self._root._start_rendering()
        return self

    def __exit__(self, *error: object) -> None:
        _CURRENT_STAGE.reset(self._token)
        if self._outer:
            self._outer._inner = None
        if self._render_thread:
            self._finished.set()
            self._render_thread.join()

    def step(self) -> None:
        """Count a step of the work. Any thread may call this."""
        root = self._root
        root._step_count += 1
        if root._counting_stage:
            root._counting_stage.step()
        if root._render_thread is None:
            elapsed = time.monotonic() - root._start_time
            if elapsed > min(_QUICK_STAGE_SECONDS, DELAY):
                root._start_rendering()

    def create_worker_stage(self) -> Progress:
        """Return a stage for another thread, which only adds its steps to this one."""
        stage = Progress(self.title, enabled=False)
        stage._counting_stage = self
        return stage

    def _start_rendering(self) -> None:
        with self._lock:
            if self._enabled and self._render_thread is None:
                self._finished = threading.Event()
                render_thread = threading.Thread(target=self._render_bar, daemon=True)
                render_thread.start()
                self._render_thread = render_thread

    @defer_garbage_collection()
    def _render_bar(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # Sage must get Ctrl-C on the thread that computes
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGALRM})
        remaining_delay = self._start_time + DELAY - time.monotonic()
        if remaining_delay > 0 and self._finished.wait(remaining_delay):
            return
        from tqdm.auto import tqdm

        class UnmonitoredBar(tqdm):
            monitor_interval = 0  # no monitor thread, which would outlive the call

        bar_format = "{desc} |{bar}|{postfix}"
        size = {}
        if sys.stderr.isatty():  # tqdm draws nothing on a terminal that reports no size
            columns, lines = shutil.get_terminal_size()
            size = {"ncols": columns - 1, "nrows": lines}
        with UnmonitoredBar(
            total=1, desc=self.title, leave=False, bar_format=bar_format, disable=None, **size
        ) as bar:
            while True:
                stages = self._list_stages()
                bar.n = next((s.completed_fraction for s in stages if s.completed_fraction), 0)
                bar.set_description_str(": ".join(dict.fromkeys(s.title for s in stages)), False)
                seconds = time.monotonic() - self._start_time
                bar.set_postfix_str(f"{self._step_count:,} steps, {seconds:.1f} s")
                if self._finished.wait(_REFRESH_SECONDS):
                    return

    def _list_stages(self) -> list[Progress]:
        inner = self._inner
        return [self] if inner is None else [self, *inner._list_stages()]


def report_step(completed_fraction: float | None = None) -> None:
    """Count a step of this thread's current stage, and set any ``completed_fraction``."""
    stage = _CURRENT_STAGE.get()
    if stage:
        stage.step()
        if completed_fraction is not None:
            stage.completed_fraction = completed_fraction


def track_progress[**P, T](title: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that runs each call as a stage named ``title``."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def run_stage(*arguments: P.args, **keywords: P.kwargs) -> T:
            with Progress(title):
                return function(*arguments, **keywords)

        return run_stage

    return decorate
