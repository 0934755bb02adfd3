"""Start the worker ranks of a distributed training, and join those of other machines.

Lightning's launcher is not used: it reruns the whole command in each process, and listens on every
network interface even when only one machine trains.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import loky.backend
import psutil
import torch
from torch import distributed

from pipeline.training.device import DeviceConfig, limit_threads
from pipeline.utils.errors import PipelineError
from pipeline.utils.process import handle_stop_signals
from pipeline.utils.workers import initialize_worker_process

logger = logging.getLogger(__name__)

TIMEOUT = timedelta(minutes=10)  # for a rank that does not respond
DEFAULT_MASTER_PORT = "29500"


def get_node_rank(device: DeviceConfig) -> int:
    if device.machine_count == 1:
        return 0
    node_rank = os.environ.get("NODE_RANK", "")
    valid_ranks = map(str, range(device.machine_count))
    if node_rank not in valid_ranks or not os.environ.get("MASTER_ADDR"):
        raise PipelineError(
            f"train.machines is {device.machine_count}, so each machine needs two environment "
            f"variables: a unique NODE_RANK from 0 to {device.machine_count - 1}, and MASTER_ADDR, "
            "the address of machine 0."
        )
    return int(node_rank)


@contextmanager
def launch_process_group(device: DeviceConfig, run_worker: Callable[[], object]) -> Iterator[None]:
    """Run the block as local rank 0, and `run_worker` in a process for each other local device."""
    if device.process_count == 1:
        yield
        return
    context = loky.backend.get_context("loky")
    thread_count = torch.get_num_threads()
    workers = []
    ready_pipes = []
    with tempfile.TemporaryDirectory() as temp_directory:
        rendezvous_url = _prepare_rendezvous(device, Path(temp_directory))
        try:
            for local_rank in range(1, device.device_count):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (device, rendezvous_url, local_rank, run_worker, sender, temp_directory)
                worker = context.Process(target=_run_worker_rank, args=arguments)
                worker.start()
                sender.close()
                workers.append(worker)
                ready_pipes.append(receiver)
            for pipe in ready_pipes:  # raises EOFError at once if a worker died at start-up
                pipe.recv()
            _join_process_group(device, rendezvous_url, local_rank=0)
            yield
            for worker in workers:
                worker.join(TIMEOUT.seconds)
        except (RuntimeError, EOFError) as error:
            raise PipelineError(
                f"Training in {device.process_count} processes failed: {_describe_error(error)}\n"
                "Run the command again to resume from the last checkpoint."
            ) from error
        finally:
            for worker in workers:
                if worker.is_alive():
                    psutil.Process(worker.pid).kill()
                worker.join()
            if distributed.is_initialized():
                distributed.destroy_process_group()
            torch.set_num_threads(thread_count)
            os.environ.pop("LOCAL_RANK", None)


def _prepare_rendezvous(device: DeviceConfig, temp_directory: Path) -> str:
    """Return the rendezvous URL. On a single machine, restrict communication to loopback."""
    if device.machine_count > 1:
        port = os.environ.get("MASTER_PORT", DEFAULT_MASTER_PORT)
        address = f"{os.environ['MASTER_ADDR']}:{port}"
        logger.info(f"Waiting for all {device.machine_count} machines to connect to {address}.")
        return f"tcp://{address}"
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), None)
    if loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    return (temp_directory / "rendezvous").as_uri()


def _join_process_group(device: DeviceConfig, rendezvous_url: str, local_rank: int) -> None:
    os.environ["LOCAL_RANK"] = str(local_rank)  # stops Lightning from launching processes
    limit_threads(device.device_count)
    # Python objects travel by gloo even between GPUs, so sending one never waits for a device.
    backend = "cpu:gloo,cuda:nccl" if device.accelerator == "cuda" else "gloo"
    rank = get_node_rank(device) * device.device_count + local_rank
    # Python signal handlers cannot run during the wait, so Ctrl-C gets its default action.
    with handle_stop_signals(signal.SIG_DFL) if device.machine_count > 1 else nullcontext():
        distributed.init_process_group(backend, rendezvous_url, TIMEOUT, device.process_count, rank)


def _run_worker_rank(
    device: DeviceConfig,
    rendezvous_url: str,
    local_rank: int,
    run_worker: Callable[[], object],
    ready_pipe: Connection,
    temp_directory: str,
) -> None:
    initialize_worker_process()
    tempfile.tempdir = temp_directory  # the parent deletes it, even if this process is killed
    ready_pipe.send(True)
    try:
        _join_process_group(device, rendezvous_url, local_rank)
        run_worker()
    except PipelineError:  # the parent raises and reports the same error
        sys.exit(1)
    except RuntimeError as error:
        sys.exit(f"Local rank {local_rank} stopped: {_describe_error(error)}")
    distributed.destroy_process_group()


def _describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:300] or "a worker process died at start-up"
