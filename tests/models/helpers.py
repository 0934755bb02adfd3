"""Network construction that the tests of this package share."""

from pipeline.models.network import Network
from tests.support import create_recipe


def build_network(*layers, size=28):
    """Return an untrained ten-class network of `layers` for grayscale images."""
    return Network(create_recipe(list(layers)), (size, size, 1), 10)
