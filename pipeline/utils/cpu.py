"""CPU core count, and thread and memory allocator settings that increase throughput."""

import ctypes
import os
import sys

SINGLE_THREAD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
# These bound the slowdown from load that starts later: spin iterations for the GNU OpenMP runtime,
# and milliseconds for the LLVM one.
SPIN_LIMIT_ENVIRONMENT = {"GOMP_SPINCOUNT": "30000", "KMP_BLOCKTIME": "1"}
LOAD_SAMPLE_SECONDS = 0.05
MAX_IDLE_BUSY_CORES = 0.5

# Parameter numbers of glibc's `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MALLOC_THRESHOLD_BYTES = 1 << 30


def count_usable_cores() -> int:
    """Return the number of CPU cores available to this process, within a container's quota."""
    import loky

    return int(loky.cpu_count())


def disable_library_threads() -> None:
    """Limit OpenBLAS and OpenCV to one thread, so that this process can fork safely.

    This must be called before NumPy is imported.
    """
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)


def limit_thread_spinning(expects_load: bool) -> None:
    """Set how long idle OpenMP threads spin before they sleep. Call this before importing torch.

    Spinning is faster on an idle machine. On a busy one, a spinning thread occupies the core that
    the thread it waits for needs, so threads sleep at once if there is load or `expects_load`.
    """
    if "OMP_WAIT_POLICY" in os.environ:
        return
    if expects_load or measure_busy_cores() > MAX_IDLE_BUSY_CORES:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    else:
        for name, value in SPIN_LIMIT_ENVIRONMENT.items():
            os.environ.setdefault(name, value)


def measure_busy_cores() -> float:
    """Return how many cores other processes are using now."""
    import psutil

    return float(sum(psutil.cpu_percent(LOAD_SAMPLE_SECONDS, percpu=True)) / 100)


def retain_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel, to avoid page faults in each batch."""
    if sys.platform != "linux":
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_TRIM_THRESHOLD, MALLOC_THRESHOLD_BYTES)
        mallopt(M_MMAP_THRESHOLD, MALLOC_THRESHOLD_BYTES)
