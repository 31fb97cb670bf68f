"""Estimating the size of compressed text."""

import lzma

from sketchax.data.splitting import units
from tests.support.corpora import DOCUMENTS


def test_only_an_unusual_compression_ratio_overrides_the_size_estimate(tmp_path):
    text = "\n".join(DOCUMENTS).encode()
    typical_file = tmp_path / "typical.txt.xz"
    typical_file.write_bytes(lzma.compress(text, preset=0))
    repetitive_file = tmp_path / "repetitive.txt.xz"
    repetitive_file.write_bytes(lzma.compress(text * 20, preset=0))

    assert units.is_highly_compressed([repetitive_file], 20 * len(text) - 1)
    assert not units.is_highly_compressed([repetitive_file], 20 * len(text))
    assert not units.is_highly_compressed([typical_file], 0)
