"""Converting between the Transformer's fields and the `config.json` of a Llama, Mistral, Qwen2 or Qwen3."""

import json
import math
from collections.abc import Mapping
from typing import Any

from sketchax.errors import UserError, check_integer
from sketchax.models import Transformer
from sketchax.models.llama_reference import find_architecture_mismatch

_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {  # The values that `transformers` gives absent keys, by `model_type`.
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 2**17, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 2**15, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 2**15, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}
_QKV_PROJECTIONS = ("query", "key", "value")
_MLP_PROJECTIONS = ("gate", "up", "down")
_PROJECTIONS_BY_BIAS_OPTION = {"attention_bias": (*_QKV_PROJECTIONS, "out"), "mlp_bias": _MLP_PROJECTIONS}
_BIAS_OPTIONS_BY_MODEL_TYPE = {"llama": ("attention_bias", "mlp_bias"), "qwen3": ("attention_bias",)}
_SIZE_KEYS_BY_FIELD = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}
_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_ROPE_KEYS = ("type", "rope_type", "rope_theta", "partial_rotary_factor", *_SCALING_KEYS)
_SUPPORTED_VALUES: dict[str, list[Any]] = {  # Each option may also be absent.
    "attention_dropout": [0],
    "hidden_act": ["silu", "swish"],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
    "is_causal": [True],
    "rope_type": ["default", "llama3"],
    "quantization_config": [],
    "quantization": [],
    "auto_map": [],
}


