"""Runs tasks side by side, and pauses all others while one has the GPU to itself.

Each task has its own process. Tracing holds Python's lock, JAX keeps the GPU memory that it has
once taken, and a crash or a hang should cost one task alone. A lock around the GPU would not do,
since XLA runs kernels in the middle of compiling.
"""

import collections
import contextlib
import dataclasses
import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing import connection
from typing import Any

Alone = Callable[[], contextlib.AbstractContextManager[None]]
Work = Callable[[Any, Alone], Any]

# For the kernels that paused processes have queued. XLA's timer spins for up to 0.1 s.
_SETTLE_SECONDS = 0.12


@dataclasses.dataclass
class Outcome:
    task: Any
    value: Any
    failure: str | None
    seconds_beside: float
    seconds_alone: float


def side_by_side(
    work: Work, tasks: Sequence[Any], jobs: int, timeout: float, preload: Sequence[str] = ()
) -> Generator[Outcome, None, None]:
    """Starts `work(task, alone)` for each task in order, and yields outcomes as they come.

    Inside `with alone():` no other task runs. A task may take `timeout` seconds, not counting
    pauses, and a third of that for a turn, which holds up all others. The modules in `preload` are
    imported once for all.
    """
    # CUDA does not survive a fork, so the processes come from a server that never touches it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    queued = collections.deque(tasks)
    running: list[_Worker] = []
    asking: collections.deque[_Worker] = collections.deque()
    try:
        while queued or running:
            while queued and len(running) < jobs:
                running.append(_Worker(context, work, queued.popleft()))
            busy = [worker for worker in running if worker not in asking]
            began = time.monotonic()
            connection.wait([w.pipe for w in busy], 0.05 if asking else 0.5)
            waited = time.monotonic() - began
            for worker in busy:
                worker.seconds_beside += waited
                if worker.pipe.poll() or worker.seconds_beside > timeout:
                    worker.listen(0)
                    if not worker.ending:
                        asking.append(worker)
            if asking and not any(worker.ending for worker in running):
                worker = asking.popleft()
                worker.take_turn([other for other in running if other is not worker], timeout)
            for worker in [worker for worker in running if worker.ending]:
                running.remove(worker)
                yield worker.finish()
    finally:
        for worker in running:
            worker.kill()


class _Worker:
    def __init__(self, context: Any, work: Work, task: Any) -> None:
        self.seconds_beside = self._seconds_alone = 0.0
        self.ending: tuple[Any, str | None] | None = None  # a value, or a failure
        self._task = task
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, work, task))
        with theirs:
            self._process.start()

    def listen(self, seconds: float) -> None:
        """For the next message, which begins or ends a turn unless it sets `ending`."""
        try:
            if self.pipe.poll(seconds):
                self.ending = self.pipe.recv()
                return
            self._process.terminate()  # which makes it print its stacks
            self._process.join(2)
            self.ending = None, "It ran out of time."
        except (EOFError, ConnectionError):
            self._process.join(2)
            self.ending = None, f"Its process ended with status {self._process.exitcode}."

    def take_turn(self, others: Sequence["_Worker"], timeout: float) -> None:
        began = time.monotonic()
        for other in others:
            other._signal(signal.SIGSTOP)
        time.sleep(_SETTLE_SECONDS if others else 0)
        with contextlib.suppress(ConnectionError):  # it may have been killed while it waited
            self.pipe.send("go")
        self.listen(timeout / 3)
        for other in others:
            other._signal(signal.SIGCONT)
        self._seconds_alone += time.monotonic() - began

    def finish(self) -> Outcome:
        assert self.ending
        self.kill()
        return Outcome(self._task, *self.ending, self.seconds_beside, self._seconds_alone)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.join()
        self.pipe.close()

    def _signal(self, number: int) -> None:
        """To the process, and to the group that it makes for itself and its compilers."""
        for send in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                send(self._process.pid, number)


def _serve(pipe: connection.Connection, work: Work, task: Any) -> None:
    os.setpgid(0, 0)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)

    @contextlib.contextmanager
    def alone() -> Iterator[None]:
        pipe.send(None)
        pipe.recv()
        yield
        pipe.send(None)

    try:
        pipe.send((work(task, alone), None))
    except Exception:
        pipe.send((None, traceback.format_exc(limit=-6)))
