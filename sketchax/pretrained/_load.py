"""Reading a published model into the Transformer's weights."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from sketchax.data.sources.hub import ModelRepository
from sketchax.data.token_store.digests import compute_digest, compute_sampled_digests
from sketchax.errors import UserError
from sketchax.pretrained._layout import flatten_weights, get_tensor_layout
from sketchax.pretrained._llama import get_context_length, parse_llama_config
from sketchax.pretrained._tensor_reader import TensorReader

WEIGHTS_FILE = "model.safetensors"

_INDEX_FILE = "model.safetensors.index.json"
_GENERATION_CONFIG_FILE = "generation_config.json"
_RECORD_FILE = "pretrained.json"
_RECORD_FORMAT = 1


class Pretrained:
    """A Llama, Mistral, Qwen2 or Qwen3 model in Hugging Face's format. Its files are read lazily.

    Args:
        source: A hub name such as "HuggingFaceTB/SmolLM2-135M-Instruct", or a directory with `config.json` and
            safetensors files.
    """

    def __init__(self, source: str) -> None:
        self.source = str(source)
        self._record: dict[str, Any] | None = None

    def read_architecture(self) -> dict[str, Any]:
        """Returns the fields with which a Transformer computes this model."""
        config = self._read_config()
        try:
            return parse_llama_config(config)
        except UserError as error:
            raise UserError(f"{self.source}, config.json: {error}") from None

    def read_context_length(self) -> int:
        """Returns the maximum number of tokens that the model was trained to attend to."""
        self.read_architecture()  # Validates the config.
        return get_context_length(self._read_config())

    def read_weight_dtype(self) -> str:
        """Returns the smallest `Transformer.weight_dtype` that holds the weights exactly."""
        config = self._read_config()
        dtype = config.get("dtype") or config.get("torch_dtype")
        return "bfloat16" if dtype == "bfloat16" else "float32"

    def read_generation_config(self) -> dict[str, Any]:
        """Returns the model's settings for decoding, including its `eos_token_id`."""
        record = self._read_record()
        return {"eos_token_id": record["config"].get("eos_token_id")} | record["generation_config"]

    def has_file(self, name: str) -> bool:
        """Returns whether the source has a file called `name`."""
        return self._repository.find_file(name) is not None

    def artifacts(self) -> dict[str, str]:
        """Returns the files, by name, with which a run no longer needs the source."""
        return {_RECORD_FILE: json.dumps(self._read_record(), indent=2)}

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        """Takes the configs from `files`, a run's artifacts, if they are there."""
        self._record = parse_source_record(files) or self._record

    def hash_weights(self) -> str:
        """Returns a short hash of the weight files, from samples of them if they are large."""
        digest = compute_digest(compute_sampled_digests(self._fetch_weight_files()))
        return f"weights {digest[:8]}"

    def load_weights(self, abstract: Any) -> Any:
        """Reads the weights. A host reads only the shards of its own devices.

        Args:
            abstract: A Transformer's weights as a tree of `jax.ShapeDtypeStruct`, with their shardings.

        Returns:
            The same tree of arrays.
        """
        reader = TensorReader(self.source, self._fetch_weight_files())
        leaves = flatten_weights(abstract)
        layouts = {name: get_tensor_layout(name, leaf.shape) for name, leaf in leaves.items()}
        reader.check_tensors({name: layout.shape for layout in layouts.values() for name in layout.names})
        arrays = [reader.load_weight(layouts[name], leaf) for name, leaf in leaves.items()]
        return jax.tree.unflatten(jax.tree.structure(abstract), arrays)

    @functools.cached_property
    def _repository(self) -> ModelRepository:
        return ModelRepository(self.source, "config.json", optional=[_GENERATION_CONFIG_FILE])

    def _read_config(self) -> dict[str, Any]:
        if self._record:
            return self._record["config"]
        return _read_json_object(self._repository.main_path)

    def _read_record(self) -> dict[str, Any]:
        if self._record is None:
            path = self._repository.find_optional_file(_GENERATION_CONFIG_FILE)
            self._record = {
                "format": _RECORD_FORMAT,
                "config": self._read_config(),
                "generation_config": _read_json_object(path) if path else {},
            }
        return self._record

    def _fetch_weight_files(self) -> list[Path]:
        self.read_architecture()  # Validates the config before a long download.
        path = self._repository.find_file(WEIGHTS_FILE, _INDEX_FILE)
        if path is None:
            raise UserError(
                f"{self.source} has no {WEIGHTS_FILE} or {_INDEX_FILE}. Pickles such as pytorch_model.bin are never "
                "loaded: convert them to safetensors."
            )
        if path.name == WEIGHTS_FILE:
            return [path]
        weight_map = _read_json_object(path).get("weight_map")
        if not isinstance(weight_map, dict) or not all(map(_is_shard_name, weight_map.values())):
            raise UserError(f"{path} must have a weight_map that names safetensors files beside it.")
        return [self._repository.get_file(name) for name in sorted(set(weight_map.values()))]


def parse_source_record(files: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the source's `config` and `generation_config` from a run's artifacts, or None if it had no source."""
    if _RECORD_FILE not in files:
        return None
    record = _parse_json_object(files[_RECORD_FILE], _RECORD_FILE)
    if record.get("format") != _RECORD_FORMAT:
        raise UserError(
            f"{_RECORD_FILE} has format {record.get('format')}, but this version reads format {_RECORD_FORMAT}."
        )
    return record


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name and name.endswith(".safetensors")


def _parse_json_object(content: str | bytes, path: str | Path) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return parsed


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return _parse_json_object(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
