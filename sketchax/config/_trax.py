"""Recognizes the names in Trax gin files, so that an error can link to the page that translates them."""

HINT = " That name is from Trax, whose gin files Sketchax does not read. docs/moving.md lists the equivalents."

_PACKAGES = {"trax", "tensor2tensor"}
_CONFIGURABLES = {
    *("train", "batcher", "batch_fn", "batch_fun", "data_streams", "inputs", "make_inputs", "shuffle_and_batch_data"),
    *("multifactor", "MultifactorSchedule", "warmup", "warmup_and_rsqrt_decay"),
    *("TransformerLM", "TransformerEncoder", "ReformerLM", "Reformer"),
}
_PARAMETERS = {
    *("d_model", "d_ff", "n_heads", "n_layers", "n_encoder_layers", "n_decoder_layers", "max_len", "input_vocab_size"),
    *("weight_decay_rate", "graft", "epsilon1", "epsilon2"),
}


def is_module(name: str) -> bool:
    """Returns whether the dotted `name` is inside a Trax package."""
    return name.partition(".")[0] in _PACKAGES


def is_configurable(name: str) -> bool:
    """Returns whether Trax configs commonly bind `name`."""
    return is_module(name) or name.rpartition(".")[2] in _CONFIGURABLES


def is_parameter(name: str) -> bool:
    """Returns whether `name` is a Trax parameter of a model or optimizer that Sketchax also has."""
    return name in _PARAMETERS
