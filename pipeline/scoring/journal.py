"""An SQLite journal of results, stored next to the output so that an interrupted job can resume.

A running job only appends one blob per chunk, which is fast. The next job to open the journal
indexes those results by path.
"""

import json
import marshal
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pipeline.scoring.results import ImageResult, SerializedResult, get_file_signature
from pipeline.utils.errors import PipelineError

COMMIT_INTERVAL_SECONDS = 0.25
LOCK_TIMEOUT_SECONDS = 1
CHUNKS_PER_INDEXING_TRANSACTION = 64  # Small transactions need little extra disk space.

# Existing journals fix the table and column names:
# - `job` holds the key of the job that wrote the results.
# - `noted` holds the appended chunks, each a marshaled list of (path, ImageResult as a tuple).
# - `verdicts` holds the indexed results. `stamp` is the file signature, and `more` is the JSON
#   array [runners_up, probabilities], or NULL if both are empty.
SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS job (key TEXT);
    CREATE TABLE IF NOT EXISTS noted (number INTEGER PRIMARY KEY, chunk BLOB);
    CREATE TABLE IF NOT EXISTS verdicts (
        path BLOB PRIMARY KEY, stamp TEXT, label TEXT, confidence REAL, status TEXT, detail TEXT,
        more TEXT
    ) WITHOUT ROWID;
"""


class Journal:
    def __init__(self, connection: sqlite3.Connection, key: str) -> None:
        """Prepare the tables, and discard results that were stored under a different `key`.

        `key` must identify everything that affects a result, other than the image file.
        """
        self._connection = connection
        self._next_commit_time = 0.0
        connection.executescript(SCHEMA)
        if connection.execute("SELECT key FROM job").fetchall() != [(key,)]:
            for table in ("noted", "verdicts", "job"):
                connection.execute(f"DELETE FROM {table}")
            connection.execute("INSERT INTO job VALUES (?)", (key,))
        connection.commit()
        self._index_appended_chunks()
        self._has_previous_results = not self.is_empty()
        self.keep_on_close = True

    def is_empty(self) -> bool:
        query = "SELECT 1 FROM verdicts UNION ALL SELECT 1 FROM noted LIMIT 1"
        return not self._connection.execute(query).fetchone()

    def load_results(self, paths: list[str]) -> dict[str, ImageResult]:
        """Return, by path, the results of previous jobs for files that have not changed since."""
        if not self._has_previous_results:
            return {}
        placeholders = ",".join("?" * len(paths))
        query = f"SELECT * FROM verdicts WHERE path IN ({placeholders})"
        rows = self._connection.execute(query, list(map(os.fsencode, paths)))
        results = {}
        for encoded_path, signature, label, confidence, status, detail, extra_json in rows:
            path = os.fsdecode(encoded_path)
            if signature != get_file_signature(path):
                continue
            if extra_json:
                runners_up, probabilities = json.loads(extra_json)
                runners_up = tuple(map(tuple, runners_up))
                probabilities = tuple(probabilities)
            else:
                runners_up = probabilities = ()
            results[path] = ImageResult(
                signature, label, confidence, status, detail, runners_up, probabilities
            )
        return results

    def append_results(self, results: dict[str, ImageResult]) -> None:
        """Store the results of files, by path. Errors are omitted, as they may be transient."""
        entries = [
            (path, tuple(result))  # `marshal` rejects a NamedTuple.
            for path, result in results.items()
            if result.file_signature and result.status != "error"
        ]
        if entries:
            statement = "INSERT INTO noted (chunk) VALUES (?)"
            self._connection.execute(statement, (marshal.dumps(entries),))
        if time.monotonic() > self._next_commit_time:
            self.commit_results()

    def commit_results(self) -> None:
        self._connection.commit()
        self._next_commit_time = time.monotonic() + COMMIT_INTERVAL_SECONDS

    def _index_appended_chunks(self) -> None:
        """Move the chunks to the indexed table, oldest first, so that the latest result wins."""
        connection = self._connection
        query = f"SELECT * FROM noted ORDER BY number LIMIT {CHUNKS_PER_INDEXING_TRANSACTION}"
        while chunks_by_number := dict(connection.execute(query)):
            rows = (
                _create_indexed_row(path, result)
                for chunk in chunks_by_number.values()
                for path, result in marshal.loads(chunk)
            )
            connection.executemany("INSERT OR REPLACE INTO verdicts VALUES (?,?,?,?,?,?,?)", rows)
            connection.execute("DELETE FROM noted WHERE number <= ?", (max(chunks_by_number),))
            connection.commit()


def _create_indexed_row(path: str, result: SerializedResult) -> tuple[object, ...]:
    signature, label, confidence, status, detail, runners_up, probabilities = result
    extra_json = json.dumps((runners_up, probabilities)) if runners_up or probabilities else None
    return os.fsencode(path), signature, label, confidence, status, detail, extra_json


@contextmanager
def open_journal(output_path: Path, key: str) -> Iterator[Journal]:
    """Yield the journal of `output_path`. It also locks the output against other jobs.

    Set `keep_on_close` to False to delete the journal on exit. After an exception, the journal is
    kept if it has any results.
    """
    journal_path = output_path.with_name(f".{output_path.name}.journal")
    try:
        with closing(sqlite3.connect(journal_path, timeout=LOCK_TIMEOUT_SECONDS)) as connection:
            journal = Journal(connection, key)
            try:
                yield journal
            except BaseException:
                journal.keep_on_close = not journal.is_empty()
                raise
            finally:
                if not journal.keep_on_close:
                    connection.close()
                    journal_path.unlink()
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise PipelineError(
                f"Another job is writing {output_path}. Wait for it, or choose another output file."
            ) from error
        if error.sqlite_errorname in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            hint = "Delete it to restart the job from the beginning."
        else:
            hint = "If the disk is full, free some space and run the same command to resume."
        raise PipelineError(f"Cannot use the journal {journal_path}: {error}. {hint}") from error
