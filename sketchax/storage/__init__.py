"""The file system layer. No other package distinguishes local paths from `gs://` URLs, which go through fsspec.

Importing it loads neither JAX nor a cloud client.
"""

from sketchax.storage._cache import enable_compilation_cache, get_cache_directory, get_local_directory
from sketchax.storage._directories import (
    append_local_file,
    get_kvstore_spec,
    has_stored_checksums,
    list_directory,
    list_file_sizes,
    list_stored_checksums,
    prepare_shared_directory,
    resolve_run_directory,
    write_atomically,
)
from sketchax.storage._errors import wrap_disk_full_errors, wrap_storage_errors
from sketchax.storage._file_trees import FileTree, LocalFileTree, open_file_tree
from sketchax.storage._files import (
    File,
    FileStatus,
    RemoteFile,
    compute_checksum,
    get_absolute_path,
    get_file_size,
    get_file_status,
    get_parent_directory,
    get_stored_checksum,
    is_cheap_to_read,
    resolve_links,
    wrap_read_errors,
)
from sketchax.storage._lease import LOCK_FILE
from sketchax.storage._locks import lock_directory
from sketchax.storage._logs import LogFile, LogWriter, UploadingLogWriter, create_log_writer
from sketchax.storage._paths import expand_home
from sketchax.storage._ranges import RangeReader, read_ranges
from sketchax.storage._staging import StagedDirectories, open_staged_directories

__all__ = [
    "LOCK_FILE",
    "File",
    "FileStatus",
    "FileTree",
    "LocalFileTree",
    "LogFile",
    "LogWriter",
    "RangeReader",
    "RemoteFile",
    "StagedDirectories",
    "UploadingLogWriter",
    "append_local_file",
    "compute_checksum",
    "create_log_writer",
    "enable_compilation_cache",
    "expand_home",
    "get_absolute_path",
    "get_cache_directory",
    "get_file_size",
    "get_file_status",
    "get_kvstore_spec",
    "get_local_directory",
    "get_parent_directory",
    "get_stored_checksum",
    "has_stored_checksums",
    "is_cheap_to_read",
    "list_directory",
    "list_file_sizes",
    "list_stored_checksums",
    "lock_directory",
    "open_file_tree",
    "open_staged_directories",
    "prepare_shared_directory",
    "read_ranges",
    "resolve_links",
    "resolve_run_directory",
    "wrap_disk_full_errors",
    "wrap_read_errors",
    "wrap_storage_errors",
    "write_atomically",
]
