"""Creating and migrating the store's database."""

import errno
import logging
import os
import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
from alembic import command
from mlflow.store.db import utils as mlflow_database
from sqlalchemy import create_engine, make_url

from pipeline.tracking.database import SchemaError, prepare_server_database
from pipeline.tracking.store import TrackingError, open_store
from tests.scratch_project import Project

pytestmark = pytest.mark.integration

OLD_REVISION = "89d3d66ed43f"
INSERT_EXPERIMENT = (
    "INSERT INTO experiments (experiment_id, name, lifecycle_stage) VALUES (7, 'old', 'active')"
)


def execute_sql(database_file, statement):
    with closing(sqlite3.connect(database_file, timeout=0)) as connection, connection:
        return connection.execute(statement).fetchall()


def read_revision(database_file):
    ((revision,),) = execute_sql(database_file, "SELECT version_num FROM alembic_version")
    return revision


@cache
def create_old_database():
    with tempfile.TemporaryDirectory() as directory:
        uri = f"sqlite:///{directory}/mlflow.db"
        mlflow_database.InitialBase.metadata.create_all(create_engine(uri))
        command.upgrade(mlflow_database._get_alembic_config(uri), OLD_REVISION)
        execute_sql(Path(directory, "mlflow.db"), INSERT_EXPERIMENT)
        return Path(directory, "mlflow.db").read_bytes()


@pytest.fixture
def old_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    database_file = tmp_path / "mlflow.db"
    database_file.write_bytes(create_old_database())
    return database_file


def test_old_database_is_backed_up_and_migrated_once(old_database, caplog):
    with caplog.at_level(logging.INFO):
        open_store()
    assert open_store().client.get_experiment("7").name == "old"
    (backup_file,) = old_database.parent.glob("mlflow.db.backup-*")
    assert str(backup_file) in caplog.text
    assert read_revision(backup_file) == OLD_REVISION
    assert execute_sql(backup_file, "SELECT name FROM experiments") == [("old",)]


def test_concurrent_processes_migrate_the_database_once(old_database):
    code = "from pipeline.tracking.store import open_store; open_store()"
    project = Project(old_database.parent)
    processes = [project.start_command(f"python -c '{code}'") for _ in range(2)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert sum("mlflow.db.backup-" in output for output in outputs) == 1


def test_failed_migration_changes_nothing(old_database, monkeypatch):
    def drop_table_and_fail(engine):
        execute_sql(engine.url.database, "DROP TABLE experiments")
        raise OSError("No space left on device")

    monkeypatch.setattr(mlflow_database, "_upgrade_db", drop_table_and_fail)
    with pytest.raises(TrackingError, match="No space left"):
        open_store()
    assert old_database.read_bytes() == create_old_database()


def test_migration_blocks_writers_but_not_readers(old_database, monkeypatch):
    revisions = []

    def access_database(_engine):
        revisions.append(read_revision(old_database))
        execute_sql(old_database, "DELETE FROM experiments")

    monkeypatch.setattr(mlflow_database, "_upgrade_db", access_database)
    with pytest.raises(TrackingError, match="database is locked"):
        open_store()
    assert revisions == [OLD_REVISION]


def test_database_of_a_newer_mlflow_is_rejected_unchanged(old_database):
    execute_sql(old_database, "UPDATE alembic_version SET version_num = 'ffffffffffff'")
    content = old_database.read_bytes()
    with pytest.raises(TrackingError, match="newer MLflow"):
        open_store()
    assert old_database.read_bytes() == content


def test_old_server_database_is_rejected_unchanged(old_database):
    with pytest.raises(SchemaError, match="Back it up"):
        prepare_server_database(make_url(f"sqlite:///{old_database}"))
    assert old_database.read_bytes() == create_old_database()


def test_database_is_created_without_hard_links(tmp_path, monkeypatch):
    def reject_link(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", reject_link)
    monkeypatch.chdir(tmp_path)
    assert open_store().experiment_id == "1"
