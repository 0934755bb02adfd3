"""Prepare the database of an MLflow store: create it, migrate its schema and update its paths.

MLflow creates and migrates a database in place, without a lock or a backup, so a concurrent
process or a kill corrupts it. These functions run first and leave MLflow nothing to do.
"""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from mlflow.store.db import utils as mlflow_database
from sqlalchemy import URL, Engine

from pipeline.tracking.locks import get_project_lock
from pipeline.utils.files import temporary_sibling_path, write_atomically

logger = logging.getLogger(__name__)

SQLITE_LOCK_TIMEOUT_SECONDS = 30
# This tag is set on experiments whose artifact directory moves together with the database file.
LOCAL_ARTIFACTS_TAG = "artifacts_beside_store"


class PathColumn(NamedTuple):
    """A column in which MLflow's database stores absolute artifact paths."""

    table: str
    name: str
    row_filter: str


PATH_COLUMNS = (
    PathColumn("experiments", "artifact_location", "experiment_id = :experiment_id"),
    PathColumn("runs", "artifact_uri", "experiment_id = :experiment_id"),
    PathColumn("logged_models", "artifact_location", "experiment_id = :experiment_id"),
    PathColumn("model_versions", "storage_location", "true"),
)


class SchemaError(Exception):
    """The database has a schema that this process must not migrate."""


def prepare_sqlite_database(database_file: Path) -> None:
    """Create or migrate `database_file`, unless it has the schema of the installed MLflow."""
    url = _create_sqlite_url(database_file)
    if database_file.exists() and _is_latest_revision(_read_revision(url)):
        return
    database_file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database_file}.lock"):
        # Another process may have done the work while this one waited for the lock.
        if not database_file.exists():
            with write_atomically(database_file) as temp_path:
                _upgrade_schema(_create_sqlite_url(temp_path))
        elif not _is_latest_revision(_read_revision(url)):
            _migrate_sqlite_database(database_file)


def prepare_server_database(url: URL) -> None:
    """Create the tables of an empty database. Reject an old one, which cannot be backed up here."""
    with get_project_lock("database"):
        revision = _read_revision(url)
        if revision is None:
            _upgrade_schema(url)
        elif not _is_latest_revision(revision):
            raise SchemaError(
                f"the database has the schema of an older MLflow (revision {revision}). Back it "
                "up, then migrate it with `mlflow db upgrade DATABASE_URI`."
            )


def update_artifact_paths(database_file: Path, artifact_location: str) -> None:
    """Rewrite the absolute paths that MLflow stores, if the project has been moved or copied."""
    with _connect_sqlite(database_file) as connection, connection:
        moved_experiments = connection.execute(
            "SELECT experiment_id, artifact_location FROM experiments JOIN experiment_tags "
            "USING (experiment_id) WHERE key = ? AND artifact_location != ?",
            (LOCAL_ARTIFACTS_TAG, artifact_location),
        ).fetchall()
        for experiment_id, old_location in moved_experiments:
            values = {"old": old_location, "new": artifact_location, "experiment_id": experiment_id}
            for column in PATH_COLUMNS:
                connection.execute(
                    f"UPDATE {column.table} SET {column.name} = replace({column.name}, :old, :new) "
                    f"WHERE {column.row_filter}",
                    values,
                )


def _migrate_sqlite_database(database_file: Path) -> None:
    """Migrate a copy and write it back in one transaction, so that a failure changes nothing."""
    backup_file = Path(f"{database_file}.backup-{time.strftime('%Y%m%d-%H%M%S')}")
    logger.info(f"Migrating {database_file} to the schema of the installed MLflow.")
    with (
        temporary_sibling_path(database_file) as migrated_file,
        _connect_sqlite(database_file) as database,
    ):
        # Hold the write lock until the connection closes: the copy would lack any later write.
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN IMMEDIATE; ROLLBACK;")
        _copy_database(database, migrated_file)
        _upgrade_schema(_create_sqlite_url(migrated_file))
        with write_atomically(backup_file) as temp_path:
            _copy_database(database, temp_path)
        with _connect_sqlite(migrated_file) as migrated_database:
            migrated_database.backup(database)
    logger.warning(f"An older MLflow cannot open the migrated database. Its backup: {backup_file}")


def _copy_database(source: sqlite3.Connection, output_file: Path) -> None:
    with _connect_sqlite(output_file) as destination:
        source.backup(destination)


def _is_latest_revision(revision: str | None) -> bool:
    """Return whether the installed MLflow uses `revision`. Raise if it does not know it."""
    migrations = ScriptDirectory.from_config(mlflow_database._get_alembic_config(db_url=""))
    if revision and revision not in {script.revision for script in migrations.walk_revisions()}:
        raise SchemaError(
            f"the database has the schema of a newer MLflow (revision {revision}). "
            "Run `pip install --upgrade mlflow`."
        )
    return revision == migrations.get_current_head()


def _read_revision(url: URL) -> str | None:
    """Return the Alembic revision of the schema, or None for a database without one."""
    with _open_engine(url) as engine, engine.connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()


def _upgrade_schema(url: URL) -> None:
    with _open_engine(url) as engine:
        mlflow_database._initialize_tables(engine)


@contextmanager
def _open_engine(url: URL) -> Iterator[Engine]:
    engine = mlflow_database.create_sqlalchemy_engine(url.render_as_string(hide_password=False))
    try:
        yield engine
    finally:
        engine.dispose()


def _create_sqlite_url(database_file: Path) -> URL:
    query = {"timeout": str(SQLITE_LOCK_TIMEOUT_SECONDS)}
    return URL.create("sqlite", database=str(database_file), query=query)


def _connect_sqlite(database_file: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(database_file, timeout=SQLITE_LOCK_TIMEOUT_SECONDS))
