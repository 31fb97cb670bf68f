"""A small English-to-German corpus, in which both the words of a number and the verb change order."""

import numpy as np


def _parse_words(table: str) -> list[tuple[str, str]]:
    """Returns the (English, German) pairs of a table of comma-separated "English=German" entries."""
    words = []
    for entry in table.split(", "):
        english, german = entry.split("=")
        words.append((english, german))
    return words


def _list_numbers() -> list[tuple[str, str]]:
    digits = _parse_words(
        "one=ein, two=zwei, three=drei, four=vier, five=fünf, six=sechs, seven=sieben, eight=acht, nine=neun"
    )
    tens = _parse_words("twenty=zwanzig, thirty=dreißig, forty=vierzig, fifty=fünfzig, sixty=sechzig, seventy=siebzig")
    numbers = [*digits[1:], *tens]
    for english_ten, german_ten in tens:
        for english_digit, german_digit in digits:
            numbers.append((f"{english_ten}-{english_digit}", f"{german_digit}und{german_ten}"))
    return numbers


_ADVERBS = _parse_words("=, Today=Heute, Now=Jetzt, Here=Hier, Then=Dann")
_SUBJECTS = _parse_words("the man=der Mann, the woman=die Frau, the child=das Kind, the cook=der Koch, he=er, she=sie")
_VERBS = _parse_words("sees=sieht, buys=kauft, paints=malt, counts=zählt, finds=findet, has=hat")
_ADJECTIVES = _parse_words("red=rote, blue=blaue, green=grüne, old=alte, new=neue, small=kleine, big=große")
_NOUNS = _parse_words("apples=Äpfel, books=Bücher, cars=Autos, hats=Hüte, chairs=Stühle, dogs=Hunde, cups=Tassen")
_WORD_TABLES = [_ADVERBS, _SUBJECTS, _VERBS, _list_numbers(), _ADJECTIVES, _NOUNS]


def generate_pairs(count: int = 10_000) -> list[tuple[str, str]]:
    """Returns `count` (English, German) sentences of under 64 bytes, the same ones on each call."""
    table_sizes = [len(table) for table in _WORD_TABLES]
    choices = np.random.default_rng(0).integers(table_sizes, size=(count, len(table_sizes)))
    pairs = []
    for indices in choices.tolist():
        words = [table[index] for table, index in zip(_WORD_TABLES, indices, strict=True)]
        english_words = [english for english, _ in words]
        german_words = [german for _, german in words]
        adverb, subject, verb, *rest = german_words
        if adverb:  # In German, the verb comes second.
            german_words = [adverb, verb, subject, *rest]
        pairs.append((_format_sentence(english_words), _format_sentence(german_words)))
    return pairs


def _format_sentence(words: list[str]) -> str:
    text = " ".join(words).strip()
    return f"{text[0].upper()}{text[1:]}."
