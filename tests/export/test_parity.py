import pytest

from pipeline.export.novelty import NoveltyScorer
from pipeline.export.onnx_graph import InferenceModule
from pipeline.export.parity import check_parity
from pipeline.scoring.onnx_model import OnnxModel
from pipeline.utils.errors import PipelineError
from tests.support import extract_features


def test_parity_check_passes_only_for_the_exported_module(export_result, network, digits):
    model = OnnxModel(export_result.fp32_bytes)
    val_split = digits.splits["val"]
    novelty = NoveltyScorer(extract_features(network, val_split))
    exported_module = InferenceModule(network, temperature=0.5, novelty=novelty)
    assert check_parity(exported_module, model, val_split.images) < 1e-4
    different_module = InferenceModule(network, temperature=0.53, novelty=novelty)
    with pytest.raises(PipelineError, match="disagrees"):
        check_parity(different_module, model, val_split.images)
