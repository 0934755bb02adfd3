"""Choosing the port of the MLflow UI."""

import socket

import pytest

from pipeline.tracking.ui import HOST, find_free_port
from pipeline.utils.errors import PipelineError


def test_port_in_use_is_skipped():
    with socket.create_server((HOST, 0)) as server:
        port = server.getsockname()[1]
        assert find_free_port(range(port, port + 20)) > port
        with pytest.raises(PipelineError, match="--port"):
            find_free_port(range(port, port + 1))
    assert find_free_port(range(port, port + 20)) == port
