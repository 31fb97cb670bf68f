"""Exporting a language model with the tokenizer settings and the stop conditions that `sample` uses."""

import json
from pathlib import Path

from sketchax.data import Text
from sketchax.data.chat.tokenizer import ChatTokenizer
from sketchax.data.tokenizers.files import merge_config_files, parse_json_object, read_added_tokens
from sketchax.data.tokenizers.tokenizer import Tokenizer, create_files_with_bos
from sketchax.errors import UserError
from sketchax.pretrained import ExportOptions, export_llama, find_export_mismatch
from sketchax.tasks._types import Weights
from sketchax.tasks.export import export_weights
from sketchax.tasks.token_task import TokenTask


def export_language_model(
    task: TokenTask,
    weights: Weights,
    directory: Path,
    options: ExportOptions | None,
    *,
    chat: ChatTokenizer | None,
    window: int,
) -> str:
    """Writes a Llama or Qwen model if `task.model` is one, and otherwise the weights under their own names.

    Args:
        task: A language model whose data is `Text`.
        weights: Its weights, which are read one at a time.
        directory: A new or empty directory.
        options: The format and the dtype, or None for the defaults.
        chat: The tokenizer and template of a run on conversations, and otherwise None.
        window: The maximum number of tokens that the model attends to.

    Returns:
        A description of what was written.
    """
    assert isinstance(task.data, Text)
    tokenizer = task.data.tokenizer
    files = task.artifacts()
    stop_strings = []
    if chat:
        added_tokens = read_added_tokens(files)
        files["tokenizer_config.json"] = _create_chat_config(tokenizer, added_tokens.get(tokenizer.eos))
        end_marker = chat.template.end_marker
        if end_marker.strip() and end_marker not in added_tokens.values():
            stop_strings = [end_marker.strip()]
    elif task.data.has_documents:  # Every training text started with `bos`.
        files |= create_files_with_bos(tokenizer)

    if mismatch := find_export_mismatch(task.model, files):
        mismatch = mismatch.rstrip(".")
        if options:
            raise UserError(f"--format and --dtype need a Llama or Qwen model, and this is not one: {mismatch}.")
        return f"{export_weights(task, weights, directory)}. It is no Llama model: {mismatch}"

    options = options or ExportOptions()
    family = export_llama(
        task.model,
        weights,
        directory,
        files,
        bos=tokenizer.bos,
        eos=tokenizer.eos,
        max_positions=window,
        stop_ids=chat.stop_ids if chat else (),
        stop_strings=stop_strings,
        options=options,
    )
    library = "llama.cpp" if options.file_format == "gguf" else "transformers"
    description = f"a {family} model that {library} loads"
    if task.model.lora_rank:
        description += f", with LoRA merged in {options.dtype or 'float32'}"
    if stop_strings:
        description += f". It stops at the text {stop_strings[0]!r}, so transformers' generate() needs tokenizer="
    return description


def _create_chat_config(tokenizer: Tokenizer, eos_text: str | None) -> str:
    """Returns a `tokenizer_config.json` under which a template renders and encodes as it did in the run."""
    config = parse_json_object(tokenizer.files, "tokenizer_config.json")
    config.pop("split_special_tokens", None)  # The template's markers must become their tokens.
    if "eos_token" not in merge_config_files(tokenizer.files):
        config["eos_token"] = eos_text
    return json.dumps(config, indent=2)
