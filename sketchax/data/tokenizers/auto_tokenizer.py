"""The differences between a `tokenizer.json` and the tokenizer that `transformers.AutoTokenizer` builds from it.

`transformers` 5 adds the tokens that the other files name. For some values of `tokenizer_class` it also keeps only the
vocabulary and the merges, and replaces the normalizer and the pre-tokenizer. `resolve_tokenizer_files` writes those
changes into `tokenizer.json`, so the rest of the package, and every stored run, reads that file as it is.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from sketchax.data.tokenizers.files import (
    SPECIAL_TOKEN_KEYS,
    get_special_tokens,
    merge_config_files,
    parse_json_object,
    read_added_tokens,
)
from sketchax.data.tokenizers.tokenizer import TOKENIZER_FILES
from sketchax.errors import UserError

Json = dict[str, Any]

_TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
OPTIONAL_FILES = (*TOKENIZER_FILES[1:], _TOOL_TEMPLATE_FILE, "added_tokens.json", "config.json")
"""The files beside `tokenizer.json` that affect the ids or the chat template."""

GENERIC_CLASS = "PreTrainedTokenizerFast"
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_DEFAULT_SPECIAL_TOKENS = {  # The keys are the classes that replace the normalizer and the pre-tokenizer.
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "CodeLlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
_DEFAULT_CLASSES = {"llama": None, "gpt2": "GPT2Tokenizer", "qwen3": "Qwen2Tokenizer", None: None}  # By `model_type`.
_GENERIC_SOURCES = ("allenai/dolma2-tokenizer",)  # `AutoTokenizer` ignores their `tokenizer_class`.
_BPE_OPTIONS = (
    *("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"),
    *("fuse_unk", "byte_fallback", "ignore_merges"),
)


class _Resolution(NamedTuple):
    """What `AutoTokenizer` builds.

    Attributes:
        changes: The entries of `tokenizer.json` to replace. It is empty if the file already gives the same ids.
        special_tokens: The text of each named special token, by a key such as "eos_token".
    """

    changes: Json
    special_tokens: dict[str, str]


def resolve_tokenizer_files(files: Mapping[str, str], source: str) -> dict[str, str]:
    """Rewrites a published tokenizer's files so that `load_tokenizer` gives the ids of `AutoTokenizer`.

    Args:
        files: The text of `tokenizer.json`, and of the `OPTIONAL_FILES` that exist, by name.
        source: The directory or hub name that they come from.

    Returns:
        The files by name. A file that needs no change keeps its text, and so the tokenizer keeps its digest.
    """
    resolved = dict(files)
    try:
        definition = parse_json_object(files, "tokenizer.json")
        changes, special_tokens = _resolve_definition(definition, files, source)
        config = merge_config_files(files)
    except ValueError as error:
        raise UserError(f"Cannot use the tokenizer of {source}: {error}.") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot use the tokenizer of {source}: a file has a missing or invalid entry ({error!r})."
        ) from None
    if changes:
        resolved["tokenizer.json"] = json.dumps(definition | changes, ensure_ascii=False)
    has_tool_template = _TOOL_TEMPLATE_FILE in files
    if special_tokens != get_special_tokens(config) or has_tool_template:
        config = {key: value for key, value in config.items() if key not in SPECIAL_TOKEN_KEYS} | special_tokens
        if has_tool_template:
            templates = {"default": resolved.pop("chat_template.jinja", None), "tool_use": files[_TOOL_TEMPLATE_FILE]}
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
        resolved["tokenizer_config.json"] = json.dumps(config, indent=2)
        resolved.pop("special_tokens_map.json", None)
    return resolved


def loads_unchanged(files: Mapping[str, str], model_type: str) -> bool:
    """Checks that `AutoTokenizer` would use `tokenizer.json` as it is.

    Args:
        files: The tokenizer's files, by name.
        model_type: That of the `config.json` beside them.

    Returns:
        Whether it gives the ids of `tokenizer.json`.
    """
    config = merge_config_files(files)
    known_classes = {GENERIC_CLASS, "TokenizersBackend", *_DEFAULT_SPECIAL_TOKENS}
    declared = config.get("tokenizer_class", GENERIC_CLASS)
    if "auto_map" in config or known_classes.isdisjoint([declared, declared.removesuffix("Fast")]):
        return False
    files = {**files, "config.json": json.dumps({"model_type": model_type})}
    changes, special_tokens = _resolve_definition(parse_json_object(files, "tokenizer.json"), files, "")
    return not changes and special_tokens.items() >= get_special_tokens(config).items()


def pin_tokenizer_files(files: Mapping[str, str], model_type: str) -> dict[str, str]:
    """Rewrites a run's tokenizer config so that `AutoTokenizer` uses `tokenizer.json` as it is.

    Args:
        files: The run's tokenizer files, by name.
        model_type: That of the exported `config.json`. With "qwen2", `AutoTokenizer` ignores `tokenizer_class`, so
            check the result with `loads_unchanged`.

    Returns:
        The files by name.
    """
    pinned = dict(files)
    if "tokenizer.json" not in files or loads_unchanged(files, model_type):
        return pinned
    added_texts = set(read_added_tokens(files).values())
    config = merge_config_files(files)
    special_tokens = get_special_tokens(config)
    removed_keys = {"added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "auto_map"}
    removed_keys |= _get_token_entries(config).keys()
    config = {key: value for key, value in config.items() if key not in removed_keys}
    config["tokenizer_class"] = GENERIC_CLASS
    config |= dict.fromkeys(SPECIAL_TOKEN_KEYS)  # None overrides the default of the class that "qwen2" selects.
    for key, text in special_tokens.items():
        if text in added_texts:
            config[key] = text
        elif "chat_template.jinja" in pinned:  # Naming it would add a token, but the template must still render it.
            assignment = f"{{% set {key} = {json.dumps(text, ensure_ascii=False)} %}}\n"
            pinned["chat_template.jinja"] = assignment + pinned["chat_template.jinja"]
    pinned["tokenizer_config.json"] = json.dumps(config, indent=2, sort_keys=True)
    pinned.pop("special_tokens_map.json", None)
    return pinned


def _resolve_definition(definition: Json, files: Mapping[str, str], source: str) -> _Resolution:
    config = _read_config(files)
    class_name = _select_class(definition, config, parse_json_object(files, "config.json"), source)
    config = _DEFAULT_SPECIAL_TOKENS.get(class_name, {}) | config
    changes: Json = {}
    if class_name != GENERIC_CLASS:
        pipeline = _build_pipeline(class_name, config, definition["model"])
        if _describe_pipeline(pipeline) != _describe_pipeline(definition):
            changes |= pipeline
    added_tokens = _resolve_added_tokens(definition, config, files, class_name)
    if added_tokens != sorted(definition.get("added_tokens", []), key=lambda token: token["id"]):
        changes["added_tokens"] = added_tokens
    return _Resolution(changes, get_special_tokens(config))


def _read_config(files: Mapping[str, str]) -> Json:
    """Returns the tokenizer's arguments. `special_tokens_map.json` applies only without `added_tokens_decoder`."""
    config = parse_json_object(files, "tokenizer_config.json")
    if "additional_special_tokens" in config and not config.get("extra_special_tokens"):
        config["extra_special_tokens"] = config.pop("additional_special_tokens")
    if "added_tokens_decoder" not in config:
        config |= parse_json_object(files, "special_tokens_map.json")
    config.setdefault("extra_special_tokens", config.get("additional_special_tokens"))
    return config


