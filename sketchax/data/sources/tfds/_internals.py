"""The only use of private names in TFDS and etils. TFDS has no public way to restrict its network access."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from etils.epath import gpath
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.core.utils import gcs_utils

from sketchax.errors import UserError

_TIMEOUT_SECONDS = (3, 120)  # To connect, and between bytes. TFDS sets no timeout.
_MAX_RETRIES = 2  # TFDS's default of 10 takes 204 s to fail.


@contextlib.contextmanager
def restrict_network_access() -> Iterator[None]:
    """Blocks cloud storage, whose clients also query a metadata server, and sets timeouts on downloads."""
    backend_property = vars(gpath._GPath)["_backend"]

    def get_local_backend(path: Any) -> Any:
        if path._uri_scheme:
            raise UserError(f"its builder reads {path} from cloud storage")
        return backend_property.__get__(path)

    patches = [
        (gcs_utils, "_is_gcs_disabled", True),
        (gpath._GPath, "_backend", property(get_local_backend)),
        (downloader, "MAX_RETRIES", _MAX_RETRIES),
        (downloader, "_open_url", functools.partial(downloader._open_url, timeout=_TIMEOUT_SECONDS)),
    ]
    with contextlib.ExitStack() as stack:
        for target, name, value in patches:
            stack.callback(setattr, target, name, vars(target)[name])
            setattr(target, name, value)
        yield
