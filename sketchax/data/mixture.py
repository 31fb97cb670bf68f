"""Several sources of text, mixed by weight."""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path

from sketchax.data.batching.interleaving import PERIOD, InterleavedStream
from sketchax.data.batching.rows import ConcatenatedRows, TokenRows
from sketchax.data.batching.windows import RowLayout
from sketchax.data.dataset import halve_held_out
from sketchax.data.loaders.base import LoadedDataset, MixtureComponent, TextLoader
from sketchax.data.sources.files import Source
from sketchax.data.splitting import overlap
from sketchax.data.token_store.cache import load_or_build
from sketchax.data.token_store.digests import compute_digest, compute_sampled_digests
from sketchax.data.tokenizers.vocabularies import TrainingSample
from sketchax.errors import UserError
from sketchax.storage import resolve_links

_SAMPLE_CHARACTERS = 2**23


def normalize_weights(weights: Mapping[Source, float]) -> dict[str, float]:
    """Validates the `weights` of a mixture, and returns each source's fraction of the training rows."""
    if not weights:
        raise UserError("A mixture needs a source, as in {'web/': 3, 'code.parquet': 1}.")
    for name, weight in weights.items():
        is_number = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
        if not isinstance(name, str | Path) or not is_number or not 0 < weight < math.inf:
            raise UserError(
                f"A mixture gives each source a weight above 0, as in {{'web/': 3}}, not {name!r}: {weight!r}."
            )
    total_weight = sum(weights.values())
    fractions = {str(name): weight / total_weight for name, weight in weights.items()}
    rarest_name = min(fractions, key=fractions.__getitem__)
    if fractions[rarest_name] * PERIOD < 1:
        raise UserError(f"The mixture's fraction of {rarest_name} is below the limit of 1 in {PERIOD:,}.")
    return fractions


def sample_mixture(loaders: Sequence[TextLoader], fractions: Sequence[float]) -> TrainingSample:
    """Returns text to fit a tokenizer to, from each of the `loaders` up to its fraction of the sample."""
    samples = [loader.sample_training_text() for loader in loaders]

    def read_passages() -> list[str]:
        selected = []
        for sample, fraction in zip(samples, fractions, strict=True):
            passages = list(sample.passages())
            stride = max(1, round(sum(map(len, passages)) / (fraction * _SAMPLE_CHARACTERS)))
            selected += passages[::stride]
        return selected

    digest = compute_digest([sample.digest for sample in samples], fractions)
    return TrainingSample(digest, read_passages)


def load_mixture(
    loaders: Sequence[TextLoader], fractions: Mapping[str, float], layout: RowLayout, reserve_test: bool
) -> LoadedDataset:
    """Loads each source, and interleaves their training rows.

    Args:
        loaders: The loader of each source.
        fractions: The name and the fraction of each source, in the same order.
        layout: The layout of a row.
        reserve_test: Whether each source with no test split gives half of its held-out rows for one.

    Returns:
        The rows of the mixture.
    """
    datasets = [loader.load(layout) for loader in loaders]
    digests = [dataset.digest for dataset in datasets]
    overlap_lines = check_disjoint_sources(loaders, digests)
    datasets_by_name = dict(zip(fractions, datasets, strict=True))
    held_out_indices = {name: _get_held_out_indices(data, reserve_test) for name, data in datasets_by_name.items()}

    pieces: list[tuple[TokenRows, range]] = []
    components: dict[str, dict[str, MixtureComponent]] = {"eval": {}, "test": {}}
    split_sizes = dict.fromkeys(components, 0)
    for split in components:
        names = [name for name in fractions if held_out_indices[name][split]]
        total_fraction = sum(fractions[name] for name in names)
        for name in names:
            indices = held_out_indices[name][split]
            start = sum(split_sizes.values())
            pieces.append((datasets_by_name[name].held, indices))
            mixture_indices = range(start, start + len(indices))
            components[split][name] = MixtureComponent(fractions[name] / total_fraction, mixture_indices)
            split_sizes[split] += len(indices)

    lines = [f"A mixture of {len(loaders)} sources"]
    for name, dataset in datasets_by_name.items():
        lines.append(f"{fractions[name]:.1%} from {dataset.description}".replace("\n", "\n  "))
    stream = InterleavedStream([dataset.stream for dataset in datasets], list(fractions.values()))
    return LoadedDataset(
        description="\n  ".join([*lines, *overlap_lines]),
        digest=compute_digest(digests, stream.row_counts.tolist()),
        sizes=(sum(dataset.sizes[0] for dataset in datasets), split_sizes["eval"], split_sizes["test"]),
        train=stream,
        held=ConcatenatedRows(pieces),
        opening=datasets[0].opening,
        components=components,
    )


def check_disjoint_sources(loaders: Sequence[TextLoader], digests: Sequence[str]) -> list[str]:
    """Checks that no source trains on what another holds out.

    Args:
        loaders: The loader of each source.
        digests: A digest of each source, which keys the cached measurements.

    Returns:
        A line of the description for each overlap that is below the limit.
    """
    lines = []
    for held_index, training_index in itertools.permutations(range(len(loaders)), 2):
        pair_digests = [digests[held_index], digests[training_index]]
        lines += _check_source_pair(loaders[held_index], loaders[training_index], pair_digests)
    return lines


def _check_source_pair(held_out: TextLoader, training: TextLoader, digests: list[str]) -> list[str]:
    source = held_out.source
    name = f"{source.name}, mixed with {training.source.name}"
    test_files = source.get_files("test")
    if source.listing.files:
        eval_files = source.get_files("eval") or source.get_files("train")
        held_out_paths = {resolve_links(file) for file in [*eval_files, *test_files]}
        for file in training.source.get_files("train"):
            if resolve_links(file) in held_out_paths:
                raise UserError(f"{name}: the first holds out text of {file}, which the second trains on.")

    key = [overlap.VERSION, *digests, compute_sampled_digests(test_files)]
    fractions = load_or_build("overlap", key, lambda _: held_out.measure_overlap(training)).info
    lines = overlap.check_overlap(name, fractions, source.listing.options, held_out.request.on_error)
    return [f"{name}: {line}" for line in lines]


def _get_held_out_indices(dataset: LoadedDataset, reserve_test: bool) -> dict[str, range]:
    """Returns the indices of the eval and the test split in `dataset.held`."""
    _, eval_size, test_size = dataset.sizes
    if reserve_test and not test_size:
        eval_size, test_size = halve_held_out(eval_size, dataset.description)
    return {"eval": range(eval_size), "test": range(eval_size, eval_size + test_size)}