def _select_class(definition: Json, config: Json, model_config: Json, source: str) -> str:
    """Returns a key of `_DEFAULT_SPECIAL_TOKENS`, or `GENERIC_CLASS` if `tokenizer.json` is used as it is."""
    model_type = model_config.get("model_type")
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    if model_type not in _DEFAULT_CLASSES or source.lower() in _GENERIC_SOURCES:
        return GENERIC_CLASS
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class") or _DEFAULT_CLASSES[model_type]
    class_name = str(declared).removesuffix("Fast")
    is_byte_level = '"ByteLevel"' in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])
    if class_name == "LlamaTokenizer" and is_byte_level:
        return GENERIC_CLASS
    if class_name in _DEFAULT_SPECIAL_TOKENS and "merges" in definition["model"]:
        return class_name
    return GENERIC_CLASS


def _build_pipeline(class_name: str, config: Json, model: Json) -> Json:
    """Returns the entries of `tokenizer.json` that the class replaces."""
    bpe = {"type": "BPE", "vocab": model["vocab"], "merges": model.get("merges", [])}
    if class_name.endswith("LlamaTokenizer"):
        prepend_scheme = "always" if config.get("legacy") and class_name == "LlamaTokenizer" else "first"
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if config.get("add_prefix_space") is False:
            prepend_scheme = "never"
        else:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        metaspace = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": prepend_scheme, "split": False}
        return {
            "normalizer": None,
            "pre_tokenizer": metaspace,
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": bpe | {"fuse_unk": True, "byte_fallback": True},
        }
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(config.get("add_prefix_space")), "trim_offsets": True}
    pipeline = {"normalizer": None, "pre_tokenizer": byte_level, "decoder": byte_level, "model": bpe}
    if class_name == "Qwen2Tokenizer":
        split = {"type": "Split", "pattern": {"Regex": QWEN2_PATTERN}, "behavior": "Isolated", "invert": False}
        pipeline["normalizer"] = {"type": "NFC"}
        pipeline["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
    return pipeline


def _describe_pipeline(definition: Json) -> list[object]:
    """Returns the options of a `tokenizer.json` that affect the ids, in a form that can be compared."""
    model = definition["model"]
    options = {name: model[name] for name in _BPE_OPTIONS if model.get(name)}
    has_all_bytes = options.get("byte_fallback") and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
    if has_all_bytes or "unk_token" not in options:
        options.pop("unk_token", None)
        options.pop("fuse_unk", None)
    return [options, "merges" in model, list_steps(definition, "normalizer"), list_steps(definition, "pre_tokenizer")]


def list_steps(definition: Json, part: str) -> list[Json]:
    """Returns the steps of a `tokenizer.json`'s `part`, without the options that do not affect the ids."""
    step = definition.get(part)
    if not step:
        return []
    if step["type"] == "Sequence":
        children = step.get("normalizers") or step.get("pretokenizers") or []
        return [nested for child in children for nested in list_steps({part: child}, part)]
    if step["type"] == "ByteLevel":
        return [{"use_regex": True, **step, "trim_offsets": True}]
    return [step]


def _resolve_added_tokens(definition: Json, config: Json, files: Mapping[str, str], class_name: str) -> list[Json]:
    """Returns the `added_tokens` of the result, ordered by id."""
    existing = {token["content"]: token for token in definition.get("added_tokens", [])}
    named = list(_get_token_entries(config).values())
    extra = config["extra_special_tokens"] or []
    if isinstance(extra, dict):
        named += extra.values()
        extra = []
    named_texts = set(map(_get_text, named))
    if "added_tokens_decoder" in config:
        declared = {int(index): token for index, token in config["added_tokens_decoder"].items()}
    else:
        special_texts = named_texts | set(map(_get_text, extra))
        legacy = parse_json_object(files, "added_tokens.json")
        declared = {index: {"content": text, "special": text in special_texts} for text, index in legacy.items()}
        declared |= {token["id"]: token for token in existing.values()}

    tokens: dict[str, Json] = {}
    if class_name == GENERIC_CLASS:
        tokens = {text: _create_token(token) for text, token in existing.items()}
    for _, entry in sorted(declared.items()):
        token = _create_token(entry)
        if token != tokens.get(token["content"]):
            tokens[token["content"]] = token | {"special": token["special"] or token["content"] in named_texts}
    for entry in [*named, *extra]:
        tokens.setdefault(_get_text(entry), _create_token(entry, special=True))
        if class_name == "Qwen2Tokenizer":
            tokens[_get_text(entry)] = _create_token(_get_text(entry), special=True)
    return _assign_token_ids(tokens, definition["model"]["vocab"])


def _assign_token_ids(tokens: Mapping[str, Json], vocabulary: Any) -> list[Json]:
    """Returns `tokens` by id. Declared ids only give the order: a token outside `vocabulary` gets the next free id."""
    if isinstance(vocabulary, list):
        vocabulary = {text: index for index, (text, _) in enumerate(vocabulary)}
    next_id = len(vocabulary)
    for text, token in tokens.items():
        if text in vocabulary:
            token["id"] = vocabulary[text]
        else:
            token["id"] = next_id
            next_id += 1
    return sorted(tokens.values(), key=lambda token: token["id"])


def _create_token(entry: str | Json, *, special: bool = False) -> Json:
    """Returns an element of `added_tokens`, without its id, for a token's text or its entry in a config."""
    options: Json = {} if isinstance(entry, str) else entry
    special = special or bool(options.get("special"))
    flags = {name: bool(options.get(name)) for name in ("single_word", "lstrip", "rstrip")}
    normalized = bool(options.get("normalized", not special))
    return {"content": _get_text(entry), **flags, "normalized": normalized, "special": special}


def _get_text(entry: str | Json) -> str:
    return entry if isinstance(entry, str) else entry["content"]


def _get_token_entries(config: Json) -> Json:
    """Returns the entries of `config` that name a token: the standard keys in order, then any other `*_token`."""
    keys = [*SPECIAL_TOKEN_KEYS, *(key for key in config if key.endswith("_token"))]
    return {key: config[key] for key in keys if isinstance(config.get(key), str | dict) and config[key]}
