"""Tiny models, templates and conversations. Run where `transformers` is installed, it stores that library's results."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

REFERENCE_PATH = Path(__file__).with_name("transformers_reference.json")

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_CONFIG = {"model_type": "llama", **SIZES}
SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LLAMA3_CONFIG = LLAMA_CONFIG | {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 0.01,
    "max_position_embeddings": 99,
}
UNUSED_WINDOW = {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1}
CONFIGS = {
    "plain": LLAMA_CONFIG,
    "old rope": LLAMA3_CONFIG | {"rope_theta": 50, "rope_scaling": SCALING},
    "new rope, tied": LLAMA3_CONFIG | {"rope_parameters": SCALING | {"rope_theta": 50}, "tie_word_embeddings": True},
    "biases": LLAMA_CONFIG | {"attention_bias": True, "mlp_bias": True},
    "mistral": LLAMA3_CONFIG | {"model_type": "mistral", "sliding_window": None},
    "qwen2": LLAMA_CONFIG
    | UNUSED_WINDOW
    | {"model_type": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": LLAMA3_CONFIG | {"model_type": "qwen3", "rope_theta": 1e6},
    "qwen3, biases": LLAMA3_CONFIG | {"model_type": "qwen3", "attention_bias": True},
}
TOKENS = np.arange(20)[None] ** 2 * 7 % 37

MARKERS = ["<s>", "</s>", "<|open|>", "<|close|>"]
TEMPLATES = {
    "markers and a default system turn": (
        "{% if messages[0].role != 'system' %}<|open|>system\nBe brief.<|close|>\n{% endif %}\n"
        "{% for m in messages %}\n<|open|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|close|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|close|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    ),
    "no header, trimmed, the system turn moved to the last question": (
        "{{ bos_token }}{% set questions = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% elif m.role == 'user' %}[Q] "
        "{% if m is sameas questions[-1] and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
        "{{ m.content | trim }} [A]{% else %}{% generation %} {{ m.content | trim }}{{ eos_token }}{% endgeneration %}"
        "{% endif %}{% endfor %}"
    ),
    "tools, and reasoning in the last answer alone": (
        "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>{% endif %}{% set at = namespace(question=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set at.question = loop.index0 %}{% endif %}{% endfor %}"
        "{% for m in messages %}<|open|>{{ m.role + '\\n' }}{% if m.role != 'assistant' %}{{ m.content }}<|close|>"
        "{% else %}{% generation %}{% set thought, _, said = m.content.rpartition('</why>') %}"
        "{% if loop.index0 > at.question %}<why>{{ m.reasoning_content or thought[5:] }}</why>{% endif %}{{ said }}"
        "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}<|close|>{% endgeneration %}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% else %}</s>{% endif %}"
    ),
}


def create_row(*contents, system=None):
    """Returns a row whose turns have `contents`, and alternate between the user and the assistant."""
    messages = [{"role": "system", "content": system}] if system else []
    for index, content in enumerate(contents):
        messages.append({"role": "assistant" if index % 2 else "user", "content": content})
    return {"messages": messages}


CONVERSATIONS = [
    create_row("the cat", "the hat"),
    create_row("assistant", "assistant", " yes \n", "\n Grüße, 世界. ", "<why>x</why>?", "the end", system="user"),
    create_row("say <|close|> [A]", "<why>so</why>it is <|close|> or </s>, then", "and?", "<why>as</why>no", "bye"),
    {
        "messages": [
            {"role": "user", "content": "sum"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"function": {"name": "add", "arguments": {"b": 1, "a": 2}}}],
            },
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "It is 3.", "reasoning": "1 + 2"},
        ],
        "tools": [{"name": "add", "description": "a < b, é"}],
    },
]
GENERATION_CONFIG = {"repetition_penalty": 1.5, "max_new_tokens": 12, "eos_token_id": [262, 264]}


def select_conversations(template):
    """Returns the `CONVERSATIONS` that `template` can render."""
    return [row for row in CONVERSATIONS if "tools" in template or "tools" not in row]


def remove_generation_tags(template):
    """Returns a template that renders the same text, and does not tag the answers."""
    return re.sub(r"\{% (end)?generation %\}", "", template)


MARKER_TEMPLATE = remove_generation_tags(TEMPLATES["markers and a default system turn"])


def create_tiny_tokenizer_files(template=None):
    """Returns a byte-level BPE with a few merges, one of which joins a header's newline to an answer's space."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("a", "t"), ("Ċ", "Ġ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    library = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(MARKERS)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    if template:
        config["chat_template"] = template
    return {"tokenizer.json": library.to_str(), "tokenizer_config.json": json.dumps(config)}


