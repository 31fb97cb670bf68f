"""sacreBLEU, with the tokenizer that the target language needs."""

import re
from collections.abc import Sequence
from typing import Any

from sketchax.errors import UserError, check_choice
from sketchax.utils import extras

_TOKENIZERS_BY_LANGUAGE = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}
# For other language names, such as "jpn" or "target": each tokenizer's script, and its minimum fraction of the text.
_SCRIPTS_BY_TOKENIZER = {
    "ja-mecab": ("[\u3040-\u30ff]", 0.1),  # Kana, which Japanese mixes with Chinese characters.
    "ko-mecab": ("[\uac00-\ud7af]", 0.3),
    "zh": ("[\u3400-\u9fff]", 0.3),
    "char": ("[\u0e00-\u109f\u1780-\u17ff]", 0.3),  # Thai, Lao, Tibetan, Burmese and Khmer.
}
_REQUIREMENTS = {"ja-mecab": "'sacrebleu[ja]'", "ko-mecab": "'sacrebleu[ko]'"}


def select_bleu_tokenizer(language: str, references: Sequence[str]) -> str:
    """Selects sacreBLEU's tokenizer. Its default, 13a, splits only at spaces.

    Args:
        language: The name of the target language.
        references: Sentences in that language, whose script decides if the name is unknown.

    Returns:
        The tokenizer's name.
    """
    language_code = re.split("[-_]", language.lower())[0]
    if language_code in _TOKENIZERS_BY_LANGUAGE:
        return _TOKENIZERS_BY_LANGUAGE[language_code]
    characters = "".join("".join(references).split())
    for tokenizer, (script_pattern, min_fraction) in _SCRIPTS_BY_TOKENIZER.items():
        if len(re.findall(script_pattern, characters)) > min_fraction * len(characters):
            return tokenizer
    return "13a"


def create_bleu(tokenizer: str, references: Sequence[str]) -> Any:
    """Creates the metric.

    Args:
        tokenizer: The name of one of sacreBLEU's tokenizers.
        references: The reference translation of each sentence.

    Returns:
        A `sacrebleu.BLEU` that scores against `references`.
    """
    sacrebleu = extras.import_optional("sacrebleu")
    check_choice("Translation.bleu_tokenizer", tokenizer, sacrebleu.BLEU.TOKENIZERS)
    try:
        return sacrebleu.BLEU(force=True, tokenize=tokenizer, references=[list(references)])
    except (ImportError, RuntimeError):
        requirement = _REQUIREMENTS.get(tokenizer, "sentencepiece")
        raise UserError(
            f"BLEU's {tokenizer!r} tokenizer needs a package that is not installed. Run: pip install {requirement}, "
            "or score characters with --gin.Translation.bleu_tokenizer=char."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot download the model of BLEU's {tokenizer!r} tokenizer: {error}") from None
