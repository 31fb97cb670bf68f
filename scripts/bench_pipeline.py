"""Measures the input pipeline, on corpora that are generated from a text file.

    python scripts/bench_pipeline.py book.txt --part readers [--megabytes 100] [--subwords 8000]
    python scripts/bench_pipeline.py book.txt --part shards [--gigabytes 1,20]
    python scripts/bench_pipeline.py book.txt --part prepare [--megabytes 200] [--kills 20] [--datasets_python PYTHON]

`readers` reads each format at a tenth of the size and at the full size. `shards` times a real run's first step, and
compares the pipeline with nanoGPT's loader. `prepare` compares that command with the tokenizers library alone, and with
Hugging Face `datasets` in an interpreter that has it. All files go in a temporary directory. Each measurement runs in
a new process, so that its peak memory is its own.
"""

import argparse
import bz2
import csv
import functools
import gzip
import hashlib
import itertools
import json
import lzma
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from processes import call_in_new_process, format_flags, time_sketchax_command

from sketchax.data import Published, Subwords, Text
from sketchax.data.prepare import prepare_shards
from sketchax.data.token_store.shard_format import serialize_shard
from sketchax.jobs import PoolOptions
from sketchax.storage import resolve_run_directory

Measurements = dict[str, float]  # By label.

FORMATS = "txt,jsonl,json,csv,parquet,arrow,jsonl.gz,jsonl.zst,jsonl.xz,jsonl.bz2"
TOKENS_PER_SHARD = 10**8
SHARD_HEADER_BYTES = 1024
VOCAB_SIZE = 50257
DOCUMENTS_PER_BATCH = 1000
DATASETS_SCRIPT = """
import glob, os, sys, time
import datasets, numpy as np, tokenizers
corpus, tokenizer_path, cache_directory = sys.argv[1:]
datasets.disable_progress_bars()
start_time = time.perf_counter()
tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path)
def encode_rows(rows):
    encodings = tokenizer.encode_batch_fast(rows["text"])
    return {"ids": [np.array([0, *encoding.ids, 1], np.uint16) for encoding in encodings]}
rows = datasets.Dataset.from_json(sorted(glob.glob(corpus + "/*")), cache_dir=cache_directory)
rows.map(encode_rows, batched=True, remove_columns=["text"], num_proc=len(os.sched_getaffinity(0)))
print(time.perf_counter() - start_time)
"""


def generate_documents(text_path: Path, megabytes: float, seed: int) -> Iterator[str]:
    """Yields distinct documents of 1 to 60 lines. Each line joins two random runs of 6 words from the text."""
    words = text_path.read_text("utf-8-sig").split()
    rng = np.random.default_rng(seed)
    remaining_characters = megabytes * 1e6
    while remaining_characters > 0:
        line_count = rng.integers(1, 61)
        starts = rng.integers(len(words), size=(line_count, 2)).tolist()
        lines = [" ".join(words[first : first + 6] + words[second : second + 6]) + "\n" for first, second in starts]
        document = "".join(lines)
        remaining_characters -= len(document)
        yield document


def open_compressed(path: Path) -> Any:
    """Opens `path` for writing bytes, with the fastest level of the compression that its suffix names, if any."""
    import pyarrow

    match path.suffix:
        case ".gz":
            return gzip.open(path, "wb", compresslevel=1)
        case ".xz":
            return lzma.open(path, "wb", preset=0)
        case ".bz2":
            return bz2.open(path, "wb", compresslevel=1)
        case ".zst":
            return pyarrow.output_stream(path)
    return path.open("wb")


def write_corpus(path: Path, text_path: Path, megabytes: float, seed: int = 0) -> None:
    """Writes `generate_documents` to `path`, in the format that its suffix names."""
    import pyarrow.feather
    import pyarrow.parquet

    documents = generate_documents(text_path, megabytes, seed)
    match path.suffix:
        case ".parquet":
            table = pyarrow.table({"text": list(documents)})
            pyarrow.parquet.write_table(table, path, row_group_size=DOCUMENTS_PER_BATCH)
        case ".arrow":
            table = pyarrow.table({"text": list(documents)})
            pyarrow.feather.write_feather(table, path, "uncompressed", chunksize=DOCUMENTS_PER_BATCH)
        case ".csv":
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["id", "text"])
                writer.writerows(enumerate(documents))
        case ".json":
            path.write_text(json.dumps([{"text": document} for document in documents]))
        case ".txt":
            with path.open("w", encoding="utf-8") as file:
                file.writelines(documents)
        case _:
            with open_compressed(path) as file:
                for document in documents:
                    file.write(json.dumps({"text": document}).encode() + b"\n")


def write_shard(path: Path, rng: np.random.Generator, token_count: int) -> int:
    """Writes a shard of random tokens, and returns its size in bytes."""
    ids = rng.integers(VOCAB_SIZE, size=token_count, dtype=np.uint16)
    return path.write_bytes(serialize_shard(ids, VOCAB_SIZE))


