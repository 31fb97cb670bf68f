"""The `tokenizer.model` of an export, as the Protocol Buffers library parses it."""

import json

import numpy as np
import tokenizers
from google.protobuf import empty_pb2, unknown_fields

from sketchax.models import Transformer
from sketchax.pretrained import export_llama
from tests.support.exports import SIZES, create_numpy_weights, create_sentencepiece_files


def parse_message(content):
    """Returns the (field number, value) pairs of a Protocol Buffers message, as that library parses it."""
    return [
        (field.field_number, field.data)
        for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(content))
    ]


def test_a_sentencepiece_tokenizer_is_exported_with_its_model(tmp_path):
    sentencepiece_files = create_sentencepiece_files()
    model = Transformer(**SIZES, vocab_size=320)
    export_llama(model, create_numpy_weights(model), tmp_path, sentencepiece_files, bos=1, eos=2, max_positions=8)
    fields = parse_message((tmp_path / "tokenizer.model").read_bytes())
    pieces = [dict(parse_message(value)) for number, value in fields if number == 1]
    texts = [piece[1].decode() for piece in pieces]
    vocabulary = tokenizers.Tokenizer.from_str(sentencepiece_files["tokenizer.json"]).get_vocab()
    assert len(set(texts)) == 320
    assert all(texts[index] == text for text, index in vocabulary.items())
    expected_types = {"the": 1, "<unk>": 2, "</s>": 3, "<tool>": 4, "[PAD319]": 5, "<0x0A>": 6}
    assert {text: pieces[texts.index(text)][3] for text in expected_types} == expected_types
    merged_texts = map("".join, json.loads(sentencepiece_files["tokenizer.json"])["model"]["merges"])
    scores = np.uint32([pieces[texts.index(text)][2] for text in merged_texts]).view(np.float32)
    assert (np.diff(scores) < 0).all()
    assert dict(parse_message(dict(fields)[2])) == {3: 2, 4: 320, 35: 1}
