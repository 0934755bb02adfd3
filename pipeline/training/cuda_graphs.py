"""Capture a function's kernel launches as a CUDA graph, so that one launch replays them all.

Other devices have no graphs. There, a replay calls the function again, so the callers' static
buffers and checks can be tested without a GPU.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

Replay = Callable[[], object]


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream is reused, because torch caches memory and cuBLAS workspaces per stream."""
    return torch.cuda.Stream(device)


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Run the block on a non-default stream, as capture requires, in order with other work."""
    if device.type != "cuda":
        yield
        return
    previous_stream = torch.cuda.current_stream(device)
    stream = _get_capture_stream(device)
    stream.wait_stream(previous_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        previous_stream.wait_stream(stream)


@contextmanager
def forbid_synchronization(device: torch.device) -> Iterator[None]:
    """Make torch raise RuntimeError on an operation that waits for the GPU, such as `item()`."""
    if device.type != "cuda":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def capture_graph(
    function: Callable[[], object], device: torch.device, generator: torch.Generator | None = None
) -> Replay:
    """Record `function` without running it. Call this in `use_capture_stream`, after a warm-up.

    `generator` is a generator that the function uses besides the default one. Each replay reads
    its current seed.
    """
    if device.type != "cuda":
        return function
    # A graph allocates from a private pool, and cannot release cached memory during capture.
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if free_bytes < torch.cuda.memory_reserved(device):
        torch.cuda.empty_cache()
    try:
        return _record_graph(function, generator).replay
    except Exception:
        # A capture that CUDA invalidated leaves the generators in capture mode, in which eager
        # random operations fail. A successful capture resets them.
        with suppress(RuntimeError):
            _record_graph(lambda: torch.zeros(1, device=device), generator)
        raise


def _record_graph(
    function: Callable[[], object], generator: torch.Generator | None
) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would also synchronize and empty the memory cache on every capture."""
    graph = torch.cuda.CUDAGraph()
    # Later torch versions register a generator on first use.
    if generator is not None and hasattr(graph, "register_generator_state"):
        graph.register_generator_state(generator)
    with _pause_garbage_collection():
        graph.capture_begin()
        try:
            function()
        finally:
            graph.capture_end()
    return graph


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
