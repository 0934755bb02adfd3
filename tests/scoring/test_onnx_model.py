import onnxruntime
import pytest

from pipeline.scoring.onnx_model import OnnxModel
from pipeline.utils.errors import PipelineError


def test_cuda_libraries_are_loaded_before_the_session(monkeypatch):
    calls = []

    def create_session(*_, **__):
        calls.append("session")
        raise RuntimeError("invalid model")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session)
    with pytest.raises(PipelineError, match="invalid model"):
        OnnxModel(b"", device="cuda")
    assert calls == ["preload", "session"]
