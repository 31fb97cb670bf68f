"""Loading and exporting weights: Hugging Face's Llama, Mistral and Qwen, and any tree under its own names."""

from sketchax.pretrained._export import (
    ExportOptions,
    export_llama,
    export_plain,
    find_export_mismatch,
    get_end_token_ids,
    get_stop_strings,
)
from sketchax.pretrained._llama import find_llama_mismatch
from sketchax.pretrained._load import Pretrained
from sketchax.pretrained._lora import load_with_new_adapters
from sketchax.pretrained._untrained_rows import reinitialize_untrained_rows

__all__ = [
    "ExportOptions",
    "Pretrained",
    "export_llama",
    "export_plain",
    "find_export_mismatch",
    "find_llama_mismatch",
    "get_end_token_ids",
    "get_stop_strings",
    "load_with_new_adapters",
    "reinitialize_untrained_rows",
]
