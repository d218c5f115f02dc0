"""Prepares several tasks at once, and then measures them one at a time.

Each task has its own process. Tracing holds Python's lock, JAX keeps the GPU memory that it has
once taken, and a crash or a hang should cost one task alone.
"""

import contextlib
import faulthandler
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Task = TypeVar("Task")
Prepare = Callable[[Any], Callable[[], Any]]


def in_turns(
    prepare: Prepare, tasks: Sequence[Task], jobs: int, timeout: float
) -> Iterator[tuple[Task, Any]]:
    """Each task with `prepare(task)()`, the last call made while all other tasks are idle.

    One that fails, or spends `timeout` seconds in either call, prints its stack and gives None.
    """
    for first in range(0, len(tasks), jobs):
        wave = tasks[first : first + jobs]
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(_Worker(prepare, task, timeout)) for task in wave]
            ready = [worker.answer() for worker in workers]
            for task, worker, is_ready in zip(wave, workers, ready, strict=True):
                yield task, worker.measure() if is_ready else None


class _Worker(contextlib.AbstractContextManager["_Worker"]):
    def __init__(self, prepare: Prepare, task: Any, timeout: float) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, prepare, task, timeout))
        with theirs:
            self._process.start()

    def answer(self) -> Any:
        """None if the process has ended."""
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._stop()
            return None

    def measure(self) -> Any:
        with contextlib.suppress(ConnectionError):  # it may have been killed while it waited
            self._pipe.send("go")
        result = self.answer()
        self._stop()
        return result

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._pipe.close()


def _serve(pipe: Connection, prepare: Prepare, task: Any, timeout: float) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(timeout, exit=True)
    measure = prepare(task)
    faulthandler.cancel_dump_traceback_later()
    pipe.send("ready")
    pipe.recv()
    faulthandler.dump_traceback_later(timeout, exit=True)
    pipe.send(measure())
