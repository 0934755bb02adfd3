"""The key under which a journal stores results. It covers everything that can change a result."""

import hashlib
from importlib import import_module
from pathlib import Path

from pipeline.scoring.predictor import Predictor

PACKAGE_DIRECTORY = Path(__file__).parent.parent
SOURCE_PATTERNS = ("images/**/*.py", "scoring/*.py", "formats/model_metadata.py")
LIBRARY_NAMES = ("PIL", "cv2", "numpy", "onnxruntime", "pi_heif")


def _hash_source_files() -> str:
    digest = hashlib.sha256()
    for pattern in SOURCE_PATTERNS:
        for path in sorted(PACKAGE_DIRECTORY.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


# Computed on import, because a process keeps running the old code after an upgrade.
SOURCE_HASH = _hash_source_files()


def compute_journal_key(predictor: Predictor) -> str:
    """Return a key for the code, the libraries, the model and the options of `predictor`."""
    components = (
        SOURCE_HASH,
        [import_module(name).__version__ for name in LIBRARY_NAMES],
        hashlib.sha256(predictor.model.content).hexdigest(),
        predictor.model.device,
        predictor.confidence_threshold,
        predictor.top_k,
        predictor.includes_probabilities,
    )
    return repr(components)
