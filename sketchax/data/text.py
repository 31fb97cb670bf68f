"""Next-token prediction and masked-token prediction on any text."""

import dataclasses
import functools
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, final

import numpy as np

from sketchax.data import mixture
from sketchax.data.batching.rows import Batch, add_default_weights
from sketchax.data.batching.shuffle import draw_random_bits, scale_random_bits
from sketchax.data.batching.windows import RowLayout
from sketchax.data.chat.loader import ConversationLoader
from sketchax.data.chat.settings import ChatSettings
from sketchax.data.loaders import streaming
from sketchax.data.loaders.base import LoadedDataset, TextLoader, check_token_id
from sketchax.data.loaders.cached import CachedLoader
from sketchax.data.loaders.shards import ShardLoader
from sketchax.data.record import DataRecord
from sketchax.data.resolve import resolve_text_source
from sketchax.data.sources.files import Source
from sketchax.data.sources.parts import CONVERSATIONS, TOKEN_SHARDS, ResolvedSource, SourceRequest
from sketchax.data.splitting import hashing
from sketchax.data.splitting.large_corpus import LargeCorpus
from sketchax.data.splitting.units import estimate_training_bytes, is_highly_compressed
from sketchax.data.tokenized import TokenizedDataset
from sketchax.data.tokenizers.tokenizer import IdTokenizer, Tokenizer
from sketchax.data.tokenizers.vocabularies import Bytes, Published, TrainingSample, Vocabulary
from sketchax.errors import UserError, check_integer

_PARAGRAPH_START = re.compile(rb"\n\n([A-Za-z\x80-\xff].{3})")
_MAX_PROMPT_BYTES = 32


