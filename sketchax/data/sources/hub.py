"""A model's files, from a directory or from the Hugging Face hub."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path

from sketchax.errors import DiskFullError, UserError
from sketchax.storage import expand_home, wrap_disk_full_errors
from sketchax.utils import extras

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*")
_TIMEOUT_SECONDS = 10
_MAX_REASON_LENGTH = 200
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)  # `hf_hub_download` retries these with a backoff.


class _OfflineError(UserError):
    """There is no connection to the hub."""


class ModelRepository:
    """A directory, or one commit of a hub model. A file that is in the hub's cache needs no network.

    A hub file is absent only if the hub responds with status 404. Any other failure is a `UserError`.

    Args:
        source: A directory, or OWNER/MODEL.
        main: The name of the file that must exist. Its commit is the one that is read.
        optional: The names that `find_optional_file` accepts. They are downloaded before `main`, so a cache that has
            `main` also has each of them that exists, even after a failed download.

    Attributes:
        main_path: The path of the file `main`.
    """

    def __init__(self, source: str, main: str, optional: Sequence[str] = ()) -> None:
        self._source = source
        self._main_name = main
        self._directory: Path | None = None
        self._commit: str | None = None
        self._is_connected = False
        self._is_offline = False

        if not _is_hub_name(source):
            self._directory = expand_home(source)
            if not source or not self._directory.is_dir():
                raise UserError(f"{source!r} is neither a model's directory nor a hub name of the form OWNER/MODEL.")
            self.main_path = self.get_file(main)
            return
        if self._query_cache(main) is None:
            for name in optional:
                self.find_file(name)
        self.main_path = self.get_file(main)
        self._commit = self.main_path.parent.name

    def get_file(self, name: str) -> Path:
        """Returns the local path of the file `name`, or raises a `UserError` if it does not exist."""
        path = self.find_file(name)
        if path is None:
            raise UserError(f"{self._source} has no {name}.")
        return path

    def find_file(self, *names: str) -> Path | None:
        """Finds one of several files, and downloads it if none of them is cached.

        Args:
            *names: The alternatives, in order of preference.

        Returns:
            The local path of the first that exists, or None.
        """
        if self._directory is not None:
            paths = [self._directory / name for name in names]
            return next(filter(Path.is_file, paths), None)
        cache_entries = {name: self._query_cache(name) for name in names}
        for entry in cache_entries.values():
            if isinstance(entry, str):
                return Path(entry)
        for name, entry in cache_entries.items():
            if entry is None and (path := self._download_file(name)):
                return path
        return None

    def find_optional_file(self, name: str) -> Path | None:
        """Returns `find_file(name)` for one of the `optional` names. With no connection, only the cache is searched."""
        try:
            return self.find_file(name)
        except _OfflineError:
            return None

    def _query_cache(self, name: str) -> object:
        """Returns the cached path as a string, a sentinel if the file is known to be absent, or else None."""
        hub = extras.import_optional("huggingface_hub")
        with self._wrap_errors(name):
            return hub.try_to_load_from_cache(self._source, name, revision=self._commit)

    def _check_connection(self, name: str) -> None:
        """Sends one request without retries, since `hf_hub_download` retries a refused connection for minutes."""
        import huggingface_hub as hub
        from huggingface_hub import errors

        if self._is_connected:
            return
        with self._wrap_errors(name):
            if self._is_offline:
                raise ConnectionError("there is no connection to the hub")
            url = hub.hf_hub_url(self._source, self._main_name, revision=self._commit)
            try:
                hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
            except errors.RemoteEntryNotFoundError:
                raise UserError(f"{self._source} has no {self._main_name}.") from None
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in _RETRIED_STATUSES:
                    raise
        self._is_connected = True

    def _download_file(self, name: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        self._check_connection(name if self._commit else self._main_name)
        with self._wrap_errors(name), wrap_disk_full_errors():
            try:
                return Path(hub.hf_hub_download(self._source, name, revision=self._commit))
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                cause = error.__cause__ or error
                # A mirror responds with 404, but without the header that gives `RemoteEntryNotFoundError`.
                if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND:
                    return None
                raise cause from None

    @contextlib.contextmanager
    def _wrap_errors(self, name: str) -> Iterator[None]:
        """Converts the client's errors for the file `name` to `UserError`."""
        errors = extras.import_optional("huggingface_hub.errors")
        try:
            yield
        except (UserError, DiskFullError):
            raise
        except errors.GatedRepoError:
            raise UserError(
                f"{self._source} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
            ) from None
        except errors.RepositoryNotFoundError:
            raise UserError(
                f"{self._source} is neither a directory nor a model on the hub. "
                "For a private model, run `hf auth login`."
            ) from None
        except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
            reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH].rstrip(".") or repr(error)
            message = (
                f"Cannot fetch {name} of {self._source}: {reason}. "
                "Check the connection, or give a directory that contains the model."
            )
            self._is_offline = not (self._is_connected or isinstance(error, errors.HfHubHTTPError | ValueError))
            if self._is_offline:
                raise _OfflineError(message) from None
            raise UserError(message) from None


def _is_hub_name(source: str) -> bool:
    """Returns False for what is probably a path, so that a mistyped one is not sent to the hub."""
    match = _HUB_NAME.fullmatch(source)
    return match is not None and not Path(match["owner"]).is_dir() and not source.endswith(".json")