def parse_llama_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a `config.json`.

    Args:
        config: The parsed file.

    Returns:
        The Transformer's fields.

    Raises:
        UserError: An option is invalid or not implemented.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _DEFAULT_OPTIONS:
        raise UserError(f"model_type {model_type!r} is not implemented, only {', '.join(_DEFAULT_OPTIONS)}.")
    class_name = _get_class_name(model_type)
    if config.get("architectures") not in (None, [], [class_name]):
        raise UserError(f"architectures {config['architectures']} is not implemented, only {class_name}.")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"rope_scaling or rope_parameters must be an object, not {rope!r}.")
    options = {**_DEFAULT_OPTIONS[model_type], **config, "rope_type": rope.get("type")}
    options |= {key: value for key, value in rope.items() if value is not None}
    if unsupported_keys := _find_unsupported_keys(options, rope):
        settings = ", ".join(f"{key}={json.dumps(options[key]):.80}" for key in unsupported_keys)
        raise UserError(f"{settings} is not implemented.")

    sizes = {field: _read_integer(options, key) for field, key in _SIZE_KEYS_BY_FIELD.items()}
    rotary_scaling = None
    if options["rope_type"] == "llama3":
        rotary_scaling = tuple(_read_number(options, key) for key in _SCALING_KEYS)
    return sizes | {
        "biases": _list_biased_projections(options) or False,
        "qk_norm": model_type == "qwen3",
        "kv_heads": _read_integer(options, "num_key_value_heads", sizes["heads"]),
        "head_size": _read_integer(options, "head_dim", sizes["width"] // sizes["heads"]),
        "tied": bool(options.get("tie_word_embeddings")),
        "norm_eps": float(_read_number(options, "rms_norm_eps", 1e-6)),
        "rotary_base": float(_read_number(options, "rope_theta", 10000)),
        "rotary_scaling": rotary_scaling,
        "gated": True,
        "causal": True,
        "encoder_layers": 0,
    }


def get_context_length(config: Mapping[str, Any]) -> int:
    """Returns the maximum number of tokens that the model of a `config.json` was trained to attend to."""
    key = "max_position_embeddings"
    length = config.get(key) or _DEFAULT_OPTIONS[config["model_type"]][key]
    check_integer(key, length, minimum=1)
    return length


def create_llama_config(model: Transformer) -> dict[str, Any]:
    """Returns the `config.json` of `model`. It has the older rotary keys, which every `transformers` reads."""
    family_options = _find_family_options(model)
    assert family_options is not None
    rope_scaling = None
    if model.rotary_scaling:
        *factors, original_length = model.rotary_scaling
        values = [*map(float, factors), int(original_length)]
        rope_scaling = {"rope_type": "llama3", **dict(zip(_SCALING_KEYS, values, strict=True))}
    return {
        **family_options,
        "architectures": [_get_class_name(family_options["model_type"])],
        **{key: getattr(model, field) for field, key in _SIZE_KEYS_BY_FIELD.items()},
        "num_key_value_heads": model.kv_heads or model.heads,
        "head_dim": model.resolved_head_size,
        "hidden_act": "silu",
        "tie_word_embeddings": bool(model.tied),
        "rms_norm_eps": float(model.norm_eps),
        "rope_theta": float(model.rotary_base),
        "rope_scaling": rope_scaling,
    }


def find_llama_mismatch(model: object) -> str | None:
    """Checks whether `transformers` can compute a model as a Llama or a Qwen.

    Args:
        model: Any model. LoRA adapters are no mismatch, since an export merges them.

    Returns:
        The reason why it cannot, or None if it can.
    """
    if isinstance(model, Transformer):
        model = model.clone(lora_rank=0)
    if mismatch := find_architecture_mismatch(model):
        return mismatch
    assert isinstance(model, Transformer)
    family_options = _find_family_options(model)
    if family_options is None:
        qualifier = " with QK-norm" if model.qk_norm else ""
        return f"no Llama or Qwen has biases = {model.biases}{qualifier}"
    if family_options["model_type"] == "llama" and model.width % model.heads:
        return "its heads do not divide its width"
    return None


def _find_unsupported_keys(options: Mapping[str, Any], rope: Mapping[str, Any]) -> list[str]:
    keys = [key for key, values in _SUPPORTED_VALUES.items() if options.get(key) not in (None, *values)]
    keys += [key for key in rope if key not in _ROPE_KEYS and key in options]
    if any(layer_type != "full_attention" for layer_type in options.get("layer_types") or ()):
        keys.append("layer_types")
    if _has_sliding_window(options):
        keys.append("sliding_window")
    return keys


def _has_sliding_window(options: Mapping[str, Any]) -> bool:
    if not options.get("sliding_window"):
        return False
    if options["model_type"].startswith("qwen"):  # These configs name a window even if no layer uses it.
        has_window_layers = options.get("max_window_layers") != options.get("num_hidden_layers")
        if not (options.get("use_sliding_window") and has_window_layers):
            return False
    # A window as long as the context masks nothing.
    return _read_integer(options, "sliding_window") < _read_integer(options, "max_position_embeddings", 2**17)


def _list_biased_projections(options: Mapping[str, Any]) -> tuple[str, ...]:
    if options["model_type"] == "qwen2":
        return _QKV_PROJECTIONS
    projections: tuple[str, ...] = ()
    for key in _BIAS_OPTIONS_BY_MODEL_TYPE.get(options["model_type"], ()):
        if options.get(key):
            projections += _PROJECTIONS_BY_BIAS_OPTION[key]
    return projections


def _find_family_options(model: Transformer) -> dict[str, Any] | None:
    """Returns the `model_type` and the bias options that give exactly the weights of `model`, or None."""
    biases = {*_QKV_PROJECTIONS, "out", *_MLP_PROJECTIONS}
    if model.biases is not True:
        biases = set(model.biases or ())
    model_type = "qwen3" if model.qk_norm else "llama"
    if model_type == "llama" and biases == set(_QKV_PROJECTIONS):
        return {"model_type": "qwen2"}
    options: dict[str, Any] = {"model_type": model_type}
    for key in _BIAS_OPTIONS_BY_MODEL_TYPE[model_type]:
        options[key] = biases.issuperset(_PROJECTIONS_BY_BIAS_OPTION[key])
    if set(_list_biased_projections(options)) != biases:
        return None
    return options


def _read_integer(options: Mapping[str, Any], key: str, default: int | None = None) -> Any:
    value = default if options.get(key) is None else options[key]
    check_integer(key, value, minimum=1)
    return value


def _read_number(options: Mapping[str, Any], key: str, default: float | None = None) -> Any:
    value = options.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UserError(f"{key} must be a number above 0, not {value!r}.")
    return value


def _get_class_name(model_type: str) -> str:
    return f"{model_type.capitalize()}ForCausalLM"