def get_peak_megabytes() -> float:
    """Returns this process's peak resident memory. On Linux, `getrusage` would include the parent's before `exec`."""
    status_path = Path("/proc/self/status")
    if status_path.exists():
        kibibytes = int(status_path.read_text().partition("VmHWM:")[2].split()[0])
        return kibibytes * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def print_measurements(name: str, measurements: Measurements) -> None:
    text = "; ".join(f"{label} {value:.2f}" for label, value in measurements.items())
    print(f"{name:24}{text}", flush=True)


def measure_reading(source: Any, options: argparse.Namespace, subwords: int | None = None) -> Measurements:
    """Opens a source, reads batches from it for --seconds, and then resumes from that position."""

    def open_dataset() -> Text:
        tokenizer = Subwords(subwords) if subwords else None
        return Text(source, options.sequence_length, tokenizer=tokenizer)

    start_time = time.perf_counter()
    dataset = open_dataset()
    batches = dataset.train_batches(options.batch_size, 0)
    next(batches)
    first_batch_seconds = time.perf_counter() - start_time

    token_count = 0
    position = 0
    start_time = time.perf_counter()
    while (read_seconds := time.perf_counter() - start_time) < options.seconds:
        token_count += int(np.count_nonzero(next(batches)["weights"]))
        position += options.batch_size

    start_time = time.perf_counter()
    resumed = open_dataset()
    resumed.set_iterator_state(dataset.get_iterator_state(position))
    next(resumed.train_batches(options.batch_size, 0, position))
    resume_seconds = time.perf_counter() - start_time
    return {
        "first batch s": first_batch_seconds,
        "resume s": resume_seconds,
        "M tokens/s": token_count / read_seconds / 1e6,
        "peak MB": get_peak_megabytes(),
    }


def measure_nanogpt_reading(shard_directory: Path, options: argparse.Namespace) -> Measurements:
    """Reads as nanoGPT does: random windows from a memory map of a random shard."""
    paths = sorted(shard_directory.glob("*train*"))
    rng = np.random.default_rng(0)
    length = options.sequence_length
    token_count = 0
    start_time = time.perf_counter()
    while (seconds := time.perf_counter() - start_time) < options.seconds:
        ids = np.memmap(paths[rng.integers(len(paths))], np.uint16, "r", SHARD_HEADER_BYTES)
        starts = rng.integers(len(ids) - length - 1, size=options.batch_size)
        batch = {
            "inputs": np.stack([ids[start : start + length].astype(np.int32) for start in starts]),
            "targets": np.stack([ids[start + 1 : start + 1 + length].astype(np.int32) for start in starts]),
        }
        token_count += batch["inputs"].size
    return {"M tokens/s": token_count / seconds / 1e6, "peak MB": get_peak_megabytes()}


def bench_readers(scratch: Path, options: argparse.Namespace) -> None:
    sizes = (options.megabytes / 10, options.megabytes)
    for suffix, megabytes in itertools.product(options.formats.split(","), sizes):
        with tempfile.TemporaryDirectory(dir=scratch) as directory:
            os.environ["SKETCHAX_CACHE"] = directory
            path = Path(directory, f"corpus.{suffix}")
            call_in_new_process(write_corpus, path, options.text, megabytes)
            measurements = call_in_new_process(measure_reading, path, options, options.subwords)
            print_measurements(f"{suffix}, {megabytes:g} MB", measurements)


def time_one_step_run(shard_directory: Path, scratch: Path) -> float:
    """Returns the seconds of `sketchax train` for one step, with an empty compilation cache."""
    settings = {
        "DATA": shard_directory,
        "STEPS": 1,
        "BATCH_SIZE": 2,
        "Experiment.eval_examples": 2,
        "LanguageModel.sample_length": 0,
    }
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/compiled"}
        arguments = ["train", *format_flags(settings, "sm3_transformer"), f"--output_dir={directory}/run"]
        return time_sketchax_command(arguments, environment)


def bench_shards(scratch: Path, options: argparse.Namespace) -> None:
    cache_directory = scratch / "cache"
    os.environ["SKETCHAX_CACHE"] = str(cache_directory)
    large_source = scratch / "large"
    small_source = scratch / "small"
    rng = np.random.default_rng(0)
    for source in (large_source, small_source):
        source.mkdir()
        for split in ("train", "val"):
            write_shard(source / f"{split}_small.bin", rng, 10**7)

    written_bytes = 0
    for gigabytes in map(float, options.gigabytes.split(",")):
        shard_tokens = min(TOKENS_PER_SHARD, int(gigabytes * 5e8))
        while written_bytes < gigabytes * 1e9:
            written_bytes += write_shard(large_source / f"train_{written_bytes:012}.bin", rng, shard_tokens)
        run_seconds = time_one_step_run(large_source, scratch)
        cached_bytes = sum(path.stat().st_size for path in cache_directory.rglob("*") if path.is_file())
        pipeline = call_in_new_process(measure_reading, large_source, options)
        nanogpt = call_in_new_process(measure_nanogpt_reading, large_source, options)
        mixture = call_in_new_process(measure_reading, {large_source: 3, small_source: 1}, options)
        run_measurements = {"one-step run s": run_seconds, "MB cached": cached_bytes / 1e6}
        speed_ratio = pipeline["M tokens/s"] / nanogpt["M tokens/s"]
        print_measurements(f"{gigabytes:g} GB", run_measurements | pipeline)
        print_measurements("  in a mixture", mixture)
        print_measurements("  nanoGPT's loader", nanogpt | {"Sketchax ÷ this": speed_ratio})


