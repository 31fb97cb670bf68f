"""Next-token prediction on text or conversations, from scratch or from a published model."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from sketchax.data import Text
from sketchax.data.chat.conversations import Message
from sketchax.data.chat.tokenizer import ChatTokenizer
from sketchax.data.loaders.base import check_token_id
from sketchax.data.tokenizers.files import read_added_tokens
from sketchax.data.tokenizers.tokenizer import ByteTokenizer
from sketchax.errors import UserError, check_integer
from sketchax.models import Transformer
from sketchax.models.decoding import Sampler
from sketchax.pretrained import ExportOptions, Pretrained, load_with_new_adapters, reinitialize_untrained_rows
from sketchax.tasks._types import Weights
from sketchax.tasks.export import export_weights
from sketchax.tasks.generation import MAX_SAMPLE_TOKENS, Generation, find_unsupported_settings
from sketchax.tasks.language_model_export import export_language_model
from sketchax.tasks.sampling import SampleRequest, read_prompts, replace_control_characters, write_or_format
from sketchax.tasks.token_task import TokenTask

_DEFAULT_ANSWER_TOKENS = 1024
_DEFAULT_SAMPLE_TOKENS = 400
_DEFAULT_TEMPERATURE = 0.7


class LanguageModel(TokenTask):
    """Predicts the next token of text or of conversations.

    Args:
        model: A Transformer, or any Linen module from tokens to logits.
        data: The text.
        sample_length: The number of tokens in the sample at the end of a run.
        temperature: That of samples. None follows a published model's generation config, and is otherwise 0.7.
        pretrained: Gives the architecture and the initial weights. `model` gives the other fields.
        separate_documents: With False, attention crosses the documents of a packed row, as in GPT-2.
    """

    data: Text
    may_change: ClassVar[dict[str, str]] = {"sample_length": "always", "temperature": "always"}
    takes_any_module = True
    exports_lazily = True  # `export` needs only `np.asarray` of each weight, one at a time.

    def __init__(
        self,
        model: nn.Module,
        data: Text,
        sample_length: int = _DEFAULT_SAMPLE_TOKENS,
        temperature: float | None = None,
        pretrained: Pretrained | None = None,
        separate_documents: bool = True,
    ) -> None:
        super().__init__(model, data)
        check_integer("sample_length", sample_length, 0, MAX_SAMPLE_TOKENS)
        Sampler(temperature or 0)  # Validates the temperature.
        if not isinstance(pretrained, Pretrained | None):
            raise UserError(f"LanguageModel.pretrained must be @Pretrained(), not {pretrained!r}.")
        if pretrained and not isinstance(model, Transformer):
            raise UserError(f"LanguageModel.pretrained needs a Transformer, not a {type(model).__name__}.")
        self.sample_length = sample_length
        self.temperature = temperature
        self.pretrained = pretrained
        self.separate_documents = separate_documents

    @functools.cached_property
    def model(self) -> Any:  # type: ignore[override]
        if self.pretrained is None:
            return super().model
        model = self._create_pretrained_model(self.pretrained)
        if model.vocab_size < self.data.vocab_size:
            self._limit_vocabulary(model.vocab_size)
        return model

    def prepare_for_planning(self) -> list[str]:
        if self.pretrained is None or self.pretrained.has_file("tokenizer.json"):
            return []
        self.model = self._create_pretrained_model(self.pretrained)
        self.data.tokenizer = ByteTokenizer()
        return [f"{self.pretrained.source} has no tokenizer, so the data is counted in bytes. The memory is the same."]

    def load_pretrained_weights(self, abstract: Weights, seed: int = 0) -> Weights | None:
        if self.pretrained is None:
            return None
        weights = load_with_new_adapters(abstract, self.pretrained.load_weights, self.init, seed)
        if self.model.lora_rank and isinstance(self.data, Text):
            return reinitialize_untrained_rows(weights, self.data.tokenizer, self.data, seed)
        return weights

    def artifacts(self) -> dict[str, str]:
        if self.pretrained is None:
            return super().artifacts()
        return super().artifacts() | self.pretrained.artifacts()

    def use_artifacts(self, files: Mapping[str, str]) -> None:
        super().use_artifacts(files)
        if self.pretrained:
            self.pretrained.use_artifacts(files)

    def generate_preview(self, weights: Weights, key: Array) -> str:
        """Continues held-out text, or answers a held-out conversation."""
        if not self.sample_length or not isinstance(self.data, Text):
            return ""
        seed = int(jax.random.key_data(key)[-1])
        if not self.data.has_conversations:
            request = SampleRequest(prompts=(self.data.prompt,), length=self.sample_length, seed=seed)
            return f"Sample:\n{self.sample(weights, request)}"
        conversation = self.data.chat.preview_prompt
        prompts = [self._chat_tokenizer.encode_prompt(conversation)]
        request = SampleRequest(length=self.sample_length)
        (answer,) = self._generate_answers(weights, prompts, request, np.random.default_rng(seed))
        question = conversation["messages"][-1]["content"]
        return replace_control_characters(f"Sample:\n> {question:.400}\n{answer}")

    def sample(self, weights: Weights, request: SampleRequest) -> str:
        """Answers each prompt through the chat template if `is_chat_request`, and otherwise continues it."""
        rng = np.random.default_rng(request.seed)
        texts = read_prompts(request)
        count = request.count or 1
        prompts = []
        if self.is_chat_request(request):
            for text in texts:
                prompts += [self._encode_question(text, request.system)] * count
            samples = self._generate_answers(weights, prompts, request, rng)
        else:
            request.reject_flags("a text that is continued", "system")
            for text in texts or [""]:
                prompts += [self._encode_text_prompt(text)] * count
            samples = self._continue_texts(weights, prompts, request, rng)
        return write_or_format("\n\n---\n\n".join(samples), request.output)

    def is_chat_request(self, request: SampleRequest) -> bool:
        """Returns whether `request` is for the assistant's answers. The default is true for data of conversations."""
        if not isinstance(self.data, Text):
            raise UserError(f"Sampling needs a tokenizer, and {type(self.data).__name__} has none.")
        if request.raw is None:
            return self.data.has_conversations
        return not request.raw

    def generate_answer(
        self,
        weights: Weights,
        messages: Sequence[Message],
        request: SampleRequest,
        rng: np.random.Generator,
        on_text: Callable[[str], None] | None = None,
    ) -> str:
        """Generates the assistant's next turn.

        Args:
            weights: The whole weights.
            messages: The conversation so far.
            request: The flags of decoding.
            rng: The sampler's generator.
            on_text: Called with the answer so far after each token.

        Returns:
            The turn's content.
        """
        prompt = self._chat_tokenizer.encode_messages(messages)
        (answer,) = self._generate_answers(weights, [prompt], request, rng, on_text)
        return answer

    def export(self, weights: Weights, directory: Path, options: ExportOptions | None = None) -> str:
        """Writes a Llama or Qwen model if the model is one, and otherwise the weights under their own names."""
        if not isinstance(self.data, Text):
            return export_weights(self, weights, directory, options)
        chat = self._chat_tokenizer if self.data.has_conversations else None
        return export_language_model(self, weights, directory, options, chat=chat, window=self._context_length)

    @property
    def _context_length(self) -> int:
        """The maximum number of tokens that the model was trained to attend to."""
        if self.pretrained is None:
            return self.data.sequence_length
        return max(self.data.sequence_length, self.pretrained.read_context_length())

    @functools.cached_property
    def _chat_tokenizer(self) -> ChatTokenizer:
        if not (self.data.has_conversations or self.data.chat.has_template(self.data.tokenizer)):
            raise UserError("This model has no chat template, and was not trained on conversations.")
        return self.data.chat.create_tokenizer(self.data.tokenizer)

    @functools.cached_property
    def _generation_config(self) -> dict[str, Any]:
        if self.pretrained is None:
            return {}
        config = self.pretrained.read_generation_config()
        if keys := find_unsupported_settings(config):
            print(f"Sampling ignores the generation config's {', '.join(keys)}.", file=sys.stderr)
        return config

    def _create_pretrained_model(self, pretrained: Pretrained) -> Transformer:
        architecture = pretrained.read_architecture()
        default_model = Transformer()
        for name, value in architecture.items():
            configured = getattr(self.configured_model, name)
            if configured not in (value, getattr(default_model, name)):
                raise UserError(
                    f"Transformer.{name} is {configured}, but the published model's is {value}. Leave it unset."
                )
        return self.configured_model.clone(**architecture)

    def _limit_vocabulary(self, embedding_size: int) -> None:
        """Accepts a tokenizer with added tokens, usually for padding, that the model has no rows for."""
        tokenizer = self.data.tokenizer
        optional_ids = read_added_tokens(tokenizer.files).keys() - {tokenizer.bos, tokenizer.eos}
        if not optional_ids.issuperset(range(embedding_size, tokenizer.vocab_size)):
            raise UserError(f"The tokenizer has {tokenizer.vocab_size:,} tokens, more than the published model has.")
        self.data.limit_vocabulary(embedding_size)

    def _encode_question(self, text: str, system_prompt: str | None) -> list[int]:
        messages = [{"role": "user", "content": text}]
        if system_prompt is not None:
            messages.insert(0, {"role": "system", "content": system_prompt})
        return self._chat_tokenizer.encode_messages(messages)

    def _encode_text_prompt(self, text: str) -> list[int]:
        """Returns the ids of a text to continue. They start with `bos` if the training texts did."""
        tokenizer = self.data.tokenizer
        ids = tokenizer.encode(text).tolist()
        has_plain_documents = self.data.has_documents and not self.data.has_conversations
        needs_bos = has_plain_documents or (self.pretrained and tokenizer.adds_bos)
        if needs_bos and ids[:1] != [tokenizer.bos]:
            ids.insert(0, tokenizer.bos)
        return ids or tokenizer.encode("\n").tolist()

    def _create_generation(
        self, request: SampleRequest, default_length: int, stop_ids: Collection[int], *, is_chat: bool
    ) -> Generation:
        request.reject_flags("a language model", "beams")
        config = self._generation_config
        follows_config = "do_sample" in config or (is_chat and self.pretrained is not None)
        if self.temperature is not None or not follows_config:
            if not config.get("do_sample"):
                config = config | {"top_k": 0, "top_p": 1}
            temperature = _DEFAULT_TEMPERATURE if self.temperature is None else self.temperature
            config = config | {"do_sample": True, "temperature": temperature}
        return Generation.from_config(config, request, default_length, [self.data.tokenizer.eos, *stop_ids])

    def _generate_ids(
        self,
        generation: Generation,
        weights: Weights,
        prompts: list[list[int]],
        rng: np.random.Generator,
        on_token: Callable[[list[int]], bool] | None = None,
    ) -> list[list[int]]:
        tokenizer = self.data.tokenizer
        vocab_size = min(tokenizer.vocab_size, getattr(self.model, "vocab_size", sys.maxsize))
        max_id = max(max(prompt, default=0) for prompt in prompts)
        check_token_id(max_id, vocab_size, "The prompt")
        return generation.continue_prompts(
            self.model,
            weights,
            prompts,
            rng,
            vocab_size=vocab_size,
            window=self._context_length,
            decode=tokenizer.decode,
            on_token=on_token,
        )

    def _continue_texts(
        self, weights: Weights, prompts: list[list[int]], request: SampleRequest, rng: np.random.Generator
    ) -> list[str]:
        generation = self._create_generation(request, self.sample_length or _DEFAULT_SAMPLE_TOKENS, [], is_chat=False)
        continuations = self._generate_ids(generation, weights, prompts, rng)
        return [self.data.tokenizer.decode(prompt + ids) for prompt, ids in zip(prompts, continuations, strict=True)]

    def _generate_answers(
        self,
        weights: Weights,
        prompts: list[list[int]],
        request: SampleRequest,
        rng: np.random.Generator,
        on_text: Callable[[str], None] | None = None,
    ) -> list[str]:
        tokenizer = self.data.tokenizer
        end_marker = self._chat_tokenizer.template.end_marker.strip() or "\0"

        def decode_answer(ids: list[int]) -> str:
            return tokenizer.decode(ids).partition(end_marker)[0].lstrip(" ")

        def on_token(ids: list[int]) -> bool:
            if on_text:
                on_text(decode_answer(ids))
            # Some templates end a turn with ordinary text.
            return end_marker in tokenizer.decode(ids[-len(end_marker) - 1 :])

        stop_ids = self._chat_tokenizer.stop_ids
        generation = self._create_generation(request, _DEFAULT_ANSWER_TOKENS, stop_ids, is_chat=True)
        answers = self._generate_ids(generation, weights, prompts, rng, on_token)
        if request.length is None and any(len(ids) == generation.length for ids in answers):
            print(f"An answer was cut at {generation.length:,} tokens. --length allows more.", file=sys.stderr)
        return list(map(decode_answer, answers))
