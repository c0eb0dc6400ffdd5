"""The one thread pool. Unlike the standard library's, it works while Python is shutting down."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")

_AHEAD = 4  # Results that each thread may finish before the first is taken, which bounds memory.


def in_threads(function: Callable[[S], T], items: Iterable[S], threads: int) -> Iterator[T]:
    """`map(function, items)`, on this many threads, of which the caller's is one.

    The caller's thread draws the items, a few ahead of the results. JAX's scopes, such as
    `jax.enable_x64`, belong to a thread, so `function` must open its own.
    """
    waiting: queue.SimpleQueue[tuple[S, Future[T]] | None] = queue.SimpleQueue()
    results: collections.deque[Future[T]] = collections.deque()
    helpers: list[threading.Thread] = []

    def run(job: tuple[S, Future[T]] | None) -> bool:
        if job is not None and job[1].set_running_or_notify_cancel():
            try:
                job[1].set_result(function(job[0]))
            except Exception as error:
                job[1].set_exception(error)
        return job is not None

    def help_out() -> None:
        while run(waiting.get()):
            pass

    def first_result() -> T:
        with contextlib.suppress(queue.Empty):
            while not results[0].done():
                run(waiting.get_nowait())
        return results.popleft().result()

    try:
        for item in items:
            results.append(Future())
            waiting.put((item, results[-1]))
            if len(helpers) < threads - 1:
                helper = threading.Thread(target=help_out, daemon=True)
                with contextlib.suppress(RuntimeError):  # At exit, Python 3.12 starts no thread.
                    helper.start()
                    helpers.append(helper)
            if len(results) >= _AHEAD * threads:
                yield first_result()
        while results:
            yield first_result()
    finally:
        for result in results:  # After an error or an interrupt, only what has started is finished.
            result.cancel()
        for _ in helpers:
            waiting.put(None)
        for helper in helpers:
            helper.join()
