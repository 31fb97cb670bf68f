"""Datasets that yield batches of NumPy arrays, in a stream that resumes at any position."""

from sketchax.data.batching.rows import Batch
from sketchax.data.dataset import Dataset
from sketchax.data.images import Images
from sketchax.data.pairs import Pairs
from sketchax.data.sources import tfds
from sketchax.data.text import MaskedText, Text
from sketchax.data.tokenizers.tokenizer import Tokenizer
from sketchax.data.tokenizers.vocabularies import Bytes, Published, Subwords
from sketchax.data.word_pairs import WordPairs

__all__ = [
    "Batch",
    "Bytes",
    "Dataset",
    "Images",
    "MaskedText",
    "Pairs",
    "Published",
    "Subwords",
    "Text",
    "Tokenizer",
    "WordPairs",
    "tfds",
]