class TextDataset(TokenizedDataset):
    """Windows on plain text or token shards, or packed documents, from one source or a mixture.

    Attributes:
        source_fractions: For a mixture, each source's fraction of the training rows. Otherwise empty.
    """

    _SHIFT: ClassVar[int]  # How far the targets are ahead of the inputs.

    def __init__(
        self,
        source: Source | Mapping[Source, float] | None,
        sequence_length: int,
        held_out: float,
        tokenizer: Vocabulary | None,
        field: str | None,
        eval_source: Source | None,
    ) -> None:
        super().__init__(sequence_length, held_out, tokenizer)
        if field is not None and (source is None or not isinstance(field, str) or not field):
            raise UserError(f"field must name a field of a source of records, not {field!r} of {source!r}.")
        _check_path("eval_source", eval_source)
        self._sources: Sequence[Source | None]
        self.source_fractions: dict[str, float] = {}
        if isinstance(source, Mapping):
            self._sources = list(source)
            self.source_fractions = mixture.normalize_weights(source)
            if eval_source is not None:
                raise UserError("A mixture has no eval_source. Give each source its own, as in 'web/?eval=FILES'.")
        else:
            _check_path("source", source)
            self._sources = [source]
        self._field = field
        self._eval_source = eval_source
        self._is_highly_compressed = False

    @functools.cached_property
    def loaders(self) -> list[TextLoader]:
        """The loader of each source, with its files assigned to splits."""
        request = self._create_request(field=self._field)
        if self._is_scoring:
            return [self._create_loader(self._scored_source, request)]
        request = dataclasses.replace(request, eval_source=self._eval_source)
        return [self._create_loader(source, request) for source in self._sources]

    @functools.cached_property
    def has_documents(self) -> bool:
        return self._content_record.has_documents

    @functools.cached_property
    def has_conversations(self) -> bool:
        """Whether any source holds conversations."""
        return self._content_record.has_conversations

    @functools.cached_property
    def prompt(self) -> str:
        """A short piece of held-out text to start a sample with. It is never empty."""
        text = self._loaded.opening
        if not text:
            (rows,) = self._loaded.held.gather_rows(np.zeros(1, np.int64))
            text = self.tokenizer.decode(rows["inputs"][0]).encode()
        if not self.has_documents and (paragraph := _PARAGRAPH_START.search(text)):
            text = text[paragraph.start(1) :]
        opening = text[:256].decode(errors="ignore")
        first_line = opening.lstrip().partition("\n")[0]
        max_bytes = min(_MAX_PROMPT_BYTES, self.sequence_length // 2)
        prompt = first_line.encode()[:max_bytes].decode(errors="ignore")
        if prompt != first_line:
            prompt = prompt.rpartition(" ")[0] or prompt
        return prompt or opening[:1] or "\n"

    def rename_sources(self, names: Mapping[str, str]) -> None:
        """Reports a mixture's sources under their values in `names`. Call it before any data is read."""
        self.source_fractions = {names.get(name, name): value for name, value in self.source_fractions.items()}

    def run_loaders(self, loaders: Sequence[TextLoader]) -> LoadedDataset:
        """Returns the rows that `loaders`, one for each source, give under this dataset's tokenizer and options."""
        has_only_shards = all(isinstance(loader, ShardLoader) for loader in loaders)
        if isinstance(self.tokenizer, IdTokenizer) and not has_only_shards:
            raise UserError("This run's token shards came with no tokenizer, so it can read only other token shards.")
        layout = self._create_layout()
        if self.source_fractions and not self._is_scoring:
            return mixture.load_mixture(loaders, self.source_fractions, layout, self._is_test_reserved)
        return loaders[0].load(layout)

    @functools.cached_property
    def _content_record(self) -> DataRecord:
        """What the sources hold. If they cannot be resolved, the stored record lets the run be used without them."""
        try:
            loaders = self.loaders
        except UserError:
            if self._is_scoring or self.stored_record is None:
                raise
            return self.stored_record
        return DataRecord(
            has_documents=any(loader.has_documents for loader in loaders),
            has_conversations=any(loader.source.kind == CONVERSATIONS for loader in loaders),
            is_highly_compressed=self._is_highly_compressed,
        )

    def _create_record(self) -> DataRecord:
        if self.stored_record is None:
            return self._content_record
        return dataclasses.replace(
            self.stored_record, has_documents=self.has_documents, has_conversations=self.has_conversations
        )

    def _create_request(self, **options: object) -> SourceRequest:
        if not self._rules.prefers_conversations:
            options["is_conversation"] = lambda fields: "text" not in fields
        return super()._create_request(**options)

    def _create_loader(self, location: Source | None, request: SourceRequest) -> TextLoader:
        source = resolve_text_source(location, request)
        if source.kind == TOKEN_SHARDS:
            return ShardLoader(source, request)
        if source.kind == CONVERSATIONS:
            return self._create_conversation_loader(source, request)
        max_exact_size = hashing.MAX_EXACT_SPLIT_SIZE if self._rules.limits_exact_split else None
        if self._should_stream(source):
            return streaming.StreamingLoader(LargeCorpus(source, request, max_exact_size))
        return CachedLoader(source, request, max_exact_size)

    def _create_conversation_loader(self, source: ResolvedSource, request: SourceRequest) -> TextLoader:
        raise UserError(f"{source.name} holds conversations, which only Text reads.")

    def _should_stream(self, source: ResolvedSource) -> bool:
        if not self._rules.may_stream:
            return False
        if estimate_training_bytes(source) > streaming.MAX_CACHED_BYTES:
            return True
        if self.stored_record and not self.stored_record.is_highly_compressed:
            return False  # A stored run that cached highly compressed files must keep its batches.
        if is_highly_compressed(source.get_files("train"), streaming.MAX_CACHED_BYTES):
            self._is_highly_compressed = True
            return True
        return False

    def _create_tokenizer(self) -> Tokenizer:
        try:
            loaders = self.loaders
        except UserError:  # Most tokenizers need no data, and whatever does need it gets this error again.
            loaders = []
        shard_loaders = [loader for loader in loaders if isinstance(loader, ShardLoader)]
        if not shard_loaders:
            return (self.vocabulary or Bytes()).build(self._sample_training_text)

        tokenizers = [loader.create_tokenizer(self.vocabulary) for loader in shard_loaders]
        unknown_count = sum(isinstance(tokenizer, IdTokenizer) for tokenizer in tokenizers)
        if not unknown_count:
            return tokenizers[0]
        if unknown_count == len(loaders):
            return max(tokenizers, key=lambda tokenizer: tokenizer.vocab_size)
        raise UserError("To mix token shards with text, set Text.tokenizer = @Published() to the one that made them.")

    def _sample_training_text(self) -> TrainingSample:
        if len(self.loaders) == 1:
            return self.loaders[0].sample_training_text()
        return mixture.sample_mixture(self.loaders, list(self.source_fractions.values()))

    def _create_layout(self) -> RowLayout:
        return RowLayout(self.tokenizer, self.sequence_length, self._SHIFT)

    def _load(self) -> LoadedDataset:
        return self.run_loaders(self.loaders)


@final
class Text(TextDataset):
    """Text for next-token prediction. A batch has int32 `inputs` and `targets`, and `weights`, all (B, T).

    Documents are packed, so their batches also have `segments` (1, 2, ... in each row; 0 for padding) and
    `positions`, which restart in each segment.

    Args:
        source: A file, directory or glob of plain text, records or token shards; a TFDS data set; or a dict that
            gives several of those a weight each. None is the running Python's standard library.
        sequence_length: T, the tokens in a row.
        held_out: The fraction kept for evaluation, if the source has no eval split.
        tokenizer: `Bytes()` (for None), `Subwords()` or `Published()`.
        field: The field that holds a document's text, if it is not "text".
        eval_source: A source of the same kind, to evaluate on in place of a part of `source`.
        train_on: For conversations, the tokens that the loss is on: "assistant", "last" or "all".
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        eval_tokens: Scores only this many tokens, from the start of the held-out plain text or shards.
    """

    _SHIFT = 1

    def __init__(
        self,
        source: Source | Mapping[Source, float] | None = None,
        sequence_length: int = 128,
        held_out: float = 0.05,
        tokenizer: Vocabulary | None = None,
        field: str | None = None,
        eval_source: Source | None = None,
        train_on: str = "assistant",
        chat_template: Source | None = None,
        eval_tokens: int | None = None,
    ) -> None:
        super().__init__(source, sequence_length, held_out, tokenizer, field, eval_source)
        if eval_tokens is not None:
            check_integer("eval_tokens", eval_tokens, minimum=1)
        tokenizer_name = str(tokenizer.name_or_folder) if isinstance(tokenizer, Published) else None
        self.chat = ChatSettings(train_on, chat_template, tokenizer_name)
        self.conversation_loader_type: type[ConversationLoader] = ConversationLoader
        self._eval_tokens = eval_tokens

    @property
    def vocab_size(self) -> int:
        return self.chat.embedding_size or self.tokenizer.vocab_size

    @functools.cached_property
    def token_bytes(self) -> np.ndarray | None:
        return self.tokenizer.count_token_bytes()

    def limit_vocabulary(self, embedding_size: int) -> None:
        """Makes any id of `embedding_size` or more an error, since the tokenizer has it and the model does not."""
        self.chat.limit_token_ids(embedding_size)

    def artifacts(self) -> dict[str, str]:
        files = super().artifacts()
        if self.has_conversations:
            files |= self.chat.artifacts(self.tokenizer)
        return files

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        super().use_artifacts(files)
        self.chat.use_artifacts(files)

    def _create_conversation_loader(self, source: ResolvedSource, request: SourceRequest) -> TextLoader:
        return self.conversation_loader_type(source, request, self.chat)

    def _create_layout(self) -> RowLayout:
        bos_first = self.tokenizer.adds_bos and self._rules.may_add_bos
        eval_tokens = self._eval_tokens
        if self._is_scoring and self.has_documents:
            eval_tokens = None
        return RowLayout(self.tokenizer, self.sequence_length, self._SHIFT, bos_first, eval_tokens)

    def _create_batch(self, rows: list[Batch], seeds: np.ndarray) -> Batch:
        batch = add_default_weights(rows[0])
        if self.chat.embedding_size:
            max_id = max(batch["inputs"].max(), batch["targets"].max())
            check_token_id(max_id, self.vocab_size, "The data")
        if self.has_documents:
            return batch
        return {name: batch[name] for name in ("inputs", "targets", "weights")}


@final
class MaskedText(TextDataset):
    """Text with BERT's masking. A batch has `inputs`, `targets`, `segments`, `positions` and `weights`, all (B, T).

    `targets` are the original tokens, and `weights` is 1 at the chosen positions. There, `inputs` has the mask id
    80% of the time, a random token 10% of the time, and otherwise the original.

    Args:
        source: As for `Text`, except conversations.
        sequence_length: T, the tokens in a row.
        held_out: The fraction kept for evaluation, if the source has no eval split.
        tokenizer: As for `Text`. It must have a mask token.
        field: The field that holds a document's text, if it is not "text".
        eval_source: A source of the same kind, to evaluate on in place of a part of `source`.
        mask_share: The fraction of each row's non-special tokens to choose. At least one is chosen.
    """

    _SHIFT = 0

    def __init__(
        self,
        source: Source | Mapping[Source, float] | None = None,
        sequence_length: int = 128,
        held_out: float = 0.05,
        tokenizer: Vocabulary | None = None,
        field: str | None = None,
        eval_source: Source | None = None,
        mask_share: float = 0.15,
    ) -> None:
        super().__init__(source, sequence_length, held_out, tokenizer, field, eval_source)
        if not isinstance(mask_share, numbers.Real) or not 0 < mask_share <= 1:
            raise UserError(f"mask_share must be a fraction above 0 and at most 1, not {mask_share!r}.")
        self.mask_share: float = float(mask_share)

    @functools.cached_property
    def _is_maskable(self) -> np.ndarray:
        return ~np.isin(np.arange(self.vocab_size), self.tokenizer.special_ids)

    @functools.cached_property
    def _maskable_ids(self) -> np.ndarray:
        return np.flatnonzero(self._is_maskable)

    def _get_fingerprint_options(self) -> list[object]:
        return [*super()._get_fingerprint_options(), self.mask_share]

    def _create_layout(self) -> RowLayout:
        if self.tokenizer.mask is None:
            raise UserError("MaskedText needs a tokenizer with a mask token, such as Bytes, Subwords or BERT's.")
        return super()._create_layout()

    def _create_batch(self, rows: list[Batch], seeds: np.ndarray) -> Batch:
        (batch,) = rows
        inputs = batch["inputs"]
        length = self.sequence_length
        is_eligible = self._is_maskable.take(inputs) & (batch["segments"] > 0)
        bits = draw_random_bits(seeds, length).T

        # The eligible positions with the lowest draws are chosen. The position breaks ties.
        draws = np.where(is_eligible, bits.view(np.int64) * length + np.arange(length), np.iinfo(np.int64).max)
        chosen_counts = np.maximum(1, np.rint(self.mask_share * is_eligible.sum(axis=1))).astype(np.int64)
        max_chosen_draws = np.take_along_axis(np.sort(draws, axis=1), chosen_counts[:, None] - 1, axis=1)
        is_chosen = is_eligible & (draws <= max_chosen_draws)

        action_bits, token_bits = draw_random_bits(bits[is_chosen], 2)
        deciles = scale_random_bits(action_bits, 10)
        random_ids = self._maskable_ids.take(scale_random_bits(token_bits, len(self._maskable_ids)))
        mask_id = np.array(self.tokenizer.mask)
        inputs[is_chosen] = np.select([deciles < 8, deciles == 8], [mask_id, random_ids], inputs[is_chosen])
        return batch | {"weights": is_chosen.astype(np.float32)}


def _check_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike | None):
        raise UserError(f"{name} must be a path, or for a mixture such as {{'web/': 3, 'code/': 1}}, not {value!r}.")