def list_layer_shapes(config):
    """Returns the shape of each tensor of one layer, by name."""
    head_size = config.get("head_dim", 4)
    query_size = config["num_attention_heads"] * head_size
    kv_size = config.get("num_key_value_heads", config["num_attention_heads"]) * head_size
    attention = {
        "self_attn.q_proj": [query_size, 16],
        "self_attn.k_proj": [kv_size, 16],
        "self_attn.v_proj": [kv_size, 16],
        "self_attn.o_proj": [16, query_size],
    }
    mlp = {"mlp.gate_proj": [24, 16], "mlp.up_proj": [24, 16], "mlp.down_proj": [16, 24]}
    modules = {"input_layernorm": [16], "post_attention_layernorm": [16]} | attention | mlp
    if config["model_type"] == "qwen3":
        modules |= {"self_attn.q_norm": [head_size], "self_attn.k_norm": [head_size]}
    biased_modules = []
    if config["model_type"] == "qwen2":
        biased_modules += list(attention)[:3]
    elif config.get("attention_bias"):
        biased_modules += attention
    if config.get("mlp_bias"):
        biased_modules += mlp
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    return shapes | {f"{name}.bias": modules[name][:1] for name in biased_modules}


def create_random_tensors(config):
    shapes = {}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in list_layer_shapes(config).items()}
    table_shape = [config["vocab_size"], 16]
    shapes |= {"model.embed_tokens.weight": table_shape, "model.norm.weight": [16]}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table_shape
    rng = np.random.RandomState(0)  # Its stream is the same in every NumPy version.
    return {name: np.float32(rng.normal(len(shape) == 1, 0.4, shape)) for name, shape in shapes.items()}


def write_model(directory, config=LLAMA_CONFIG, tensors=None, shards=1):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    tensors = tensors or create_random_tensors(config)
    if shards == 1:
        save_file(tensors, directory / "model.safetensors")
        return directory
    weight_map = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file_name in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file_name}, directory / file_name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def write_chat_model(directory, family="qwen3", **options):
    write_model(directory, CONFIGS[family] | {"vocab_size": 272} | options)
    for name, text in create_tiny_tokenizer_files(MARKER_TEMPLATE).items():
        (directory / name).write_text(text)
    return directory


def store_reference(scratch_directory):
    import torch
    import transformers

    reference = {"transformers": transformers.__version__, "logits": {}, "chats": {}}
    for index, (name, config) in enumerate(CONFIGS.items()):
        model = transformers.AutoModelForCausalLM.from_pretrained(write_model(scratch_directory / str(index), config))
        logits = model(torch.tensor(TOKENS)).logits[0, -1]
        reference["logits"][name] = logits.double().round(decimals=5).tolist()

    directory = write_chat_model(scratch_directory / "chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    for name, template in TEMPLATES.items():
        reference["chats"][name] = []
        for row in select_conversations(template):
            encoded = tokenizer.apply_chat_template(
                row["messages"], row.get("tools"), chat_template=template, return_assistant_tokens_mask=True
            )
            reference["chats"][name].append([encoded["input_ids"], "".join(map(str, encoded["assistant_masks"]))])

    (directory / "generation_config.json").write_text(json.dumps(GENERATION_CONFIG))
    messages = create_row("the cat")["messages"]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(directory).generate(**prompt)
    reference["answer"] = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    REFERENCE_PATH.write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        store_reference(Path(temporary_directory))
