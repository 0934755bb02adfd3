"""Detection of resized or re-encoded duplicates by comparing thumbnails."""

import tempfile
from array import array
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.images.spec import Pixels

THUMBNAIL_SIZE = 32
THUMBNAIL_SHAPE = (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)
THUMBNAIL_BYTES = THUMBNAIL_SIZE * THUMBNAIL_SIZE * 3
# From this image size in pixels, compression artifacts barely affect the thumbnail.
MIN_HIGH_RESOLUTION = 4 * THUMBNAIL_SIZE
MIN_MEDIUM_RESOLUTION = 56

# The nearest-neighbor search for candidate pairs.
SIGNATURE_SIZE = 4
NEIGHBOR_COUNT = 6
MAX_SEARCH_ROUNDS = 4
QUERY_BATCH_SIZE = 4096

# In gray levels. Duplicates of photos and scans measure less than half of each limit.
MAX_SIGNATURE_RMS_DIFFERENCE = 3
MAX_LUMA_DIFFERENCE = 20
MAX_CHROMA_DIFFERENCE = 6
# The standard deviation of the luma difference, as a fraction of the images' contrast.
MAX_RELATIVE_DIFFERENCE = 0.1


class Thumbnail(NamedTuple):
    pixels: Pixels  # THUMBNAIL_SHAPE, in YCrCb
    signature: bytes  # the luma at SIGNATURE_SIZE x SIGNATURE_SIZE, as float32
    resolution: int  # the smaller of the image's height and width


def create_thumbnail(image: Pixels) -> Thumbnail:
    resized = _resize_to_square(image, THUMBNAIL_SIZE)
    rgb = resized if resized.ndim == 3 else cv2.cvtColor(resized, cv2.COLOR_GRAY2RGB)
    pixels = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb), np.uint8)
    signature = _resize_to_square(pixels[..., 0].astype(np.float32), SIGNATURE_SIZE)
    return Thumbnail(pixels, signature.tobytes(), min(image.shape[:2]))


