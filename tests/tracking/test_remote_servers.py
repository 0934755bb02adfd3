"""A team setup on loopback: an MLflow server on PostgreSQL, and an S3 remote for DVC."""

import os
import shutil
import signal
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.scratch_project import Project, list_executed_stages, run_mlflow_server
from tests.support import find_free_port, is_port_open, wait_until

SECRET = os.urandom(8).hex()
POSTGRES_BIN = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
HAS_TEAM_EXTRA = all(map(find_spec, ("psycopg2", "dvc_s3")))
MOTO_SERVER = shutil.which("moto_server", path=Project.PATH)

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(
        not (HAS_TEAM_EXTRA and POSTGRES_BIN and MOTO_SERVER),
        reason="needs PostgreSQL, moto_server and the team extra",
    ),
]


@pytest.fixture
def database_uri():
    """The URI of a temporary PostgreSQL server."""
    port = find_free_port()
    user = "postgres" if os.getuid() == 0 else None  # PostgreSQL does not run as root.
    address_options = ["-h", "127.0.0.1", "-p", str(port)]

    def is_ready():
        return subprocess.call([POSTGRES_BIN / "pg_isready", "-q", *address_options]) == 0

    with tempfile.TemporaryDirectory() as directory:
        password_file = Path(directory, "password")
        password_file.write_text(SECRET)
        if user:
            shutil.chown(directory, user)
        init_options = ["-U", "team", "-A", "md5", "--pwfile", password_file]
        init_command = [POSTGRES_BIN / "initdb", "data", *init_options]
        subprocess.check_output(init_command, cwd=directory, user=user)
        server_options = ["-D", "data", *address_options, "-k", directory, "-F"]
        server_command = [POSTGRES_BIN / "postgres", *server_options]
        with subprocess.Popen(server_command, cwd=directory, user=user) as server:
            try:
                wait_until(is_ready)
                yield f"postgresql+psycopg2://team:{SECRET}@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGINT)


def test_clone_reruns_no_stage_and_no_secret_is_stored_or_printed(database_uri, tmp_path):
    origin = Project.create_from_working_tree(tmp_path / "origin")
    s3_port = find_free_port()
    s3_url = f"http://127.0.0.1:{s3_port}"
    mlflow_port = find_free_port()
    environment = {
        "MLFLOW_TRACKING_URI": f"http://user:{SECRET}@127.0.0.1:{mlflow_port}",
        "MLFLOW_TRACKING_TOKEN": SECRET,
        "AWS_ACCESS_KEY_ID": "team",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    (tmp_path / "server").mkdir()
    server_host = Project(tmp_path / "server")
    outputs = []
    with (
        server_host.run_in_background(f"moto_server -H 127.0.0.1 -p {s3_port}"),
        run_mlflow_server(server_host, mlflow_port, database_uri),
    ):
        wait_until(lambda: is_port_open(s3_port))
        bucket_script = f"import s3fs; s3fs.S3FileSystem(endpoint_url='{s3_url}').mkdir('images')"
        server_host.run_command(f'python -c "{bucket_script}"', **environment)
        origin.run_command("dvc remote add --default team s3://images/dvc")
        origin.run_command(f"dvc remote modify team endpointurl {s3_url}")
        origin.set_params(source="data/starter-digits", epochs=20)
        for command in (
            "python -m pipeline starter",
            "dvc repro",
            "dvc push",
            "python -m pipeline promote",
        ):
            outputs.append(origin.run_command(command, **environment))
        origin.commit_all()

        clone = Project(tmp_path / "clone")
        server_host.run_command(f"git clone -q {origin.root} {clone.root}")
        outputs.append(clone.run_command("dvc pull", **environment))
        leaderboard = clone.run_command("python -m pipeline runs", **environment)
        outputs.append(leaderboard)
        assert "champion" in leaderboard
        assert list_executed_stages(clone.run_command("dvc repro", **environment)) == []

        score_command = "python -m pipeline score data --output scores.csv --log"
        score_file_contents = set()
        for project, command in (
            (origin, score_command),
            (clone, score_command),
            (clone, f"{score_command} --model models:/starter-digits@champion"),
        ):
            outputs.append(project.run_command(command, **environment))
            score_file_contents.add((project.root / "scores.csv").read_bytes())
        assert len(score_file_contents) == 1

        outputs.append(clone.run_command("python -m pipeline ui --no-browser", **environment))
        libpq_uri = database_uri.replace("+psycopg2", "")
        outputs.append(server_host.run_command(f"{POSTGRES_BIN}/pg_dump {libpq_uri}"))

    # The errors for a stopped server and for a missing database must not show the secret either.
    runs_command = "python -m pipeline runs"
    outputs.append(origin.run_command(runs_command, fails=True, **environment))
    invalid_uri = f"{database_uri}-missing"
    outputs.append(origin.run_command(runs_command, fails=True, MLFLOW_TRACKING_URI=invalid_uri))
    assert SECRET not in "".join(outputs)
    assert not (origin.root / "mlartifacts").exists()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
