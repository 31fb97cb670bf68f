import sys

import pytest
import sacrebleu

from sketchax.errors import UserError
from sketchax.tasks.bleu import create_bleu, select_bleu_tokenizer

CHINESE = ["今天的天气非常好。", "我们明天去北京看朋友。"]


@pytest.mark.parametrize(
    ("language", "text", "tokenizer"),
    [
        ("de", "Ein Hund läuft nach 北京.", "13a"),
        ("ru", "Собака бежит.", "13a"),
        ("zh-TW", "", "zh"),
        ("JA", "東京", "ja-mecab"),
        ("target", CHINESE[0], "zh"),
        ("jpn_Jpan", "今日は天気がいいです。", "ja-mecab"),
        ("kor", "오늘 날씨가 좋다.", "ko-mecab"),
        ("th", "วันนี้อากาศดี", "char"),
    ],
)
def test_the_tokenizer_follows_the_language_or_else_its_script(language, text, tokenizer):
    assert select_bleu_tokenizer(language, [text]) == tokenizer


def test_chinese_is_scored_as_sacrebleu_scores_it():
    outputs = [CHINESE[0], "我们明天去上海看朋友。"]
    bleu = create_bleu(select_bleu_tokenizer("zh", CHINESE), CHINESE)
    expected = sacrebleu.BLEU(trg_lang="zh").corpus_score(outputs, [CHINESE]).score
    assert 50 < bleu.corpus_score(outputs, None).score == expected < 100
    assert "|tok:zh|" in str(bleu.get_signature())


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "MeCab", None)
    monkeypatch.delitem(sys.modules, "sacrebleu.tokenizers.tokenizer_ja_mecab", raising=False)
    with pytest.raises(UserError, match=r"pip install 'sacrebleu\[ja\]'"):
        create_bleu("ja-mecab", ["東京"])
