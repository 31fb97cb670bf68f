"""Tokenizers that are ready to use. Each is defined by the files that `transformers` would load."""

import abc
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import final

import numpy as np
from numpy.typing import ArrayLike

from sketchax.data.iteration import batch_by_size
from sketchax.data.token_store.digests import compute_digest
from sketchax.data.tokenizers.chunking import Chunk, split_into_chunks
from sketchax.data.tokenizers.files import get_special_tokens, merge_config_files
from sketchax.errors import UserError
from sketchax.utils import extras

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
SPECIAL_TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>", "mask_token": "<mask>"}

# For each special token, the config keys that name it, and its usual texts if no config does.
_SPECIAL_TOKEN_CANDIDATES = {
    "bos": (("bos_token", "cls_token"), ("<bos>", "<s>", "<|begin_of_text|>", "[CLS]")),
    "eos": (("eos_token", "sep_token"), ("<eos>", "</s>", "<|end_of_text|>", "<|endoftext|>", "[SEP]")),
    "mask": (("mask_token",), ("<mask>", "[MASK]")),
}
_BATCH_CHARACTERS = 2**20
_ID_COUNT_KEY = "sketchax_ids_only"


class Tokenizer(abc.ABC):
    """Converts between text and ids.

    Attributes:
        files: The text of the files that define it, by name.
        vocab_size: One more than the greatest id.
        bos: The id that starts a document. It equals `eos` if the vocabulary has no such token.
        eos: The id that ends a document.
        adds_bos: Whether `transformers` puts `bos` before every text.
        mask: The id that replaces a masked token, or None.
        special_ids: The ids that represent no text.
        unit: The name of its tokens in a count: "bytes" or "tokens".
    """

    files: dict[str, str]
    vocab_size: int
    bos: int
    eos: int
    adds_bos: bool = False
    mask: int | None
    special_ids: np.ndarray
    unit: str

    def encode(self, text: str) -> np.ndarray:
        """Tokenizes a string.

        Args:
            text: The string.

        Returns:
            Its int32 ids, with no special ids added.
        """
        try:
            ids, _ = self.encode_batch([text.encode()])
        except UnicodeEncodeError:
            raise UserError(f"{text!r:.60} is not UTF-8 text.") from None
        return ids.astype(np.int32)

    def decode(self, ids: ArrayLike) -> str:
        """Converts ids to a string.

        Args:
            ids: The ids. Special ids and those outside the vocabulary are skipped.

        Returns:
            The text, with U+FFFD for invalid bytes.
        """
        ids = np.asarray(ids, np.int64)
        is_text = (ids >= 0) & (ids < self.vocab_size) & ~np.isin(ids, self.special_ids)
        return self._decode(ids[is_text])

    @property
    def digest(self) -> str:
        """A hash of everything that determines the ids."""
        splits_special_tokens = _splits_special_tokens(self.files)
        return compute_digest(self.files["tokenizer.json"], self.bos, self.eos, self.mask, splits_special_tokens)

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """Tokenizes several texts.

        Args:
            texts: The texts, in UTF-8.

        Returns:
            Their concatenated ids, and the number of ids in each.
        """

    def encode_stream(self, blocks: Iterable[bytes]) -> Iterator[np.ndarray]:
        """Tokenizes one long text in bounded memory.

        Args:
            blocks: Consecutive parts of the text, in UTF-8.

        Yields:
            Consecutive parts of its ids.
        """
        for block in blocks:
            ids, _ = self.encode_batch([block])
            yield ids

    def count_token_bytes(self) -> np.ndarray | None:
        """Returns the number of UTF-8 bytes that each id represents, or None if the tokenizer is lossy."""
        return None

    @abc.abstractmethod
    def _decode(self, ids: np.ndarray) -> str: ...


