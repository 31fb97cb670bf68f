"""Write stamps."""

import pytest

from sketchax.data.token_store.digests import check_write_stamp, compute_write_stamp
from sketchax.errors import UserError
from sketchax.storage import RemoteFile


def list_remote_files(checksum):
    return [RemoteFile("gs://bucket/a.bin", 2**30, checksum)]


def test_stamp_with_no_checksums_matches_any_version_of_a_remote_file():
    files = list_remote_files("AAAAAQ==")
    stamp = compute_write_stamp(files)
    check_write_stamp("data", files, stamp, compute_write_stamp(list_remote_files("")))
    with pytest.raises(UserError, match="have been written to"):
        check_write_stamp("data", files, stamp, compute_write_stamp(list_remote_files("AAAAAA==")))
