"""The default images: seven-segment digits, drawn with random pose, stroke and noise."""

import numpy as np

_IMAGE_SIZE = 16
# The corners of a figure 8 as x + iy, and the corners that the segments a to g connect.
_CORNERS = np.array([-0.5 - 1j, 0.5 - 1j, -0.5, 0.5, -0.5 + 1j, 0.5 + 1j])
_SEGMENTS = {"a": (0, 1), "b": (1, 3), "c": (3, 5), "d": (4, 5), "e": (2, 4), "f": (0, 2), "g": (2, 3)}
_SEGMENTS_BY_DIGIT = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]


def draw_digits(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Generates labelled images, with the ten classes balanced.

    Args:
        count: The number of images.
        seed: Determines the result.

    Returns:
        uint8 images of shape (count, 16, 16, 1), and their uint8 labels.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % 10

    def sample_uniform(low: float, high: float, column_count: int = 1) -> np.ndarray:
        return rng.uniform(low, high, (count, column_count)).astype(np.float32)

    corners = _CORNERS + sample_uniform(-0.12, 0.12, 6) + 1j * sample_uniform(-0.12, 0.12, 6)
    scale = sample_uniform(4, 5.5)
    rotation = np.exp(1j * sample_uniform(-0.3, 0.3))
    corners *= scale * rotation
    image_center = (_IMAGE_SIZE - 1) / 2 * (1 + 1j)
    corners += image_center + sample_uniform(-2, 2) + 1j * sample_uniform(-1.5, 1.5)

    distances = _compute_segment_distances(corners.astype(np.complex64), labels)
    stroke_radius = sample_uniform(1, 1.6)
    brightness = sample_uniform(0.6, 1)
    intensity = (stroke_radius - distances).clip(0, 1) * brightness
    intensity += 0.12 * rng.standard_normal(intensity.shape, np.float32)
    images = np.rint(255 * intensity.clip(0, 1)).astype(np.uint8)
    return images.reshape(count, _IMAGE_SIZE, _IMAGE_SIZE, 1), labels.astype(np.uint8)


def _compute_segment_distances(corners: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each pixel's distance to the nearest segment of its image's digit, with shape (images, pixels)."""
    rows, columns = np.divmod(np.arange(_IMAGE_SIZE**2, dtype=np.float32), _IMAGE_SIZE)
    pixels = columns + 1j * rows
    distances = np.full((len(labels), _IMAGE_SIZE**2), np.inf, np.float32)
    for segment, (start_corner, end_corner) in _SEGMENTS.items():
        has_segment = np.array([segment in segments for segments in _SEGMENTS_BY_DIGIT])[labels]
        start = corners[has_segment, start_corner, None]
        direction = corners[has_segment, end_corner, None] - start
        relative_pixels = (pixels - start) * (1 / direction)  # The segment is now the real interval [0, 1].
        segment_distances = np.abs(relative_pixels - relative_pixels.real.clip(0, 1)) * np.abs(direction)
        distances[has_segment] = np.minimum(distances[has_segment], segment_distances)
    return distances
