"""Preparing a data set with its TFDS builder, which may contact the data's own URLs and no others."""

import contextlib
import importlib
import sys
from pathlib import Path
from typing import Any

import filelock
import requests
from tensorflow_datasets.core import download, registered

from sketchax.data.sources.tfds._dependencies import PACKAGE_TITLES, check_builder_dependencies
from sketchax.data.sources.tfds._internals import restrict_network_access
from sketchax.data.sources.tfds._names import format_dataset_name
from sketchax.errors import UserError, format_suggestion

# Packages of builders that TFDS does not import, because it stops at an earlier one that needs h5py.
_BUILDER_PACKAGES = ("question_answering", "structured", "summarization", "text", "text_simplification", "translate")
_MAX_REASON_LENGTH = 600


def prepare_dataset(source: str, name: str, config: str | None, version: str | None, data_directory: Path) -> Path:
    """Downloads a data set, and writes it as ArrayRecord.

    Args:
        source: The user's `tfds:NAME`, for messages.
        name: The builder's name.
        config: The builder's config, or None for its default.
        version: The version, or None for the newest.
        data_directory: TFDS's data directory.

    Returns:
        The version directory.
    """
    try:
        with restrict_network_access(), contextlib.redirect_stdout(sys.stderr):
            builder_class = _find_builder_class(name)
            check_builder_dependencies(builder_class)
            builder = builder_class(data_dir=data_directory, config=config, version=version)
            print(f"Preparing {builder.info.full_name} in {data_directory}")
            download_config = download.DownloadConfig(try_download_gcs=False)
            with filelock.FileLock(data_directory / f".{name}.lock"):
                builder.download_and_prepare(file_format="array_record", download_config=download_config)
            return Path(builder.data_dir)
    except registered.DatasetNotFoundError:
        known_names = [*registered.list_imported_builders(), *(path.name for path in data_directory.glob("*"))]
        hint = format_suggestion(name, known_names)
        raise UserError(f"{source} is neither in {data_directory} nor known to TFDS.{hint}") from None
    except Exception as error:  # A builder is third-party code, and may raise anything.
        raise UserError(
            f"{source} is not in {data_directory}, and cannot be prepared here: {_describe_failure(error)}. "
            f"Run `tfds build {format_dataset_name(name, config, version)}` in another environment or on another "
            "machine, then give the prepared directory or set TFDS_DATA_DIR."
        ) from None


def _find_builder_class(name: str) -> Any:
    """Unlike `tfds.builder`, this never queries the community registry on GitHub and GCS."""
    with contextlib.suppress(registered.DatasetNotFoundError):
        return registered.imported_builder_cls(name)
    for package in _BUILDER_PACKAGES:
        with contextlib.suppress(ImportError):
            importlib.import_module(f"tensorflow_datasets.{package}")
    return registered.imported_builder_cls(name)


def _describe_failure(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            return f"its builder needs {PACKAGE_TITLES.get(cause.name, cause.name)}"
        if isinstance(cause, requests.ConnectionError | requests.Timeout) and cause.request is not None:
            return f"{cause.request.url!s} cannot be reached"
        cause = cause.__cause__ or cause.__context__
    message = " ".join(str(error).split())
    return message[:_MAX_REASON_LENGTH].rstrip(".") or repr(error)