def is_duplicate_pair(first_pixels: Pixels, second_pixels: Pixels, resolution: int) -> bool:
    """Return whether two thumbnails show the same image; `resolution` is the lower of the two.

    The limits apply to every grid cell, so a small defect or a color change distinguishes images.
    """
    # Cells narrower than about 4 image pixels would be sensitive to resizing blur.
    if resolution >= MIN_HIGH_RESOLUTION:
        grid_size = THUMBNAIL_SIZE
        luma_limit = MAX_LUMA_DIFFERENCE
        chroma_limit = MAX_CHROMA_DIFFERENCE
    elif resolution >= MIN_MEDIUM_RESOLUTION:
        grid_size = THUMBNAIL_SIZE // 2
        luma_limit = MAX_LUMA_DIFFERENCE
        chroma_limit = 2 * MAX_CHROMA_DIFFERENCE
    else:
        grid_size = THUMBNAIL_SIZE // 4
        luma_limit = MAX_LUMA_DIFFERENCE // 2
        chroma_limit = 2 * MAX_CHROMA_DIFFERENCE
    first = _resize_to_square(first_pixels.astype(np.float32), grid_size)
    second = _resize_to_square(second_pixels.astype(np.float32), grid_size)

    luma_difference = first[..., 0] - second[..., 0]
    if abs(luma_difference).max() > luma_limit:
        return False
    # The constant gives uniform images a nonzero tolerance.
    contrast_sum = first[..., 0].std() + second[..., 0].std() + 4
    if luma_difference.std() > MAX_RELATIVE_DIFFERENCE * contrast_sum / 2:
        return False
    # JPEG subsamples chroma, so it is compared on a coarser grid.
    chroma_difference = _resize_to_square(first - second, grid_size // 2)[..., 1:]
    return bool(abs(chroma_difference).max() <= chroma_limit)


class DuplicateIndex:
    """One thumbnail per distinct file, with pixels in a temporary file and signatures in memory."""

    def __init__(self) -> None:
        self._pixel_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._resolution_by_digest: dict[str, int] = {}
        self._signatures = array("f")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pixel_file.close()

    def add_thumbnail(self, digest: str, thumbnail: Thumbnail) -> None:
        if digest not in self._resolution_by_digest:
            self._resolution_by_digest[digest] = thumbnail.resolution
            self._signatures.frombytes(thumbnail.signature)
            self._pixel_file.write(thumbnail.pixels.data)

    def find_originals(self) -> dict[str, str]:
        """Map each duplicate's digest to the digest of the largest image in its duplicate group."""
        digests = list(self._resolution_by_digest)
        resolutions = list(self._resolution_by_digest.values())
        originals: dict[str, str] = {}
        for group in self._find_duplicate_groups(resolutions):
            largest = max(group, key=lambda index: (resolutions[index], digests[index]))
            originals |= {digests[index]: digests[largest] for index in group}
        return originals

    def _find_duplicate_groups(self, resolutions: list[int]) -> list[set[int]]:
        from scipy.cluster.hierarchy import DisjointSet

        signatures = np.frombuffer(self._signatures, np.float32).reshape(-1, SIGNATURE_SIZE**2)
        groups = DisjointSet()
        active_indices = np.arange(len(resolutions))
        # Many duplicates of one image fill each other's neighbor lists, so the search is repeated
        # with one representative per group.
        for _ in range(MAX_SEARCH_ROUNDS):
            has_merged = False
            pairs = active_indices[_find_candidate_pairs(signatures[active_indices])]
            for first, second in pairs.tolist():
                if first in groups and second in groups and groups.connected(first, second):
                    continue
                resolution = min(resolutions[first], resolutions[second])
                if is_duplicate_pair(
                    self._read_pixels(first), self._read_pixels(second), resolution
                ):
                    groups.add(first)
                    groups.add(second)
                    has_merged |= groups.merge(first, second)
            if not has_merged:
                break
            merged_indices = [index for index in groups if groups[index] != index]
            active_indices = np.setdiff1d(active_indices, merged_indices)
        return list(groups.subsets())

    def _read_pixels(self, index: int) -> Pixels:
        self._pixel_file.seek(index * THUMBNAIL_BYTES)
        content = self._pixel_file.read(THUMBNAIL_BYTES)
        return np.frombuffer(content, np.uint8).reshape(THUMBNAIL_SHAPE)


def _find_candidate_pairs(signatures: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return the index pairs of similar signatures, as [pair_count, 2].

    Only NEIGHBOR_COUNT neighbors are queried, so many similar images cannot make this quadratic.
    """
    from scipy.spatial import KDTree

    max_distance = MAX_SIGNATURE_RMS_DIFFERENCE * SIGNATURE_SIZE
    tree = KDTree(signatures)
    pair_batches = [np.empty((0, 2), np.intp)]
    for start in range(0, len(signatures), QUERY_BATCH_SIZE):
        _, neighbors = tree.query(
            signatures[start : start + QUERY_BATCH_SIZE],
            NEIGHBOR_COUNT + 1,
            eps=1,
            distance_upper_bound=2 * max_distance,
            workers=-1,
        )
        rows, columns = np.nonzero(neighbors < len(signatures))
        pair_batches.append(np.sort([rows + start, neighbors[rows, columns]], axis=0).T)
    pairs = np.unique(np.concatenate(pair_batches), axis=0)
    distances = np.linalg.norm(signatures[pairs[:, 0]] - signatures[pairs[:, 1]], axis=1)
    return np.asarray(pairs[(pairs[:, 0] != pairs[:, 1]) & (distances <= max_distance)])


def _resize_to_square(
    image: NDArray[np.uint8] | NDArray[np.float32], size: int
) -> NDArray[np.float32]:
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)  # type: ignore[return-value]
