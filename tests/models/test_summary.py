from pipeline.models.summary import COLUMNS, build_summary_rows, summarize_layers
from tests.models.helpers import build_network
from tests.support import build_recipe_network


def test_summary_matches_known_values_of_conv3_fc64():
    all_layers = summarize_layers(build_recipe_network("conv3-fc64"))
    layers = [layer for layer in all_layers if layer.parameter_count]
    assert [layer.parameter_count for layer in layers] == [320, 18_496, 200_768, 650]
    assert [layer.multiply_add_count for layer in layers] == [225_792, 3_612_672, 200_704, 640]
    assert [layer.receptive_field for layer in layers] == [3, 8, 34, 34]
    second_conv_row = build_summary_rows(layers)[1]
    assert second_conv_row[COLUMNS.index("Output")] == "14 x 14 x 64"


def test_explicit_flatten_does_not_change_the_receptive_field():
    with_flatten = summarize_layers(build_network("max_pool", "flatten"))
    without_flatten = summarize_layers(build_network("max_pool"))
    assert with_flatten[-1].receptive_field == 28
    assert without_flatten[-1].receptive_field == 28


def test_stride_that_drops_pixels_gets_a_warning():
    layers = summarize_layers(build_recipe_network("cifar-quick"))
    first_warning, *other_warnings = (layer.warning for layer in layers if "pool" in layer.name)
    assert "drops 1 px" in first_warning
    assert "(32 - 3 + 0) / 2 + 1 = 15.5" in first_warning
    assert other_warnings == ["", ""]
