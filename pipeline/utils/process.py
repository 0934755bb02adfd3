"""Process start-up and exit: signal handling, faster imports, and exit statuses for errors."""

import gc
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pipeline.utils.errors import Interrupted, PipelineError

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SIGNAL_EXIT_STATUS_BASE = 128  # By shell convention, the exit status is this plus the signal.


@contextmanager
def handle_stop_signals(handler: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    """Install `handler` for SIGINT and SIGTERM, and restore the previous handlers on exit."""
    previous_handlers = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def optimize_imports() -> Iterator[None]:
    """Disable garbage collection and defer stop signals during a block of imports.

    Imports create millions of objects and no garbage, so collection only slows them down. An
    interrupted import can look like a broken installation, or leave a lock unreleased.
    """
    deferred_signals: list[int] = []
    gc.disable()
    try:
        with handle_stop_signals(lambda number, _frame: deferred_signals.append(number)):
            yield
    finally:
        gc.freeze()
        gc.enable()
        if deferred_signals:
            signal.raise_signal(deferred_signals[0])


def _raise_interrupted(signal_number: int, _frame: object) -> None:
    raise Interrupted(signal_number)


@contextmanager
def handle_exit() -> Iterator[None]:
    """Convert stop signals and expected errors to a message and a non-zero exit status."""
    # By default, Lightning exits with status 0 on SIGTERM, which DVC records as success.
    for number in STOP_SIGNALS:
        signal.signal(number, _raise_interrupted)
    try:
        yield
    except Interrupted as interruption:
        signal_name = signal.Signals(interruption.signal_number).name
        logger.info(f"Stopped by {signal_name}. Run the command again to resume.")
        sys.exit(SIGNAL_EXIT_STATUS_BASE + interruption.signal_number)
    except BrokenPipeError:  # The reading process, such as `head`, closed the pipe.
        sys.stdout = None  # Otherwise Python reports the error again when it flushes on exit.
        sys.exit(1)
    except PipelineError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        sys.exit(f"Error: {message}")
