"""Byte ranges and checksums of local files. test_gcs.py covers remote ones."""

from sketchax.storage import RangeReader, _ranges, compute_checksum, read_ranges


def test_range_reader_reads_more_files_than_it_keeps_open(tmp_path, monkeypatch):
    monkeypatch.setattr(_ranges, "_MAX_OPEN_FILES", 2)
    files = [tmp_path / name for name in "abc"]
    for file in files:
        file.write_text(f"{file.name}0123")
    expected = [b"a0", b"b", b"c01", b"23", b"3"]
    assert RangeReader(files).read([0, 1, 2, 0, 1], [0, 0, 0, 3, 4], [2, 1, 3, 2, 9]) == expected
    assert read_ranges([*files, *files[:2]], [0, 0, 0, 3, 4], [2, 1, 3, 5, 13]) == expected


def test_checksum_is_crc32c_in_base64(tmp_path):
    path = tmp_path / "digits"
    path.write_bytes(b"123456789")
    assert compute_checksum(path) == compute_checksum(b"123456789") == "4waSgw=="  # The check value, 0xE3069283.
