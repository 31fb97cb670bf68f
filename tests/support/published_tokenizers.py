"""Small tokenizers of the published kinds. Run with `transformers` installed, it stores that library's ids."""

import hashlib
import json
import random
import sys
import tempfile
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

REFERENCE_PATH = Path(__file__).with_name("auto_tokenizer_reference.json")
CASE_COUNT = 200
MARKERS = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<turn>", "<end>", "<pad>", "<image>"]
TEXTS = ["the cat  12 sat.\n\nIT'S e\u0301 天", " the", *(f"a{marker}the {marker} at" for marker in MARKERS)]


def build_tokenizer(rng, is_byte_level):
    space = "Ġ" if is_byte_level else "\u2581"
    merges = [("t", "h"), ("th", "e"), (space, "the"), ("a", "t"), (space, space), ("1", "2"), ("'", "S")]
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(rng.choice([128, 256]))), *"\u2581acehst12'S"]
    if is_byte_level:
        merges.append((".", "Ċ"))
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*MARKERS[:3], *alphabet, *map("".join, merges), space + "cat"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    if is_byte_level:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rng.random() < 0.3))
        split = rng.choice([pre_tokenizers.Digits(True), pre_tokenizers.Split(Regex(r"\s+"), "isolated"), None])
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level]) if split else byte_level
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        if rng.random() < 0.5:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    if rng.random() < 0.5:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def generate_files(seed):
    """Returns a tokenizer's files by name, in which the configs may disagree with tokenizer.json."""
    rng = random.Random(seed)
    is_byte_level = rng.random() < 0.5
    tokenizer = build_tokenizer(rng, is_byte_level)
    tokenizer.add_special_tokens(MARKERS[:6])
    definition = json.loads(tokenizer.to_str())
    declared = {token["id"]: {k: v for k, v in token.items() if k != "id"} for token in definition["added_tokens"]}
    definition["added_tokens"] = definition["added_tokens"][: rng.choice([2, 4, 6, 6])]

    classes = ["PreTrainedTokenizerFast", "TokenizersBackend", "LlamaTokenizer", "LlamaTokenizerFast", None]
    model_types = ["llama", "llama", "mistral", None]
    if is_byte_level:
        classes += ["GPT2Tokenizer", "GPT2TokenizerFast", "Qwen2Tokenizer"]
        model_types += ["qwen2", "qwen3", "gpt2", "phi3"]
    class_name = rng.choice(classes)
    model_type = rng.choice(model_types) or (None if class_name else "llama")
    config = {"eos_token": rng.choice(["</s>", "<end>"])} | ({"tokenizer_class": class_name} if class_name else {})
    options = {
        "legacy": [True, False, None],
        "add_prefix_space": [True, False],
        "add_bos_token": [True, False],
        "bos_token": ["<s>", None, {"__type": "AddedToken", "content": "<s>", "normalized": False, "rstrip": True}],
        "unk_token": ["<unk>", None],
        "pad_token": ["<pad>", "</s>"],
        "image_token": ["<image>"],
        "additional_special_tokens": [["<turn>"], ["<image>", "<turn>"], []],
        "extra_special_tokens": [{}, ["<turn>"]],
    }
    config |= {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.4}
    files = {"tokenizer.json": definition, "tokenizer_config.json": config}
    if rng.random() < 0.5:
        rng.choice(list(declared.values()))[rng.choice(["lstrip", "rstrip", "normalized"])] = True
        config["added_tokens_decoder"] = dict(list(declared.items())[: rng.choice([5, 6, 6])])
    if rng.random() < 0.4:
        eos_token = {"content": rng.choice(["</s>", "<end>"]), "lstrip": False, "normalized": False}
        files["special_tokens_map.json"] = {"eos_token": eos_token, "additional_special_tokens": ["<turn>"]}
    if rng.random() < 0.3:
        files["added_tokens.json"] = {token["content"]: index for index, token in list(declared.items())[3:]}
    if model_type:
        files["config.json"] = {"model_type": model_type}
    return {name: json.dumps(content) for name, content in files.items()}


def create_prefix_space_files():
    """Returns the files of a tokenizer that, like Llama 2's, prepends a space to each text."""
    pieces = dict.fromkeys(["<unk>", "</s>", *"▁thecaféмирsonm,42\n", "▁t", "▁c"])
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "t"), ("▁", "c")], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(["</s>"])
    return {"tokenizer.json": tokenizer.to_str()}


def train_tokenizer(kind, text):
    """Trains a small `tokenizers.Tokenizer` of one of the published kinds on the start of `text`."""
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    if kind == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(vocab_size=60, unk_token="<unk>", **options)
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        trainer = trainers.WordPieceTrainer(vocab_size=120, **options)
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        trainer = trainers.BpeTrainer(vocab_size=120, **options)
    digit_split = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    pre_tokenizers_by_kind = {
        "prepend_first": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "prepend_always": pre_tokenizers.Metaspace(),
        "unigram": pre_tokenizers.Metaspace(),
        "byte_level": pre_tokenizers.Sequence([digit_split, pre_tokenizers.ByteLevel(add_prefix_space=True)]),
        "wordpiece": pre_tokenizers.BertPreTokenizer(),
    }
    tokenizer.pre_tokenizer = pre_tokenizers_by_kind[kind]
    tokenizer.train_from_iterator([text[start : start + 40] for start in range(0, 6000, 40)], trainer)
    return Tokenizer.from_str(tokenizer.to_str())  # Saving rounds Unigram's scores, which changes how ties break.


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")
    return directory


def hash_ids(encode, eos):
    """Returns a short hash of the end token's id and of `encode(text)` for each of `TEXTS`."""
    return hashlib.sha256(json.dumps([eos, *map(encode, TEXTS)]).encode()).hexdigest()[:8]


def store_reference(scratch, case_count):
    import transformers

    hashes = []
    for seed in range(case_count):
        tokenizer = transformers.AutoTokenizer.from_pretrained(write_files(scratch / str(seed), generate_files(seed)))
        hashes.append(hash_ids(tokenizer.encode, tokenizer.eos_token_id))
    REFERENCE_PATH.write_text(json.dumps({"transformers": transformers.__version__, "hashes": hashes}) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        store_reference(Path(scratch_directory), int(sys.argv[1]) if sys.argv[1:] else CASE_COUNT)
