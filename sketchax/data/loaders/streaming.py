"""The loader of a corpus that is too large to tokenize before training."""

from collections.abc import Iterable

from sketchax.data.batching.rounds import RoundStream
from sketchax.data.batching.tokenization import encode_texts
from sketchax.data.batching.windows import RowLayout
from sketchax.data.loaders.base import LoadedDataset, TextLoader, create_held_out_windows
from sketchax.data.splitting.large_corpus import LargeCorpus
from sketchax.data.splitting.units import estimate_training_bytes
from sketchax.data.token_store.arrays import MemoryArray
from sketchax.data.tokenizers.vocabularies import TrainingSample

MAX_CACHED_BYTES = 2**28  # A source with more training text is streamed.


class StreamingLoader(TextLoader):
    """Plain text or documents, tokenized during training."""

    def __init__(self, corpus: LargeCorpus) -> None:
        super().__init__(corpus.source, corpus.request)
        self.corpus = corpus

    def sample_training_text(self) -> TrainingSample:
        corpus = self.corpus

        def read_passages() -> Iterable[str]:
            return corpus.split_filter.select_training_texts(corpus.training_file_sample)

        return TrainingSample(corpus.digest, read_passages)

    def sample_held_out_passages(self) -> dict[str, list[bytes]]:
        return self.corpus.sample_held_out_passages()

    def read_training_text(self) -> Iterable[bytes]:
        return self.corpus.read_training_text()

    def load(self, layout: RowLayout) -> LoadedDataset:
        lines = self.corpus.check_splits()
        held_out_tokens = [
            MemoryArray(encode_texts(layout.tokenizer, texts, self.has_documents))
            for texts in self.corpus.held_out_texts.values()
        ]
        eval_count, test_count, held_out_rows = create_held_out_windows(held_out_tokens, layout, self.has_documents)
        eval_texts = self.corpus.held_out_texts["eval"]
        eval_token_count = len(held_out_tokens[0])

        training_bytes = estimate_training_bytes(self.source)
        qualifier = "about"
        if training_bytes <= MAX_CACHED_BYTES:  # Highly compressed files have no better estimate.
            training_bytes = MAX_CACHED_BYTES
            qualifier = "over"
        estimated_row_count = training_bytes * eval_token_count // (sum(map(len, eval_texts)) * layout.length)
        stream = RoundStream(self.corpus, layout)
        loaded = LoadedDataset(
            description=(
                f"{self.source.name}: {qualifier} {training_bytes / 1e9:,.1f} GB of {self.source.kind} for training, "
                f"streamed; {eval_token_count:,} held-out {layout.tokenizer.unit} are scored"
            ),
            digest=stream.digest,
            sizes=(max(1, estimated_row_count), eval_count, test_count),
            train=stream,
            held=held_out_rows,
            opening=eval_texts[0].encode(),
        )
        return loaded.add_description_lines(lines)
