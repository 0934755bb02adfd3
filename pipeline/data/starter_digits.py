"""The starter dataset: mnist-5k test images as dark-on-white BMP files with reproducible bytes."""

from pathlib import Path

from PIL import Image

from pipeline.config.descriptor import load_descriptor
from pipeline.data.download import fetch_files
from pipeline.data.readers import read_published_splits

IMAGES_PER_CLASS = 22
# DVC's hash of a data/ directory that contains only the starter digits.
STARTER_DVC_HASH = "d7ab29b9c1a6cfb383517ddfac1e0e2d.dir"


def write_starter_digits(descriptor_path: Path, output_directory: Path) -> None:
    descriptor = load_descriptor(descriptor_path)
    test_split = read_published_splits(
        descriptor, fetch_files(descriptor_path.stem, descriptor)
    ).test
    for label, class_name in enumerate(descriptor.classes):
        class_directory = output_directory / class_name
        class_directory.mkdir(parents=True)
        images = test_split.images[test_split.labels == label][:IMAGES_PER_CLASS]
        for index, image in enumerate(images):
            inverted_image = Image.fromarray(255 - image[..., 0])
            inverted_image.save(class_directory / f"{class_name}-{index:02}.bmp")
