"""One generated source of each kind, and the hash of its batches.

`stored/batches.json` holds the hashes that commit 728c548 gave for these sources. Changing a generator invalidates it.
"""

import gzip
import hashlib
import itertools
import json
from pathlib import Path

import numpy as np

from sketchax import cli
from sketchax.data import Images, MaskedText, Pairs, Subwords, Text, WordPairs
from sketchax.models import Transformer
from sketchax.rl import Episodes
from sketchax.tasks import Forecast, Policy
from sketchax.timeseries import Series

SEQUENCE_LENGTH = 24


def generate_sentences(seed, count):
    """Returns sentences of 2 to 19 words, which depend on no library's random numbers."""
    sentences = []
    for index in range(count):
        content = hashlib.sha256(f"{seed} {index}".encode()).digest()
        word_count = 2 + content[0] % 18
        sentences.append(" ".join(f"w{byte % 50}" for byte in content[1 : 1 + word_count]))
    return sentences


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "".join(f"{line}\n" for line in lines).encode()
    if path.suffix == ".gz":
        content = gzip.compress(content, mtime=0, compresslevel=0)
    path.write_bytes(content)


def write_documents(path, texts):
    write_lines(path, [json.dumps({"text": text}) for text in texts])


def write_conversations(path, seed, count):
    rows = []
    for question, answer in itertools.batched(generate_sentences(seed, 2 * count), 2):
        messages = [{"role": "user", "content": question[:20]}, {"role": "assistant", "content": answer[:30]}]
        rows.append(json.dumps({"messages": messages}))
    write_lines(path, rows)


def generate_bytes(seed, count):
    return hashlib.shake_128(str(seed).encode()).digest(count)


def write_sources():
    """Writes the files of every source into the working directory."""
    repeated_line = "This line is long enough to count as a repeat."
    write_lines(Path("book.txt"), [*generate_sentences(1, 900), *[repeated_line] * 90, *generate_sentences(2, 300)])
    write_documents(Path("web/a.jsonl"), generate_sentences(3, 400))
    write_documents(Path("web/b.jsonl"), generate_sentences(4, 300))
    write_conversations(Path("chat.jsonl"), 5, 200)
    for seed, split in enumerate(["train", "valid", "test"]):
        count = 400 if split == "train" else 60
        write_lines(Path(f"named_text/{split}.txt"), generate_sentences(10 + seed, count))
        write_documents(Path(f"named_documents/{split}.jsonl"), generate_sentences(20 + seed, count))
    write_lines(Path("pairs/corpus.en"), generate_sentences(6, 300))
    write_lines(Path("pairs/corpus.de.gz"), generate_sentences(7, 300))

    Path("shards").mkdir()
    for seed, name in enumerate(["train_0", "train_1", "val_0"]):
        ids = np.frombuffer(generate_bytes(seed, 3000), "<u2") % 1000
        ids.astype("<u2").tofile(f"shards/{name}.bin")

    Path("images").mkdir()
    images_header = np.array([0x803, 50, 4, 4], ">i4").tobytes()
    labels_header = np.array([0x801, 50], ">i4").tobytes()
    Path("images/train-images-idx3-ubyte").write_bytes(images_header + generate_bytes(8, 800))
    Path("images/train-labels-idx1-ubyte").write_bytes(labels_header + bytes(range(5)) * 10)

    days = np.datetime64("2020-01-01") + np.arange(400).astype("timedelta64[D]")
    rows = [f"{day},{100 + byte}" for day, byte in zip(days, generate_bytes(9, 400), strict=True)]
    write_lines(Path("series.csv"), ["date,value", *rows])


def open_prepared(source):
    directory = f"prepared_{Path(source).stem}"
    flags = [f"--gin.DATA={source}", f"--output_dir={directory}", "--workers=1"]
    assert cli.main(["prepare", "--gin_file=configs/sm3_transformer.gin", *flags]) == 0
    return Text(directory, SEQUENCE_LENGTH)


DATASETS = {
    "plain text": lambda: Text("book.txt", SEQUENCE_LENGTH),
    "plain text in subwords": lambda: Text("book.txt", SEQUENCE_LENGTH, tokenizer=Subwords(300)),
    "plain text with named splits": lambda: Text("named_text", SEQUENCE_LENGTH),
    "documents": lambda: Text("web", SEQUENCE_LENGTH),
    "documents in subwords": lambda: Text("web", SEQUENCE_LENGTH, tokenizer=Subwords(300)),
    "documents with named splits": lambda: Text("named_documents", SEQUENCE_LENGTH),
    "masked plain text": lambda: MaskedText("book.txt", SEQUENCE_LENGTH),
    "masked documents": lambda: MaskedText("web", SEQUENCE_LENGTH),
    "mixture": lambda: Text({"web": 3, "book.txt": 1}, SEQUENCE_LENGTH, tokenizer=Subwords(300)),
    "token shards": lambda: Text("shards", SEQUENCE_LENGTH),
    "token shards with no eval split": lambda: Text("shards/train*", SEQUENCE_LENGTH),
    "prepared plain text": lambda: open_prepared("book.txt"),
    "prepared documents": lambda: open_prepared("web"),
    "conversations": lambda: Text("chat.jsonl", 96),
    "pairs": lambda: Pairs("pairs", held_out=0.1),
    "generated pairs": Pairs,
    "word pairs": lambda: WordPairs("book.txt"),
    "word pairs of documents": lambda: WordPairs("web"),
    "images": lambda: Images("images"),
    "series": lambda: Forecast(Transformer(), Series("series.csv"), context=32).data,
    "episodes": lambda: Policy(Transformer(), Episodes(steps=300), context=2).data,
}
STREAMABLE = [
    "plain text",
    "plain text with named splits",
    "documents",
    "documents in subwords",
    "documents with named splits",
    "masked documents",
    "mixture",
]


def hash_batches(batches):
    digest = hashlib.sha256()
    for batch in batches:
        for name, array in sorted(batch.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def compute_hashes(dataset):
    """Returns the fingerprint, and hashes of the first batches, of some in a later epoch, and of the held-out ones."""
    dataset.reserve_test()
    return {
        "fingerprint": dataset.fingerprint,
        "first": hash_batches(itertools.islice(dataset.train_batches(16, seed=1), 4)),
        "later": hash_batches(itertools.islice(dataset.train_batches(16, seed=2, position=5000), 4)),
        "eval": hash_batches(dataset.eval_batches(16)),
        "test": hash_batches(dataset.eval_batches(16, split="test")),
    }
