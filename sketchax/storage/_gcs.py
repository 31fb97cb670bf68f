"""The clients of Google Cloud Storage: fsspec's gcsfs, and TensorStore."""

import asyncio
import concurrent.futures
import functools
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

from etils import epath

from sketchax.errors import RunError
from sketchax.storage import _errors
from sketchax.storage._lease import check_all_leases
from sketchax.storage._paths import GCS_PREFIX

ObjectMetadata = Mapping[str, Any]
"""An entry of a bucket's listing."""

_METADATA_THREAD_COUNT = 32


@functools.cache
def configure_gcs_clients() -> None:
    """Configures gcsfs, which epath and Orbax also use, and TensorStore. It sends no request."""
    # Restrict all three clients to the HTTP API. Each would otherwise query a gRPC service for the bucket's type.
    os.environ.setdefault("EPATH_USE_TF", "false")
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
    import fsspec.config
    import gcsfs

    class RetryingGCSFileSystem(gcsfs.GCSFileSystem):
        """Retries through an outage. gcsfs stops after about 30 s, and has no option to change that."""

        has_received_response = False

        async def _call(self, *args: Any, **kwargs: Any) -> Any:
            deadline = time.monotonic() + _errors.OUTAGE_TIMEOUT_SECONDS
            while True:
                try:
                    response = await super()._call(*args, **kwargs)
                    RetryingGCSFileSystem.has_received_response = True
                    return response
                except Exception as error:
                    is_outage = self.has_received_response and _errors.is_transient_error(error)
                    if not is_outage or time.monotonic() >= deadline:
                        raise
                await asyncio.to_thread(check_all_leases)  # Another run may have started during the outage.

    for protocol in ("gcs", "gs"):
        fsspec.register_implementation(protocol, RetryingGCSFileSystem, clobber=True)
    # Other processes modify the directories, and by default gcsfs caches a listing indefinitely.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each error that it raises.


def get_gcs_client() -> Any:
    """Returns the fsspec file system for `gs://`."""
    import fsspec

    configure_gcs_clients()
    return fsspec.filesystem("gcs")


def get_gcs_kvstore_spec(directory: epath.Path) -> dict[str, Any]:
    """Returns TensorStore's specification of `directory`. By default it retries a request for about 15 minutes."""
    bucket, _, path = f"{directory}/".removeprefix(GCS_PREFIX).partition("/")
    return {"driver": "gcs", "bucket": bucket, "path": path}


def list_objects(directory: epath.Path) -> dict[str, ObjectMetadata]:
    """Lists a directory recursively.

    Args:
        directory: A directory in a bucket.

    Returns:
        Each object's metadata by its path relative to `directory`, in sorted order.
    """
    listing = get_gcs_client().find(str(directory), detail=True)
    prefix = f"{directory}/".removeprefix(GCS_PREFIX)
    return {name.removeprefix(prefix): listing[name] for name in sorted(listing) if not name.endswith("/")}


def fetch_checksums(objects: Mapping[str, ObjectMetadata]) -> dict[str, str]:
    """Gets the CRC-32C of listed objects, and downloads none of them.

    A listing omits the checksum of an object that has a customer-managed encryption key. Its own metadata has it.

    Args:
        objects: Entries of a listing, under any keys.

    Returns:
        Each object's checksum in base64, under its key.
    """
    incomplete = {key: metadata for key, metadata in objects.items() if "crc32c" not in metadata}
    with concurrent.futures.ThreadPoolExecutor(_METADATA_THREAD_COUNT) as pool:
        fetched = dict(zip(incomplete, pool.map(_fetch_checksum, incomplete.values()), strict=True))
    return {key: fetched.get(key) or metadata["crc32c"] for key, metadata in objects.items()}


def _fetch_checksum(listed_metadata: ObjectMetadata) -> str:
    name = listed_metadata["name"]
    metadata = get_gcs_client().info(name, generation=listed_metadata["generation"])
    if "crc32c" not in metadata:
        raise RunError(f"{GCS_PREFIX}{name} has no crc32c. Check that its encryption key is enabled.")
    return metadata["crc32c"]
