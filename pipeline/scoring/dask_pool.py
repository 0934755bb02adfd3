"""A `WorkerPool` backend for a Dask cluster. Its workers must see the files at the same paths."""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any

from pipeline.utils.errors import PipelineError, redact_credentials
from pipeline.utils.workers import ChunkFunction

try:
    from distributed import Client, KilledWorker, WorkerPlugin, get_worker
    from distributed.comm.addressing import get_address_host_port
except ImportError as error:
    raise PipelineError(
        "Scoring on a cluster requires Dask. Run: pip install 'image-pipeline[cluster]'"
    ) from error

CONNECT_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 2
NO_WORKER_TIMEOUT_SECONDS = 60


class DaskBackend:
    def __init__(self, address: str, process_chunk: ChunkFunction) -> None:
        self._plugin_name = f"pipeline-{uuid.uuid4().hex}"
        self._display_address = redact_credentials(address)
        try:
            get_address_host_port(address)  # `Client` is slow to reject a malformed address.
            self._client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise PipelineError(
                f"Cannot connect to a Dask scheduler at {self._display_address}."
            ) from error
        try:
            # A plugin sends the model once to each worker, including workers that join later.
            plugin = _ChunkFunctionPlugin(process_chunk)
            self._client.register_plugin(plugin, name=self._plugin_name)
        except Exception as error:  # Dask re-raises any exception from a worker.
            self._client.close()
            raise PipelineError(
                f"The cluster could not load the scoring job: {error}. "
                "Install this package on the scheduler and on every worker."
            ) from error
        self.size = max(1, sum(self._client.nthreads().values()))

    def submit(self, chunk: list[Any]) -> Callable[[], list[Any]]:
        future = self._client.submit(
            _process_chunk_in_worker, self._plugin_name, _OpaqueChunk(chunk), pure=False
        )
        return lambda: self._wait_for_results(future)

    def restart(self) -> None:
        """Do nothing, because Dask's nanny processes restart crashed workers."""

    def close(self) -> None:
        if self._client.status == "running":
            self._client.unregister_worker_plugin(self._plugin_name)
        self._client.close()

    def _wait_for_results(self, future: Any) -> list[Any]:
        deadline = time.monotonic() + NO_WORKER_TIMEOUT_SECONDS
        while True:
            try:
                return list(future.result(timeout=POLL_INTERVAL_SECONDS))
            except KilledWorker as error:  # Dask has already retried the chunk several times.
                raise BrokenExecutor from error
            except TimeoutError:
                if self._client.status == "running" and self._client.nthreads():
                    deadline = time.monotonic() + NO_WORKER_TIMEOUT_SECONDS
                elif time.monotonic() > deadline:
                    raise PipelineError(
                        f"The cluster at {self._display_address} has had no workers for "
                        f"{NO_WORKER_TIMEOUT_SECONDS} seconds."
                    ) from None
            except Exception as error:  # A lost scheduler raises one of several exception types.
                raise PipelineError(
                    f"The cluster at {self._display_address} failed: {error!r}"
                ) from error


class _OpaqueChunk:
    """A wrapper that prevents Dask from searching the list for keys and tasks."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


class _ChunkFunctionPlugin(WorkerPlugin):
    def __init__(self, process_chunk: ChunkFunction) -> None:
        self.process_chunk = process_chunk


def _process_chunk_in_worker(plugin_name: str, chunk: _OpaqueChunk) -> list[Any]:
    plugin: Any = get_worker().plugins[plugin_name]
    return list(plugin.process_chunk(chunk.items))
