import numpy as np

from pipeline.export.int8.weight_rounding import PatchMoments, quantize_filters


def test_error_compensation_is_more_accurate_than_rounding_to_nearest():
    filter_count = 16
    filter_length = 70
    rng = np.random.default_rng(0)
    low_rank_values = rng.normal(size=(2000, 10)) @ rng.normal(size=(10, filter_length))
    patches = (low_rank_values * 9 + 50).astype(np.float32)
    filters = rng.normal(size=(filter_count, filter_length)).astype(np.float32)
    moments = PatchMoments(filter_length)
    moments.add_patches(patches)
    mean, covariance = moments.compute_quantized_moments(
        scales=np.ones(filter_length, np.float32), offsets=np.zeros(filter_length, np.float32)
    )

    quantized = quantize_filters(filters, np.zeros(filter_count, np.float32), mean, covariance)

    quantized_outputs = (patches @ quantized.weights.T + quantized.bias) * quantized.scales
    compensated_errors = quantized_outputs - patches @ filters.T
    scales = quantized.scales[:, None]
    nearest_filters = np.rint(filters / scales) * scales
    nearest_errors = patches @ (nearest_filters - filters).T
    assert abs(compensated_errors).mean() < nearest_errors.std(0).mean() / 3
