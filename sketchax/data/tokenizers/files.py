"""Reading the JSON files of a Hugging Face tokenizer, which are given as a mapping from name to text."""

import json
from collections.abc import Mapping
from typing import Any

SPECIAL_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def parse_json_object(files: Mapping[str, str], name: str) -> dict[str, Any]:
    """Parses one file.

    Args:
        files: The tokenizer's files.
        name: The file to parse.

    Returns:
        Its object, or {} if there is no such file.

    Raises:
        ValueError: The file is not a JSON object.
    """
    try:
        parsed = json.loads(files.get(name, "{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{name} is not a JSON object")
    return parsed


def merge_config_files(files: Mapping[str, str]) -> dict[str, Any]:
    """Returns the non-null entries of `special_tokens_map.json`, overridden by those of `tokenizer_config.json`."""
    merged: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        config = parse_json_object(files, name)
        merged |= {key: value for key, value in config.items() if value is not None}
    return merged


def read_added_tokens(files: Mapping[str, str]) -> dict[int, str]:
    """Returns the text of each added token of `tokenizer.json`, by id."""
    definition = parse_json_object(files, "tokenizer.json")
    return {token["id"]: token["content"] for token in definition.get("added_tokens", [])}


def get_special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the text of each special token that a tokenizer's `config` names, by a key such as "eos_token"."""
    special_tokens = {}
    for key in SPECIAL_TOKEN_KEYS:
        if entry := config.get(key):
            special_tokens[key] = str(entry.get("content") if isinstance(entry, dict) else entry)
    return special_tokens
