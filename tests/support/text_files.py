"""Seeded sentences, and files of them."""

import gzip
import json

import numpy as np


def generate_sentences(seed, count=200):
    rng = np.random.default_rng(seed)
    sentences = []
    for _ in range(count):
        words = rng.integers(50, size=rng.integers(2, 20))
        sentences.append(" ".join(f"w{word}" for word in words))
    return sentences


def write_lines(path, lines, line_end="\n", prefix=""):
    """Writes each string as it is and any other value as JSON. A name that ends in .gz is compressed."""
    text = prefix
    for line in lines:
        if not isinstance(line, str):
            line = json.dumps(line)
        text += line + line_end
    content = text.encode()
    if path.suffix == ".gz":
        content = gzip.compress(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_texts(path, texts, **options):
    """Writes documents if the name has .json in it, and otherwise lines of plain text."""
    if ".json" in path.name.lower():
        texts = [{"text": text} for text in texts]
    return write_lines(path, texts, **options)
