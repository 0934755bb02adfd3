import numpy as np

from pipeline.export.int8.fp32_fallback import add_fp32_fallback, compute_logit_margins
from pipeline.export.int8.graph_rewrites import optimize_graph
from pipeline.export.int8.quantizer import quantize_model
from tests.export.helpers import build_fp32_graph, run_graph


def test_only_known_low_margin_images_use_the_fallback_in_any_batch(network, digits):
    images = np.array(digits.splits["val"].images[:200])
    fp32_graph = optimize_graph(build_fp32_graph(network, digits.splits["train"].images[:200]))
    int8_graph = quantize_model(fp32_graph, images)
    fp32_probabilities = run_graph(fp32_graph, images).probabilities
    int8_outputs = run_graph(int8_graph, images)
    int8_probabilities = int8_outputs.probabilities
    margins = compute_logit_margins(int8_probabilities, ranked_by=int8_probabilities)
    margin_threshold = np.quantile(margins, 0.3)
    unknown_threshold = np.median(int8_outputs.novelty)
    needs_fallback = (margins < margin_threshold) & (int8_outputs.novelty <= unknown_threshold)
    expected = np.where(needs_fallback[:, None], fp32_probabilities, int8_probabilities)
    assert needs_fallback.any()
    assert not np.allclose(expected, int8_probabilities, atol=1e-5)

    fallback_graph = add_fp32_fallback(int8_graph, fp32_graph, margin_threshold, unknown_threshold)

    for rows in (slice(None), needs_fallback, ~needs_fallback, slice(1)):
        actual = run_graph(fallback_graph, images[rows]).probabilities
        assert np.allclose(actual, expected[rows], atol=1e-5)
