"""Continuing prompts with a language model, under its generation config and the user's flags."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import numpy as np

from sketchax.errors import UserError, check_integer
from sketchax.models.decoding import Sampler, generate
from sketchax.pretrained import get_end_token_ids, get_stop_strings
from sketchax.tasks._types import Weights
from sketchax.tasks.sampling import SampleRequest

MAX_SAMPLE_TOKENS = 2**20

_MAX_BATCH_SIZE = 16
_MAX_BATCH_TOKENS = 2**15
_LENGTH_MULTIPLE = 256  # Rounding the buffer's length lets the turns of a conversation share a compiled program.
_UNSUPPORTED_SETTINGS = {  # Keys of a generation config, and the value at which each has no effect.
    **dict.fromkeys(("num_beams", "typical_p"), 1),
    **dict.fromkeys(("min_p", "no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
}


@dataclasses.dataclass(frozen=True)
class Generation:
    """The settings of decoding.

    Attributes:
        sampler: Chooses each token.
        length: The maximum number of new tokens.
        stop_ids: The ids that end a text.
        repetition_penalty: Divides the positive logits of the tokens so far, and multiplies the negative ones.
        stop_strings: A text ends with the token that completes one of these.
    """

    sampler: Sampler
    length: int
    stop_ids: frozenset[int] = frozenset()
    repetition_penalty: float = 1.0
    stop_strings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_integer("A sample's length", self.length, minimum=1)
        if self.length > MAX_SAMPLE_TOKENS:
            raise UserError(f"A sample is limited to {MAX_SAMPLE_TOKENS:,} tokens, not {self.length:,}.")

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], request: SampleRequest, default_length: int, stop_ids: Collection[int]
    ) -> Self:
        """Reads a Hugging Face generation config, with that library's defaults.

        Args:
            config: The generation config.
            request: Flags, which override `config`.
            default_length: The length if neither sets one.
            stop_ids: Ids that end a text, in addition to those of `config`.

        Returns:
            The settings.
        """
        flags = {name: getattr(request, name) for name in ("temperature", "top_k", "top_p")}
        overrides = {name: value for name, value in flags.items() if value is not None}
        if config.get("do_sample"):
            temperature = _read_number(config, "temperature", 1)
            top_k = _read_number(config, "top_k", 50)
            top_p = _read_number(config, "top_p", 1)
            sampler = Sampler(temperature, top_k or None, None if top_p == 1 else top_p)
        elif overrides or (request.count or 1) > 1:
            sampler = Sampler(1.0)
        else:
            sampler = Sampler(0.0)
        return cls(
            sampler=dataclasses.replace(sampler, **overrides),
            length=request.length or _read_number(config, "max_new_tokens", default_length),
            stop_ids=frozenset([*stop_ids, *get_end_token_ids(config)]),
            repetition_penalty=_read_number(config, "repetition_penalty", 1) or 1,
            stop_strings=tuple(get_stop_strings(config)),
        )

    def continue_prompts(
        self,
        model: nn.Module,
        weights: Weights,
        prompts: Sequence[Sequence[int]],
        rng: np.random.Generator,
        *,
        vocab_size: int,
        window: int,
        decode: Callable[[list[int]], str],
        on_token: Callable[[list[int]], bool] | None = None,
    ) -> list[list[int]]:
        """Generates a continuation of each prompt.

        Args:
            model: A module from tokens to logits.
            weights: Its weights.
            prompts: The ids of each prompt.
            rng: The sampler's generator.
            vocab_size: The number of ids to choose from.
            window: The maximum number of tokens that the model attends to.
            decode: Converts ids to text, to find the `stop_strings`.
            on_token: Called with a continuation's ids after each token. It ends that continuation by returning True.

        Returns:
            The ids of each continuation, without the stop id.
        """
        tail_length = 1 + max((len(text.encode()) for text in self.stop_strings), default=0)

        def is_finished(ids: list[int]) -> bool:
            if on_token and on_token(ids):
                return True
            return any(text in decode(ids[-tail_length:]) for text in self.stop_strings)

        batch_size = max(1, _MAX_BATCH_TOKENS // min(self.length, window))
        batch_size = min(batch_size, _MAX_BATCH_SIZE)
        continuations = []
        for start in range(0, len(prompts), batch_size):
            batch = prompts[start : start + batch_size]
            continuations += self._continue_batch(model, weights, batch, rng, vocab_size, window, is_finished)
        return continuations

    def _continue_batch(
        self,
        model: Any,
        weights: Weights,
        prompts: Sequence[Sequence[int]],
        rng: np.random.Generator,
        vocab_size: int,
        window: int,
        is_finished: Callable[[list[int]], bool],
    ) -> list[list[int]]:
        padding_id = min(self.stop_ids)
        max_length = max(map(len, prompts)) + self.length
        shape = (len(prompts), math.ceil(max_length / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE)
        tokens = np.full(shape, padding_id)
        is_generated = np.zeros(shape, bool)
        is_seen = np.zeros((len(prompts), vocab_size), bool)
        for row, prompt in enumerate(prompts):
            tokens[row, : len(prompt)] = prompt
            is_generated[row, len(prompt) : len(prompt) + self.length] = True
            is_seen[row, prompt] = True
        continuations: list[list[int]] = [[] for _ in prompts]
        has_ended = np.zeros(len(prompts), bool)

        def choose_tokens(logits: np.ndarray, position: int) -> np.ndarray:
            logits = self._penalize_repetition(logits[:, :vocab_size], is_seen)
            chosen = self.sampler(logits, rng)
            for row in np.flatnonzero(is_generated[:, position] & ~has_ended):
                token = int(chosen[row])
                is_seen[row, token] = True
                if token in self.stop_ids:
                    has_ended[row] = True
                else:
                    continuations[row].append(token)
                    has_ended[row] = is_finished(continuations[row])
            return np.where(has_ended, padding_id, chosen)

        generate(model, weights, tokens, is_generated, choose_tokens, window=window, stop=padding_id)
        return continuations

    def _penalize_repetition(self, logits: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
        if self.repetition_penalty == 1:
            return logits
        penalized = np.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        return np.where(is_seen, penalized, logits)


def find_unsupported_settings(config: Mapping[str, Any]) -> list[str]:
    """Returns the keys of a generation config that affect its texts, and that `Generation` does not implement."""
    return [key for key, neutral in _UNSUPPORTED_SETTINGS.items() if config.get(key) not in (None, neutral, [])]


def _read_number(config: Mapping[str, Any], key: str, default: float) -> Any:
    value = config.get(key)
    if value is None:
        return default
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise UserError(f"The generation config's {key} must be a number of 0 or more, not {value!r}.")
    return value
