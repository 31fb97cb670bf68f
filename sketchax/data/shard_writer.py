"""Tokenizing the units of a corpus into shards, on every core or across a cluster.

A unit's shards and its progress record depend on nothing but the unit, and each file is written atomically. So any
number of workers, interrupted at any time, end with the same directory.
"""

import concurrent.futures
import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from sketchax import jobs, storage
from sketchax.data.batching.tokenization import encode_texts
from sketchax.data.iteration import take_texts
from sketchax.data.splitting.large_corpus import LargeCorpus, SplitFilter
from sketchax.data.splitting.units import Unit
from sketchax.data.token_store.shard_format import serialize_shard
from sketchax.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from sketchax.storage import write_atomically

SHARD_CHARACTERS = 2**26
PROGRESS_DIRECTORY = ".progress"
SHARD_PREFIXES = {"train": "train", "eval": "val", "test": "test"}


class WrittenShards(NamedTuple):
    """The result of `write_shards`.

    Attributes:
        shards: The token count and the checksum of each file, in order of name.
        matched_keys: The held-out keys that the split filter found in the training files.
    """

    shards: dict[str, list[Any]]
    matched_keys: set[int]


class _Task(NamedTuple):
    unit_index: int
    unit: Unit


def write_shards(
    corpus: LargeCorpus, tokenizer: Tokenizer, directory: epath.Path, pool_options: jobs.PoolOptions
) -> WrittenShards:
    """Writes the shards of `corpus` that `directory` does not have yet.

    Args:
        corpus: The text.
        tokenizer: The tokenizer.
        directory: The output directory.
        pool_options: Where the work is done.

    Returns:
        What all units have written, including those of earlier attempts.
    """
    import tqdm

    writer = _UnitWriter(str(directory), tokenizer.files, corpus.split_filter)
    records = writer.read_records(len(corpus.units))
    tasks = [_Task(index, unit) for index, unit in enumerate(corpus.units) if not records[index]["done"]]
    if tasks:
        total_bytes = sum(unit.size for unit in corpus.units)
        done_bytes = total_bytes - sum(task.unit.size for task in tasks)
        with tqdm.tqdm(
            desc="Tokenizing", total=total_bytes, initial=done_bytes, unit="B", unit_scale=True, disable=None
        ) as progress_bar:
            jobs.run_tasks(
                writer.write_unit,
                tasks,
                pool_options,
                job_name="prepare",
                log_directory=directory / PROGRESS_DIRECTORY,
                on_task_done=lambda task: progress_bar.update(task.unit.size),
                get_environment=_get_worker_environment,
            )
        records = writer.read_records(len(corpus.units))

    shards = {}
    matched_keys = set()
    for record in records:
        shards.update(record["shards"])
        matched_keys.update(record["met"])
    return WrittenShards(dict(sorted(shards.items())), matched_keys)


@dataclasses.dataclass
class _UnitWriter:
    """Turns units into shards. It is sent to each worker process.

    A unit's progress record has the number of "texts" read, the number of "pieces" that they were written in, the
    "shards", the held-out keys that were "met", and whether the unit is "done".
    """

    directory_name: str
    tokenizer_files: dict[str, str]
    split_filter: SplitFilter

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_files, self.directory_name)

    @property
    def _directory(self) -> epath.Path:
        return storage.resolve_run_directory(self.directory_name)

    def read_records(self, unit_count: int) -> list[dict[str, Any]]:
        """Returns the progress record of every unit. One listing saves a request for each unit that has none."""
        names = set(storage.list_directory(self._directory / PROGRESS_DIRECTORY))

        def read_listed_record(unit_index: int) -> dict[str, Any]:
            if self._get_record_path(unit_index).name in names:
                return self._read_record(unit_index)
            return _create_empty_record()

        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            return list(pool.map(read_listed_record, range(unit_count)))

    def write_unit(self, task: _Task) -> None:
        """Resumes a unit from its progress record."""
        record = self._read_record(task.unit_index)
        if record["done"]:
            return
        texts = itertools.islice(task.unit.read_texts(), record["texts"], None)
        matched_keys = set(record["met"])
        while not record["done"]:
            piece = take_texts(texts, SHARD_CHARACTERS)
            for split, split_texts in self._group_by_split(task.unit, piece, matched_keys).items():
                if split_texts:
                    name = f"{SHARD_PREFIXES[split]}_{task.unit_index:06}_{record['pieces']:04}.bin"
                    record["shards"][name] = self._write_shard(name, split_texts)
            record["texts"] += len(piece)
            record["pieces"] += 1
            record["met"] = sorted(matched_keys)
            record["done"] = sum(map(len, piece)) < SHARD_CHARACTERS
            write_atomically(self._get_record_path(task.unit_index), json.dumps(record))

    def _group_by_split(self, unit: Unit, texts: list[str], matched_keys: set[int]) -> dict[str, list[str]]:
        if unit.part.split != "train":
            return {unit.part.split: texts}
        texts_by_split: dict[str, list[str]] = {"train": [], "eval": []}
        for text in texts:
            split = self.split_filter.assign_split(text, matched_keys)
            if split:
                texts_by_split[split].append(text)
        return texts_by_split

    def _write_shard(self, name: str, texts: list[str]) -> list[Any]:
        """Writes one file, and returns its token count and its checksum."""
        ids = encode_texts(self._tokenizer, texts, self.split_filter.has_documents)
        content = serialize_shard(ids, self._tokenizer.vocab_size)
        write_atomically(self._directory / name, content)
        return [len(ids), storage.compute_checksum(content)]

    def _get_record_path(self, unit_index: int) -> epath.Path:
        return self._directory / PROGRESS_DIRECTORY / f"{unit_index}.json"

    def _read_record(self, unit_index: int) -> dict[str, Any]:
        path = self._get_record_path(unit_index)
        with storage.wrap_storage_errors(f"Cannot read {path}"):
            try:
                return json.loads(path.read_bytes())
            except FileNotFoundError:
                return _create_empty_record()


def _create_empty_record() -> dict[str, Any]:
    return {"texts": 0, "pieces": 0, "shards": {}, "met": [], "done": False}


def _get_worker_environment(tasks: Sequence[_Task], process_count: int) -> dict[str, str]:
    """Sets the threads of the tokenizers library in each of a machine's worker processes."""
    total_size = sum(task.unit.size for task in tasks)
    wave_size = process_count * max(task.unit.size for task in tasks)
    wave_count = -(-len(tasks) // process_count)
    thread_count = -(-jobs.count_cpu_cores() // process_count)
    # One thread for each core is fastest, unless the units are so few that the last ones would leave cores idle.
    is_balanced = total_size >= 0.9 * wave_size * wave_count or total_size > 8 * wave_size
    if not is_balanced:
        thread_count *= 2
    return {"RAYON_NUM_THREADS": str(thread_count), "TOKENIZERS_PARALLELISM": "true"}
