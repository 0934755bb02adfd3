"""Serve the MLflow UI on the loopback interface."""

import json
import logging
import os
import socket
import subprocess
import sys
import time
import webbrowser
from contextlib import suppress

from pipeline.tracking.store import Store, tracking_errors
from pipeline.utils.errors import Interrupted, PipelineError, redact_credentials

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
DEFAULT_PORTS = range(5000, 5100)  # On macOS, the AirPlay Receiver listens on 5000.
POLL_INTERVAL_SECONDS = 0.1
DISPLAYED_PARAMS = ("data.name", "seed", "train.epochs", "train.lr", "train.recipe")
VIEW_STATE_TAG = "mlflow.sharedViewState.pipeline"
VIEW_STATE = {
    "selectedColumns": [
        "metrics.`val_accuracy`",
        *(f"params.`{name}`" for name in DISPLAYED_PARAMS),
    ]
}


def serve_ui(store: Store, port: int | None, open_browser: bool) -> None:
    """Print the URL of the runs table. Unless the store is a server, serve it until interrupted."""
    with tracking_errors(store.uri):
        # Without a saved view, the runs table opens with no metric or parameter columns.
        store.client.set_experiment_tag(store.experiment_id, VIEW_STATE_TAG, json.dumps(VIEW_STATE))
    query = "workflowType=machine_learning&viewStateShareKey=pipeline"
    page_path = f"/#/experiments/{store.experiment_id}/runs?{query}"
    if store.uri.startswith(("http://", "https://")):  # A tracking server already serves the UI.
        _show_url(redact_credentials(store.uri.rstrip("/")) + page_path, open_browser)
        return

    if port is None:
        port = find_free_port(DEFAULT_PORTS)
    elif _is_port_open(port):
        raise PipelineError(f"Port {port} is in use. Choose another port with --port.")
    with _start_server(store.uri, port) as server:
        try:
            while server.poll() is None and not _is_port_open(port):
                time.sleep(POLL_INTERVAL_SECONDS)
            if server.poll() is None:
                _show_url(f"http://{HOST}:{port}{page_path}", open_browser)
                logger.info("Press Ctrl-C to stop the server.")
            if exit_status := server.wait():
                raise PipelineError(
                    f"The MLflow server exited with status {exit_status}. See its messages above."
                )
        except Interrupted:
            pass  # Ctrl-C is the normal way to stop the server.
        finally:
            server.terminate()


def find_free_port(ports: range) -> int:
    for port in ports:
        with suppress(OSError), socket.socket() as probe:
            # This ignores the closed connections of a previous server. On other systems, it would
            # also ignore a server that listens on all interfaces.
            if sys.platform == "linux":
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((HOST, port))
            return port
    raise PipelineError(f"Ports {ports[0]} to {ports[-1]} are in use. Choose a port with --port.")


def _start_server(store_uri: str, port: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port)]
    options = ["--workers", "1", "--no-serve-artifacts", "--uvicorn-opts", "--log-level warning"]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_LOGGING_LEVEL": "WARNING",
        "PYTHONWARNINGS": "ignore",
        **os.environ,
        # The URI may contain a password, so it must not appear on the command line.
        "MLFLOW_BACKEND_STORE_URI": store_uri,
    }
    return subprocess.Popen([*command, *options], env=environment, stdout=subprocess.DEVNULL)


def _show_url(url: str, open_browser: bool) -> None:
    print(f"The MLflow UI is at {url}", flush=True)
    if open_browser:
        webbrowser.open(url)


def _is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