@final
class ByteTokenizer(Tokenizer):
    """Each UTF-8 byte is its own id. The special ids are bytes that never occur in UTF-8."""

    vocab_size = 256
    bos = 253
    eos = 254
    mask = 255
    special_ids = np.array([bos, eos, mask])
    unit = "bytes"

    def __init__(self) -> None:
        # Byte-level vocabularies represent the unprintable bytes by the characters from U+0100 on.
        symbols = [chr(byte) for byte in range(self.bos)]
        for index, byte in enumerate([*range(33), *range(127, 161), 173]):
            symbols[byte] = chr(256 + index)
        vocabulary = {symbol: index for index, symbol in enumerate([*symbols, *SPECIAL_TOKENS.values()])}
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        definition = {
            "version": "1.0",
            "added_tokens": [{"id": vocabulary[text], "content": text, **flags} for text in SPECIAL_TOKENS.values()],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }
        self.files = create_tokenizer_files(json.dumps(definition))

    def encode_batch(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        return np.frombuffer(b"".join(texts), np.uint8), np.fromiter(map(len, texts), np.int64)

    def count_token_bytes(self) -> np.ndarray:
        return (np.arange(self.vocab_size) < self.bos).astype(np.int32)

    def _decode(self, ids: np.ndarray) -> str:
        return ids.astype(np.uint8).tobytes().decode(errors="replace")


@final
class IdTokenizer(Tokenizer):
    """Replaces the unknown tokenizer of token shards. Its text is the ids, written as decimal numbers.

    Args:
        id_count: The number of ids in the shards. The next id is `bos` and `eos`.
    """

    mask = None
    unit = "tokens"

    def __init__(self, id_count: int) -> None:
        self.vocab_size = id_count + 1
        self.bos = id_count
        self.eos = id_count
        self.special_ids = np.array([id_count])
        eos_text = SPECIAL_TOKENS["eos_token"]
        vocabulary = {str(index): index for index in range(id_count)} | {eos_text: id_count}
        definition = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": eos_text},
        }
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos_text, _ID_COUNT_KEY: id_count}
        self.files = {"tokenizer.json": json.dumps(definition), "tokenizer_config.json": json.dumps(config, indent=2)}

    def encode_batch(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        id_lists = [self._parse_ids(text) for text in texts]
        return np.fromiter(itertools.chain.from_iterable(id_lists), np.int32), np.fromiter(map(len, id_lists), np.int64)

    def _parse_ids(self, text: bytes) -> list[int]:
        if text.isspace():  # The default prompt is a newline, and must have a token.
            return [0]
        words = text.split()
        if not all(word.isdigit() and len(word) < 10 and int(word) < self.eos for word in words):
            raise UserError(
                f"The token shards came with no tokenizer, so a text must be ids below {self.eos:,}, such as '12 7'."
            )
        return list(map(int, words))

    def _decode(self, ids: np.ndarray) -> str:
        return " ".join(map(str, ids.tolist()))


@final
class _LibraryTokenizer(Tokenizer):
    """Any `tokenizer.json`, run by Hugging Face's `tokenizers`."""

    unit = "tokens"

    def __init__(self, files: dict[str, str]) -> None:
        tokenizers = extras.import_optional("tokenizers")
        self.files = files
        splits_special_tokens = _splits_special_tokens(files)
        try:
            self._library = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(f"tokenizer.json is not valid ({error})") from None
        self._library.no_padding()
        self._library.no_truncation()
        self._library.encode_special_tokens = splits_special_tokens
        self.vocab_size = max(self._library.get_vocab().values(), default=-1) + 1

        added_tokens = self._library.get_added_tokens_decoder()
        special_ids_by_text = {token.content: index for index, token in added_tokens.items() if token.special}
        eos = self._find_special_id("eos", special_ids_by_text)
        if eos is None:
            raise ValueError("it has no end-of-text token. Name one as eos_token in tokenizer_config.json")
        bos = self._find_special_id("bos", special_ids_by_text)
        self.eos = eos
        self.bos = eos if bos is None else bos
        self.mask = self._find_special_id("mask", special_ids_by_text)
        self.adds_bos = self._library.encode("").ids[:1] == [self.bos]
        special_ids = {*special_ids_by_text.values(), self.bos, self.eos}
        if self.mask is not None:
            special_ids.add(self.mask)
        self.special_ids = np.array(sorted(special_ids))

    def encode_batch(self, texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        chunks = []
        text_indices = []
        for index, text in enumerate(texts):
            for chunk in split_into_chunks(self._library, [text.decode()]):
                if chunk.text:
                    chunks.append(chunk)
                    text_indices.append(index)
        id_arrays = [np.zeros(0, np.int32)]
        chunk_lengths = []
        for ids, lengths in self._encode_chunks(chunks):
            id_arrays.append(ids)
            chunk_lengths += lengths
        text_lengths = np.bincount(np.array(text_indices, np.int64), chunk_lengths, len(texts))
        return np.concatenate(id_arrays), text_lengths.astype(np.int64)

    def encode_stream(self, blocks: Iterable[bytes]) -> Iterator[np.ndarray]:
        chunks = split_into_chunks(self._library, map(bytes.decode, blocks))
        return (ids for ids, _ in self._encode_chunks(chunks))

    def count_token_bytes(self) -> np.ndarray | None:
        definition = json.loads(self.files["tokenizer.json"])
        pipeline = json.dumps([definition.get(part) for part in ("normalizer", "pre_tokenizer", "decoder")])
        is_byte_level = '"ByteLevel"' in pipeline
        if not is_byte_level and '"\\u2581"' not in pipeline:  # Such tokenizers, like WordPiece, drop spaces.
            return None
        byte_counts = np.zeros(self.vocab_size, np.int32)
        for text, index in self._library.get_vocab(with_added_tokens=False).items():
            if is_byte_level:
                byte_counts[index] = len(text)
            else:  # A byte piece and SentencePiece's space symbol are one byte each.
                byte_counts[index] = len(re.sub("^<0x..>$|\u2581", " ", text).encode())
        for index, token in self._library.get_added_tokens_decoder().items():
            byte_counts[index] = len(token.content.encode())
        byte_counts[self.special_ids] = 0
        return byte_counts

    def _find_special_id(self, name: str, special_ids_by_text: Mapping[str, int]) -> int | None:
        config_keys, usual_texts = _SPECIAL_TOKEN_CANDIDATES[name]
        named_texts = get_special_tokens(merge_config_files(self.files))
        candidates = [self._library.token_to_id(named_texts[key]) for key in config_keys if key in named_texts]
        candidates += map(special_ids_by_text.get, usual_texts)
        return next((index for index in candidates if index is not None), None)

    def _encode_chunks(self, chunks: Iterable[Chunk]) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Yields the concatenated ids of each batch of chunks, and the number of ids in each chunk."""
        for batch in batch_by_size(chunks, lambda chunk: len(chunk.text), _BATCH_CHARACTERS):
            encodings = self._library.encode_batch_fast([chunk.text for chunk in batch], add_special_tokens=False)
            id_lists = []
            for encoding, chunk in zip(encodings, batch, strict=True):
                ids = encoding.ids
                del ids[: chunk.context_token_count]
                id_lists.append(ids)
            lengths = list(map(len, id_lists))
            yield np.fromiter(itertools.chain.from_iterable(id_lists), np.int32, sum(lengths)), lengths

    def _decode(self, ids: np.ndarray) -> str:
        return self._library.decode(ids.tolist())


def create_tokenizer_files(definition: str) -> dict[str, str]:
    """Creates the files of one of Sketchax's own tokenizers, which encode a special token's text as ordinary text.

    Args:
        definition: A `tokenizer.json` that has the `SPECIAL_TOKENS`.

    Returns:
        The files by name.
    """
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **SPECIAL_TOKENS,
        "pad_token": SPECIAL_TOKENS["eos_token"],
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
    }
    return {"tokenizer.json": definition, "tokenizer_config.json": json.dumps(config, indent=2)}


def create_files_with_bos(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the files of `tokenizer`, changed so that `transformers` puts `bos` before every text."""
    if tokenizer.adds_bos:
        return tokenizer.files
    tokenizers = extras.import_optional("tokenizers")
    library = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"])
    bos_text = library.id_to_token(tokenizer.bos)
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single=[bos_text, "$A"], pair=[bos_text, "$A", bos_text, "$B"], special_tokens=[(bos_text, tokenizer.bos)]
    )
    return tokenizer.files | {"tokenizer.json": library.to_str()}


def load_tokenizer(files: Mapping[str, str], name: str) -> Tokenizer:
    """Loads a tokenizer.

    Args:
        files: The text of its files, by name. Those that are not `TOKENIZER_FILES` are ignored.
        name: Its origin, for errors.

    Returns:
        The tokenizer.
    """
    files = {file_name: files[file_name] for file_name in TOKENIZER_FILES if file_name in files}
    if "tokenizer.json" not in files:
        raise UserError(f"{name} has no tokenizer.json.")
    byte_tokenizer = ByteTokenizer()
    if files == byte_tokenizer.files:
        return byte_tokenizer
    try:
        if id_count := merge_config_files(files).get(_ID_COUNT_KEY):
            return IdTokenizer(int(id_count))
        return _LibraryTokenizer(files)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"Cannot use the tokenizer of {name}: {error}.") from None


def _splits_special_tokens(files: Mapping[str, str]) -> bool:
    return bool(merge_config_files(files).get("split_special_tokens"))
