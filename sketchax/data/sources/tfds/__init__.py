"""TensorFlow Datasets without TensorFlow: prepared directories, `tfds:NAME` and split slices."""

from sketchax.data.sources.tfds._dataset import PreparedDataset, load
from sketchax.data.sources.tfds._images import read_image_features
from sketchax.data.sources.tfds._locate import is_tfds
from sketchax.data.sources.tfds._text import resolve_text_features

__all__ = ["PreparedDataset", "is_tfds", "load", "read_image_features", "resolve_text_features"]
