"""Writing weights into a directory: as a model for `transformers` or llama.cpp, or under their own names."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from sketchax.data.tokenizers.auto_tokenizer import loads_unchanged, pin_tokenizer_files
from sketchax.data.tokenizers.files import parse_json_object
from sketchax.errors import UserError, check_choice
from sketchax.models import Transformer
from sketchax.pretrained._gguf import build_gguf_metadata, convert_tensors, write_gguf
from sketchax.pretrained._llama import create_llama_config, find_llama_mismatch
from sketchax.pretrained._load import WEIGHTS_FILE, parse_source_record
from sketchax.pretrained._sentencepiece import serialize_sentencepiece
from sketchax.pretrained._staging import stage_files
from sketchax.pretrained._tensors import cast_tensors, collect_llama_tensors, collect_plain_tensors, write_safetensors

_GGUF_FILE = "model.gguf"
_TOKENIZER_FILE_PREFIXES = ("tokenizer", "special_tokens", "chat_template")
_TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    """How a Llama or Qwen model is stored.

    Attributes:
        file_format: "safetensors" for `transformers`, or "gguf" for llama.cpp.
        dtype: None stores every weight exactly. "bfloat16" rounds stochastically, which is unbiased.
    """

    file_format: str = "safetensors"
    dtype: str | None = None

    def __post_init__(self) -> None:
        check_choice("file_format", self.file_format, ("safetensors", "gguf"))
        if self.dtype is not None:
            check_choice("dtype", self.dtype, ("float32", "bfloat16"))


def export_llama(
    model: Transformer,
    weights: Any,
    directory: Path,
    artifacts: Mapping[str, str],
    *,
    bos: int,
    eos: int,
    max_positions: int,
    stop_ids: Collection[int] = (),
    stop_strings: Collection[str] = (),
    options: ExportOptions | None = None,
) -> str:
    """Writes a model that gives the run's ids, logits and stopping points in `transformers` or llama.cpp.

    A model that came from `Pretrained` keeps its context length, special tokens and generation settings.

    Args:
        model: Its LoRA adapters are merged into their matrices.
        weights: A tree whose leaves have a `shape` and a `dtype`, and are read with `np.asarray` one at a time.
        directory: A new or empty directory.
        artifacts: The run's files by name, the tokenizer's among them.
        bos: The id that starts a document.
        eos: The id that ends a document.
        max_positions: The context length of a model that was trained from scratch.
        stop_ids: Additional ids that end generation.
        stop_strings: Texts that end generation.
        options: The format and the dtype. None is `ExportOptions()`.

    Returns:
        The model's family, such as "Llama".
    """
    options = options or ExportOptions()
    if reason := find_export_mismatch(model, artifacts):
        raise UserError(f"The model cannot be exported as a Llama: {reason}.")
    files = _select_tokenizer_files(artifacts)
    if _needs_llama_type(model, files):
        model, weights = _add_output_bias(model, weights)
    groups = collect_llama_tensors(model, weights)
    if options.dtype:
        groups = [cast_tensors(group, options.dtype, seed) for seed, group in enumerate(groups)]

    source = parse_source_record(artifacts) or {"config": {}, "generation_config": {}}
    source_config = source["config"]
    token_ids = {"bos_token_id": bos, "eos_token_id": eos}
    token_ids |= {key: source_config[key] for key in _TOKEN_ID_KEYS if key in source_config}
    config: dict[str, Any] = create_llama_config(model) | token_ids
    config["max_position_embeddings"] = source_config.get("max_position_embeddings") or max_positions
    # `transformers` casts every tensor to this dtype, so it must be the widest.
    config["torch_dtype"] = max((group.dtype for group in groups), key=lambda dtype: dtype.itemsize).name
    generation_config = _add_stop_conditions(token_ids | source["generation_config"], {eos, *stop_ids}, stop_strings)

    if options.file_format == "gguf":
        if strings := get_stop_strings(generation_config):
            raise UserError(
                f"--format=gguf cannot store the stop string {strings[0]!r}. Train with a chat template that ends "
                "each turn with one token, such as eos_token."
            )
        end_ids = list(dict.fromkeys([eos, *sorted(stop_ids), *get_end_token_ids(generation_config)]))
        metadata = build_gguf_metadata(model, files, config["max_position_embeddings"], end_ids)
        write_weights = functools.partial(write_gguf, groups=convert_tensors(model, groups), metadata=metadata)
        _write_directory(Path(directory), _GGUF_FILE, write_weights, {})
    else:
        contents = _create_transformers_files(files, config, generation_config)
        write_weights = functools.partial(write_safetensors, groups=groups, metadata={"format": "pt"})
        _write_directory(Path(directory), WEIGHTS_FILE, write_weights, contents)
    return str(config["model_type"]).capitalize()


def export_plain(weights: Any, directory: Path, artifacts: Mapping[str, str]) -> None:
    """Writes any weights as `model.safetensors`, under their slash-joined names.

    Args:
        weights: A tree of arrays.
        directory: A new or empty directory.
        artifacts: Text files to write beside the weights, by name.
    """
    write = functools.partial(write_safetensors, groups=collect_plain_tensors(weights), metadata={})
    _write_directory(Path(directory), WEIGHTS_FILE, write, artifacts)


def find_export_mismatch(model: Any, artifacts: Mapping[str, str]) -> str | None:
    """Checks whether `export_llama` can write a model.

    Args:
        model: Any model.
        artifacts: The run's files by name, including the tokenizer's.

    Returns:
        The reason why it cannot, or None if it can.
    """
    if reason := find_llama_mismatch(model):
        return reason
    if model.width % model.heads and _needs_llama_type(model, _select_tokenizer_files(artifacts)):
        return "its heads do not divide its width, and transformers would replace a Qwen2 model's tokenizer"
    return None


def get_end_token_ids(generation_config: Mapping[str, Any]) -> list[int]:
    """Returns the ids that end a generated text under `generation_config`."""
    return [value for value in _get_list(generation_config, "eos_token_id") if isinstance(value, int)]


def get_stop_strings(generation_config: Mapping[str, Any]) -> list[str]:
    """Returns the texts that end a generated text under `generation_config`."""
    return [value for value in _get_list(generation_config, "stop_strings") if isinstance(value, str) and value]


def _get_list(config: Mapping[str, Any], key: str) -> list[Any]:
    """Returns an entry that may be a list or a single value, as a list."""
    value = config.get(key)
    return value if isinstance(value, list) else [value]


def _select_tokenizer_files(artifacts: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in artifacts.items() if name.startswith(_TOKENIZER_FILE_PREFIXES)}


def _create_transformers_files(
    tokenizer_files: Mapping[str, str], config: Mapping[str, Any], generation_config: Mapping[str, Any]
) -> dict[str, str | bytes]:
    """Returns the files beside the weights, by name."""
    files: dict[str, str | bytes] = {**pin_tokenizer_files(tokenizer_files, config["model_type"])}
    if "tokenizer.json" in tokenizer_files:
        definition = parse_json_object(tokenizer_files, "tokenizer.json")
        if sentencepiece_model := serialize_sentencepiece(definition, config["vocab_size"]):
            files["tokenizer.model"] = sentencepiece_model
    files["config.json"] = json.dumps(config, indent=2) + "\n"
    files["generation_config.json"] = json.dumps(generation_config, indent=2) + "\n"
    return files


def _needs_llama_type(model: Transformer, files: Mapping[str, str]) -> bool:
    """Returns whether `model` is a Qwen2 with another tokenizer, whose pre-tokenizer `AutoTokenizer` would replace."""
    if create_llama_config(model)["model_type"] != "qwen2" or "tokenizer.json" not in files:
        return False
    return not loads_unchanged(pin_tokenizer_files(files, "qwen2"), "qwen2")


def _add_output_bias(model: Transformer, weights: Any) -> tuple[Transformer, Any]:
    """Returns a Qwen2 as the equal Llama with `attention_bias`, whose output projection has a bias of zero."""
    attention = weights["blocks"]["attention"]
    zeros = np.zeros((model.layers, model.width), attention["query_bias"].dtype)
    blocks = weights["blocks"] | {"attention": attention | {"out_bias": zeros}}
    return model.clone(biases=("query", "key", "value", "out")), weights | {"blocks": blocks}


def _add_stop_conditions(generation: dict[str, Any], ids: set[int], strings: Collection[str]) -> dict[str, Any]:
    """Returns the generation config with `ids` and `strings` after its own end tokens and stop strings."""
    known_ids = get_end_token_ids(generation)
    if new_ids := sorted(ids.difference(known_ids)):
        generation = generation | {"eos_token_id": known_ids + new_ids}
    if strings:
        generation = generation | {"stop_strings": list(dict.fromkeys([*get_stop_strings(generation), *strings]))}
    return generation


def _write_directory(
    directory: Path, weights_name: str, write_weights: Callable[[BinaryIO], None], files: Mapping[str, str | bytes]
) -> None:
    if invalid_names := [name for name in files if name != Path(name).name or name == weights_name]:
        raise UserError(f"{invalid_names[0]!r} cannot be the name of a file beside the weights.")
    with stage_files(directory, last_name=weights_name) as staging:
        with (staging / weights_name).open("wb") as file:
            write_weights(file)
            file.flush()
            os.fsync(file.fileno())
        for name, content in files.items():
            (staging / name).write_bytes(content.encode() if isinstance(content, str) else content)
