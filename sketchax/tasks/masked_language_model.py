"""BERT's objective: an encoder restores masked tokens."""

import re

import numpy as np
from jax import Array

from sketchax.data import MaskedText
from sketchax.errors import UserError
from sketchax.models import Transformer, linen
from sketchax.models.decoding import Sampler
from sketchax.tasks._types import Weights
from sketchax.tasks.sampling import (
    SampleRequest,
    create_requested_sampler,
    read_prompts,
    replace_control_characters,
    write_or_format,
)
from sketchax.tasks.token_task import TokenTask

_MASK_TEXT = "[MASK]"


class MaskedLanguageModel(TokenTask):
    """Predicts the tokens that `data` masks. `sketchax sample` fills each [MASK] of a prompt with one token.

    Args:
        model: A Transformer with `causal=False`.
        data: The masked text.
    """

    data: MaskedText
    causal = False

    def __init__(self, model: Transformer, data: MaskedText) -> None:
        super().__init__(model, data)

    def generate_preview(self, weights: Weights, key: Array) -> str:
        """Fills the masks of a held-out text."""
        tokenizer = self.data.tokenizer
        batch = next(self.data.eval_batches(1, 1))
        tokens = batch["inputs"][0]
        if "segments" in batch:
            tokens = tokens[batch["segments"][0] == 1]
        filled = self._fill_masks(weights, tokens, Sampler(0), np.random.default_rng(0))
        boundaries = np.flatnonzero(np.diff(tokens == tokenizer.mask, prepend=False))
        text = ""
        for index, span in enumerate(np.split(filled, boundaries)):
            is_masked = index % 2 == 1
            text += f"[{tokenizer.decode(span)}]" if is_masked else tokenizer.decode(span)
        return replace_control_characters(f"Predictions for masked tokens, in brackets:\n{text}")

    def sample(self, weights: Weights, request: SampleRequest) -> str:
        """Fills the masks of each prompt."""
        request.reject_flags("a masked language model", "beams", "length")
        texts = read_prompts(request)
        if not any(_MASK_TEXT in text for text in texts):
            raise UserError(f"Give a text with {_MASK_TEXT} for each token to fill, with --prompt or --input.")
        sampler = create_requested_sampler(request) or Sampler(0)
        rng = np.random.default_rng(request.seed)
        lines = []
        for text in texts:
            tokens = self._encode_masked_text(text)
            for _ in range(request.count or 1):
                filled = self._fill_masks(weights, tokens, sampler, rng)
                lines.append(self.data.tokenizer.decode(filled))
        return write_or_format("\n".join(lines), request.output)

    def _encode_masked_text(self, text: str) -> np.ndarray:
        tokenizer = self.data.tokenizer
        mask_pattern = re.escape(_MASK_TEXT)
        if tokenizer.vocab_size > 256:  # A subword includes the space before it.
            mask_pattern = f" ?{mask_pattern}"
        first_piece, *later_pieces = re.split(mask_pattern, text)
        tokens = tokenizer.encode(first_piece).tolist()
        for piece in later_pieces:
            tokens += [tokenizer.mask, *tokenizer.encode(piece)]
        if self.data.has_documents:
            tokens = [tokenizer.bos, *tokens, tokenizer.eos]
        if len(tokens) > self.data.sequence_length:
            raise UserError(f"A text has {len(tokens)} tokens, and the model takes {self.data.sequence_length}.")
        return np.array(tokens, np.int32)

    def _fill_masks(
        self, weights: Weights, tokens: np.ndarray, sampler: Sampler, rng: np.random.Generator
    ) -> np.ndarray:
        length = self.data.sequence_length
        is_token = np.arange(length)[None] < len(tokens)
        padded_tokens = np.pad(tokens, (0, length - len(tokens)))[None]
        logits = linen.jit_with_weights(_compute_logits, self.model, weights)(padded_tokens, is_token)
        logits = np.asarray(logits)[0, : len(tokens), : self.data.vocab_size]
        return np.where(tokens == self.data.tokenizer.mask, sampler(logits, rng), tokens)


def _compute_logits(model: Transformer, weights: Weights, tokens: Array, is_token: Array) -> Array:
    return linen.apply(model, weights, None, tokens, segments=is_token).output
