"""Protection of users' files: a command replaces only its own unmodified output.

The hidden file `.NAME.sha256` next to an output holds the digests of the content that a command
wrote to it, one per line.
"""

from pathlib import Path

from pipeline.utils.errors import PipelineError
from pipeline.utils.files import hash_file, write_atomically


class OverwriteError(PipelineError):
    """Replacing a file would discard content that this program did not write."""


def require_replaceable(target: Path) -> list[str]:
    """Raise OverwriteError unless `target` is missing, empty or an unmodified output.

    Return the digests that must stay on record until `target` is replaced.
    """
    if not target.exists() or not target.stat().st_size:
        return []
    digest_path = _get_digest_path(target)
    if digest_path.exists():
        digest = hash_file(target)
        if digest in digest_path.read_text(errors="replace").split():
            return [digest]
        reason = "has changed since this program wrote it"
    else:
        reason = "exists, and there is no record that this program wrote it"
    raise OverwriteError(
        f"{target} {reason}, so it was left unchanged. "
        "Move it, or pass --force (force=True in Python) to overwrite it."
    )


def replace_output(source: Path, target: Path, force: bool = False) -> None:
    """Rename `source` to `target`, which must be replaceable unless `force` is set."""
    digests = [hash_file(source)]
    try:
        digests += require_replaceable(target)
    except OverwriteError:
        if not force:
            raise
    # Both digests are recorded before the rename, so `target` stays replaceable after a kill.
    with write_atomically(_get_digest_path(target)) as temp_path:
        temp_path.write_text("".join(f"{digest}\n" for digest in digests))
    source.replace(target)


def _get_digest_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.sha256")
