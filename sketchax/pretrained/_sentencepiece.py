"""The SentencePiece model of a `tokenizer.json` with byte fallback, such as Llama 2's and Mistral's.

llama.cpp merges such a vocabulary by the pieces' scores, which its converter reads only from `tokenizer.model`.
"""

import enum
import json
import re
import struct
from typing import Any, NamedTuple

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_BPE_MODEL_TYPE = 2


class PieceType(enum.IntEnum):
    """The values of SentencePiece's `ModelProto.SentencePiece.Type`, which GGUF shares."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    """One entry of a vocabulary. Of two possible merges, the one whose result has the higher `score` is applied."""

    text: str
    score: float
    type: PieceType


def is_sentencepiece(definition: dict[str, Any]) -> bool:
    """Returns whether a parsed `tokenizer.json` is a SentencePiece BPE model with all 256 byte pieces."""
    model = definition["model"]
    if not (model.get("byte_fallback") and "merges" in model and "\u2581" in model["vocab"]):
        return False
    return sum(bool(_BYTE_PIECE.fullmatch(text)) for text in model["vocab"]) == 256


def adds_prefix_space(definition: dict[str, Any]) -> bool:
    """Returns whether a SentencePiece `tokenizer.json` prepends a space to a text."""
    steps = json.dumps([definition.get("normalizer"), definition.get("pre_tokenizer")])
    return '"Prepend"' in steps or ('"Metaspace"' in steps and '"never"' not in steps)


def list_merges(definition: dict[str, Any]) -> list[list[str]]:
    """Returns the pairs of a BPE `tokenizer.json` by rank. Older files join each pair with a space."""
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in definition["model"]["merges"]]


def list_pieces(definition: dict[str, Any], size: int) -> list[Piece]:
    """Returns the first `size` entries of a parsed BPE `tokenizer.json`, with a placeholder for each unassigned id."""
    model = definition["model"]
    merges = list_merges(definition)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    pieces = {}
    for text, index in model["vocab"].items():
        is_byte = model.get("byte_fallback") and _BYTE_PIECE.fullmatch(text)
        score = -ranks.get(text, len(merges))
        pieces[index] = Piece(text, score, PieceType.BYTE if is_byte else PieceType.NORMAL)
    for token in definition.get("added_tokens", []):
        piece_type = PieceType.CONTROL if token["special"] else PieceType.USER_DEFINED
        pieces[token["id"]] = Piece(token["content"], 0, piece_type)
    unknown = model.get("unk_token") or "<unk>"
    if model.get("byte_fallback") and unknown in model["vocab"]:
        pieces[model["vocab"][unknown]] = Piece(unknown, 0, PieceType.UNKNOWN)
    return [pieces.get(index) or Piece(f"[PAD{index}]", 0, PieceType.UNUSED) for index in range(size)]


def serialize_sentencepiece(definition: dict[str, Any], size: int) -> bytes | None:
    """Returns the content of `tokenizer.model` for `size` ids, or None if the tokenizer has no such model."""
    if not is_sentencepiece(definition):
        return None
    pieces = list_pieces(definition, size)
    if not any(piece.type == PieceType.UNKNOWN for piece in pieces):  # SentencePiece requires one.
        return None
    # The numbers are the fields of sentencepiece_model.proto.
    entries = (_encode_message({1: text.encode(), 2: float(score), 3: kind}) for text, score, kind in pieces)
    trainer_spec = _encode_message({3: _BPE_MODEL_TYPE, 4: size, 35: True})  # 35 is `byte_fallback`.
    normalizer_spec = _encode_message({1: b"identity", 3: adds_prefix_space(definition), 4: False})
    encoded_pieces = b"".join(_encode_message({1: entry}) for entry in entries)
    return encoded_pieces + _encode_message({2: trainer_spec, 3: normalizer_spec})


def _encode_message(fields: dict[int, bytes | float | int]) -> bytes:
    """Returns the Protocol Buffers encoding of values by field number."""
    encoded = b""
    for number, value in fields.items():
        if isinstance(value, bytes):
            encoded += _encode_varint(number << 3 | 2) + _encode_varint(len(value)) + value
        elif isinstance(value, float):
            encoded += _encode_varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            encoded += _encode_varint(number << 3) + _encode_varint(value)
    return encoded


def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
