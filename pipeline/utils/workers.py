"""A process pool that returns results in input order and isolates items that crash a worker."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from itertools import islice
from typing import Any, Generic, Protocol, Self, TypeVar

from pipeline.utils.cpu import SINGLE_THREAD_ENVIRONMENT, count_usable_cores, retain_freed_memory
from pipeline.utils.errors import PipelineError

Item = TypeVar("Item")
Result = TypeVar("Result")
ChunkFunction = Callable[[list[Any]], list[Any]]

MAX_PENDING_CHUNKS_PER_WORKER = 4  # Keeps each worker busy while bounding memory use.
PARENT_POLL_INTERVAL_SECONDS = 0.2
CRASH_MESSAGE = "the decoder crashed on this file"

_worker_chunk_function: ChunkFunction  # Set only in worker processes.


def split_into_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


class PoolBackend(Protocol):
    """The worker processes of a `WorkerPool`, on this machine or on a cluster."""

    size: int  # The number of workers.

    def submit(self, chunk: list[Any]) -> Callable[[], list[Any]]:
        """Return a function that waits for the results, or raises BrokenExecutor after a crash."""

    def restart(self) -> None: ...

    def close(self) -> None: ...


class WorkerPool(Generic[Item, Result]):
    """A pool that applies `process_chunk` to chunks of items in worker processes.

    `process_chunk` returns one result per item. `on_crash` returns the substitute result for an
    item that crashes its worker. The default backend starts one local process per core.
    """

    def __init__(
        self,
        process_chunk: Callable[[list[Item]], list[Result]],
        on_crash: Callable[[Item], Result],
        backend: PoolBackend | None = None,
    ) -> None:
        self._on_crash = on_crash
        self._backend = backend or LocalBackend(process_chunk)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._backend.close()

    def map(self, chunks: Iterable[list[Item]]) -> Iterator[list[Result]]:
        """Yield the results of each chunk, in the order of `chunks`."""
        remaining_chunks = iter(chunks)
        pending: deque[tuple[list[Item], Callable[[], list[Result]]]] = deque()
        while True:
            free_slot_count = MAX_PENDING_CHUNKS_PER_WORKER * self._backend.size - len(pending)
            for chunk in islice(remaining_chunks, free_slot_count):
                pending.append((chunk, self._submit_chunk(chunk)))
            if not pending:
                return
            chunk, wait_for_results = pending.popleft()
            try:
                results = wait_for_results()
            except BrokenExecutor:  # Any pending chunk may have caused the crash.
                self._restart_workers()
                results = self._run_in_isolation(chunk)
                pending = deque((queued, self._submit_chunk(queued)) for queued, _ in pending)
            yield results

    def _submit_chunk(self, chunk: list[Item]) -> Callable[[], list[Result]]:
        if not chunk:
            return list  # Calling it returns an empty list of results.
        return self._backend.submit(chunk)

    def _run_in_isolation(self, chunk: list[Item]) -> list[Result]:
        """Run `chunk` while no other chunk runs, and bisect it to find the items that crash."""
        try:
            wait_for_results = self._backend.submit(chunk)
            return wait_for_results()
        except BrokenExecutor:
            self._restart_workers()
        if len(chunk) == 1:
            return [self._on_crash(chunk[0])]
        middle = len(chunk) // 2
        return self._run_in_isolation(chunk[:middle]) + self._run_in_isolation(chunk[middle:])

    def _restart_workers(self) -> None:
        self._backend.restart()
        # Probe with an empty chunk. Otherwise, workers that cannot start would make every item
        # appear to cause a crash.
        try:
            wait_for_results = self._backend.submit([])
            wait_for_results()
        except BrokenExecutor as error:
            raise PipelineError(
                "A worker process crashed during start-up. Check that enough memory is available."
            ) from error


class LocalBackend:
    """One worker process per core on this machine.

    It uses loky, which unlike `multiprocessing` needs no `__main__` guard in the user's script.
    """

    def __init__(self, process_chunk: ChunkFunction) -> None:
        self.size = count_usable_cores()
        self._process_chunk = process_chunk
        # A forked worker inherits the imported modules and the model, but forking is safe only
        # in a single-threaded process.
        self._can_fork = sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1
        self._start_executor()

    def submit(self, chunk: list[Any]) -> Callable[[], list[Any]]:
        try:
            future = self._executor.submit(_process_chunk_in_worker, chunk)
        except BrokenExecutor:
            return _raise_broken_executor
        wait_for_results: Callable[[], list[Any]] = future.result
        return wait_for_results

    def restart(self) -> None:
        self.close()
        self._start_executor()

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)

    def _start_executor(self) -> None:
        import loky

        start_options: dict[str, object]
        if self._can_fork:
            start_options = {"context": multiprocessing.get_context("fork")}
        else:
            start_options = {"env": SINGLE_THREAD_ENVIRONMENT}
        self._executor = loky.ProcessPoolExecutor(
            self.size,
            initializer=_initialize_pool_worker,
            initargs=(self._process_chunk,),
            **start_options,
        )


def initialize_worker_process() -> None:
    """Set up signals, the allocator and a parent watchdog. A worker process calls this first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent terminates its workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    retain_freed_memory()
    threading.Thread(target=_exit_when_orphaned, args=(os.getppid(),), daemon=True).start()


def _initialize_pool_worker(process_chunk: ChunkFunction) -> None:
    global _worker_chunk_function
    _worker_chunk_function = process_chunk
    initialize_worker_process()


def _exit_when_orphaned(parent_pid: int) -> None:
    """Exit when the parent has exited, because after SIGKILL it cannot terminate its workers."""
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)


def _process_chunk_in_worker(chunk: list[Any]) -> list[Any]:
    return _worker_chunk_function(chunk)


def _raise_broken_executor() -> list[Any]:
    raise BrokenExecutor
