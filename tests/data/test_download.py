"""Downloads, retries, mirrors and the cache, against a local HTTP server."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pipeline.config.descriptor import Descriptor
from pipeline.data import download
from pipeline.utils.errors import PipelineError
from tests.support import find_free_port

CONTENT = bytes(range(256)) * 100
INVALID_BODIES = {"truncated": CONTENT[:99], "corrupt": CONTENT[::-1]}


@pytest.fixture
def server():
    """A server that consumes one of its `failures` per request, and then serves CONTENT.

    A failure is an HTTP status code or a key of INVALID_BODIES.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            failure = server.failures.pop(0) if server.failures else None
            self.send_response(failure if isinstance(failure, int) else 200)
            self.send_header("Content-Length", len(CONTENT))
            self.end_headers()
            self.wfile.write(INVALID_BODIES.get(failure, CONTENT))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failures = []
        server.requested_paths = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(
            target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        )
        thread.start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
    return tmp_path / "cache/toy"


def fetch_archive(*addresses):
    archive = {"name": "archive.gz", "sha256": hashlib.sha256(CONTENT).hexdigest()}
    descriptor = Descriptor(
        format="cifar", classes=["a", "b"], files={"archive": archive}, addresses=list(addresses)
    )
    return download.fetch_files("toy", descriptor)["archive"]


def test_cached_file_is_not_downloaded_again(server):
    assert fetch_archive(server.url).read_bytes() == CONTENT
    assert fetch_archive(server.url).read_bytes() == CONTENT
    assert server.requested_paths == ["/archive.gz"]


def test_transient_errors_are_retried(server):
    server.failures = [503, "truncated"]
    assert fetch_archive(server.url).read_bytes() == CONTENT


@pytest.mark.parametrize("failure", [404, "corrupt"])
def test_permanent_error_falls_back_to_the_next_address(server, failure):
    server.failures = [failure]
    assert fetch_archive(f"{server.url}/one", f"{server.url}/two").read_bytes() == CONTENT
    assert server.requested_paths == ["/one/archive.gz", "/two/archive.gz"]


@pytest.mark.parametrize(
    ("failure", "message"), [("truncated", "interrupted"), ("corrupt", "SHA-256")]
)
def test_invalid_download_is_reported_and_not_cached(server, cache_directory, failure, message):
    server.failures = [failure] * 3
    with pytest.raises(PipelineError, match=rf"archive\.gz: .*{message}"):
        fetch_archive(server.url)
    assert not list(cache_directory.iterdir())


def test_corrupt_cache_entry_is_replaced(server):
    fetch_archive(server.url).write_bytes(b"corrupt")
    assert fetch_archive(server.url).read_bytes() == CONTENT


def test_connection_error_gives_offline_instructions_without_the_password(cache_directory, caplog):
    with pytest.raises(PipelineError) as error:
        fetch_archive(f"http://me:secret@127.0.0.1:{find_free_port()}")
    assert f"put these files in {cache_directory}" in str(error.value)
    assert "\n  archive.gz" in str(error.value)
    assert "retrying" in caplog.text
    assert "secret" not in str(error.value) + caplog.text


def test_mirror_directory_replaces_the_addresses(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_MIRROR", str(tmp_path))
    with pytest.raises(PipelineError, match="no such file"):
        fetch_archive(server.url)
    (tmp_path / "archive.gz").write_bytes(CONTENT)
    assert fetch_archive(server.url).read_bytes() == CONTENT
    assert not server.requested_paths


def test_mirror_can_be_a_url(server, monkeypatch):
    monkeypatch.setenv("PIPELINE_MIRROR", f"{server.url}/mirror/")
    server.failures = [404]
    assert fetch_archive().read_bytes() == CONTENT
    assert server.requested_paths == ["/mirror/toy/archive.gz", "/mirror/archive.gz"]