def time_prepare(scratch: Path) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as output_directory:
        start_time = time.perf_counter()
        dataset = Text(scratch / "corpus", tokenizer=Published(scratch))
        prepare_shards(dataset, resolve_run_directory(output_directory), PoolOptions())
        return time.perf_counter() - start_time


def time_datasets(scratch: Path, python: str) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as cache_directory:
        arguments = [str(scratch / "corpus"), str(scratch / "tokenizer.json"), cache_directory]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        output = subprocess.check_output([python, "-c", DATASETS_SCRIPT, *arguments], env=environment)
        return float(output.split()[-1])


def time_tokenizers(scratch: Path) -> float:
    """Times only the calls into the tokenizers library, on texts that are already in memory."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(scratch / "tokenizer.json"))
    seconds = 0.0
    for path in (scratch / "corpus").iterdir():
        texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
        start_time = time.perf_counter()
        for start in range(0, len(texts), DOCUMENTS_PER_BATCH):
            tokenizer.encode_batch_fast(texts[start : start + DOCUMENTS_PER_BATCH], add_special_tokens=False)
        seconds += time.perf_counter() - start_time
    return seconds


def compute_digests(directory: Path) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in directory.iterdir()}


def run_and_kill(arguments: list[str], timeout_seconds: float) -> None:
    """Runs `sketchax` with `arguments`, and kills it and its workers if it has not exited by the timeout."""
    command = [sys.executable, "-m", "sketchax", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)


def bench_prepare(scratch: Path, options: argparse.Namespace) -> None:
    os.environ["SKETCHAX_CACHE"] = str(scratch / "cache")
    corpus = scratch / "corpus"
    corpus.mkdir()
    file_count = 8
    for index in range(file_count):
        write_corpus(corpus / f"{index}.jsonl", options.text, options.megabytes / file_count, seed=index)
    tokenizer = Text(options.text, tokenizer=Subwords(options.subwords or 8000)).tokenizer
    for name, content in tokenizer.files.items():
        (scratch / name).write_text(content, "utf-8")

    timers: dict[str, Callable[[Path], float]] = {"tokenizers alone": time_tokenizers, "prepare": time_prepare}
    if options.datasets_python:
        timers["datasets"] = functools.partial(time_datasets, python=options.datasets_python)
    measurements: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(options.rounds):
        for name, timer in timers.items():
            measurements[name].append(call_in_new_process(timer, scratch))
    medians = {name: statistics.median(seconds) for name, seconds in measurements.items()}
    for name, seconds in medians.items():
        relative_speed = medians["tokenizers alone"] / seconds
        print_measurements(name, {"s": seconds, "MB/s": options.megabytes / seconds, "÷ tokenizers": relative_speed})

    settings = {"DATA": corpus, "Text.tokenizer": "@Published()", "Published.name_or_folder": scratch}
    arguments = ["prepare", *format_flags(settings, "sm3_transformer")]
    command_seconds = time_sketchax_command([*arguments, f"--output_dir={scratch / 'uninterrupted'}"])
    relative_speed = medians["tokenizers alone"] / command_seconds
    print_measurements("the whole command", {"s": command_seconds, "÷ tokenizers": relative_speed})

    arguments.append(f"--output_dir={scratch / 'killed'}")
    startup_seconds = command_seconds - medians["prepare"]
    for kill in range(1, options.kills + 1):  # The later kills come after some shards are complete.
        run_and_kill(arguments, startup_seconds + 0.35 * medians["prepare"] * kill / options.kills)
    time_sketchax_command(arguments)
    are_identical = compute_digests(scratch / "killed") == compute_digests(scratch / "uninterrupted")
    print(f"After {options.kills} kills, the shards are identical: {are_identical}")


def main() -> None:
    parts = {"readers": bench_readers, "shards": bench_shards, "prepare": bench_prepare}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the UTF-8 text file that the corpora are generated from")
    parser.add_argument("--part", choices=parts, default="readers")
    parser.add_argument("--megabytes", type=float, default=100, help="the size of the text corpus")
    parser.add_argument("--formats", default=FORMATS)
    parser.add_argument("--gigabytes", default="1,20", help="the sizes of the token shards, in ascending order")
    parser.add_argument("--subwords", type=int, help="the size of a trained vocabulary (default for `readers`: bytes)")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds of `prepare`; the median is reported")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--datasets_python", help="an interpreter with Hugging Face's datasets and the same tokenizers")
    parser.add_argument("--sequence_length", type=int, default=1024)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=2, help="how long to read batches")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](Path(scratch), options)


if __name__ == "__main__":
    main()
