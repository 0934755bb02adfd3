"""Progress reporting on standard error: a bar on a terminal, and plain lines otherwise."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

# The arguments are the number of completed steps and a detail text, which may be empty.
ProgressCallback = Callable[[int, str], None]

MAX_LOG_LINES = 10
MIN_LOG_INTERVAL_SECONDS = 2  # Applies only to lines without a detail text.
COUNTER_TERMINAL_INTERVAL_SECONDS = 0.5
COUNTER_LOG_INTERVAL_SECONDS = 10
COUNTER_LINE_WIDTH = 50


@contextmanager
def show_progress(title: str, total: int | None, quiet: bool = False) -> Iterator[ProgressCallback]:
    """Yield a callback that reports progress toward `total` steps."""
    if quiet or not sys.stderr.isatty():
        yield _create_log_callback(title, None if quiet else total)
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, detail="")
        yield lambda completed, detail: bar.update(task, completed=completed, detail=detail)


@contextmanager
def show_counter(title: str, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a callback that adds to a displayed item count, for a job of unknown length."""
    is_terminal = sys.stderr.isatty()
    interval = COUNTER_TERMINAL_INTERVAL_SECONDS if is_terminal else COUNTER_LOG_INTERVAL_SECONDS
    start_time = time.monotonic()
    next_print_time = float("inf") if quiet else start_time + interval
    total_count = 0

    def add_count(count: int) -> None:
        nonlocal total_count, next_print_time
        total_count += count
        now = time.monotonic()
        if now > next_print_time:
            next_print_time = now + interval
            rate = total_count / (now - start_time)
            line = f"{title} {total_count:,} ({rate:,.0f} per second)"
            print(line, end="  \r" if is_terminal else "\n", file=sys.stderr, flush=True)

    try:
        yield add_count
    finally:
        if is_terminal and not quiet:  # Erase the counter's line.
            print(" " * COUNTER_LINE_WIDTH, end="\r", file=sys.stderr, flush=True)


def _create_log_callback(title: str, total: int | None) -> ProgressCallback:
    """Return a callback that logs at most MAX_LOG_LINES lines, or none if `total` is None."""
    last_milestone = 0
    last_log_time = time.monotonic()

    def log_progress(completed: int, detail: str) -> None:
        nonlocal last_milestone, last_log_time
        if not total:
            return
        milestone = completed * MAX_LOG_LINES // total
        if milestone <= last_milestone:
            return
        last_milestone = milestone
        # A percentage alone is informative only if the job is slow.
        if detail or time.monotonic() > last_log_time + MIN_LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            logger.info(f"{title} {completed / total:4.0%}  {detail}")

    return log_progress
