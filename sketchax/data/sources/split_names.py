"""The split that a file's name indicates, and whether that name is ambiguous."""

import collections
import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath

from sketchax.data.sources.listing import HELD_OUT_SPLITS, Listing
from sketchax.storage import get_file_size

CODE_SUFFIXES = {  # Without .cs, .pl and .ts, which are also codes of natural languages.
    *(".py", ".ipynb", ".sh", ".bat", ".ps1", ".r", ".js", ".rb", ".php", ".lua"),
    *(".c", ".h", ".cc", ".cpp", ".hpp", ".rs", ".go", ".java", ".kt"),
}

_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing)?|trn)"
    r"|(?P<eval>val(?:id(?:ate|ation)?)?|vld|eval(?:uation)?|(?:news(?:discuss)?)?dev|h[eo]ldout)"
    r"|(?P<test>(?:news(?:discuss)?|dev)?test|test(?:ing|a|b)|tst))(?:sets?|data)?"
)
_UNAMBIGUOUS_SPLIT_WORD = re.compile(r"news\w+|devtest|tst|h[eo]ldout|\w+(set|data)")  # No title contains these.
_NEAR_SPLIT_WORD = re.compile(r"(test|valid|eval|develop).*|.*(test|valid|dev)|unseen|held|vals|va")
_GENERIC_WORDS = {
    *("data", "dataset", "set", "split", "part", "shard", "chunk"),
    *("corpus", "text", "raw", "tokens", "of", "v"),
}
_TITLE_WORDS = {"the", "to", "and", "in", "on", "for", "with", "my", "how"}
_SYNONYMS = {"t10k": "eval", "训练集": " trainset ", "验证集": " validset ", "测试集": " testset "}
_WORD_AND_YEAR = re.compile(r"[a-z]+[_-]?(19|20)\d\d")
_AROUND_TRAIN = re.compile(r"(.*?)train(?:ing)?(?![a-z])([^/]*/?)")
_MAX_NAME_TEMPLATES = 16


def find_split_words(text: str) -> list[str]:
    """Returns the split that each word of `text` indicates, if any: ["eval", "test"] for "dev_and_test.txt"."""
    matches = map(_SPLIT_WORD.fullmatch, _split_into_words(text))
    return [str(match.lastgroup) for match in matches if match]


def infer_splits(listing: Listing, names: Sequence[str]) -> dict[str, str | None]:
    """Infers each file's split from its own name, or else from the name of its nearest directory.

    Args:
        listing: The source.
        names: The files of `listing` to consider.

    Returns:
        Each name's split, or None if it indicates none. A held-out split takes precedence over "train".
    """
    if listing.is_file:
        return dict.fromkeys(names)
    common_depth = _count_common_directories(names)
    # A program's name, such as test_io.py, indicates no split, unless every file is a program with such a name.
    are_programs_splits = all(_is_program(name) and find_split_words(name) for name in names)
    splits = {name: _infer_file_split(name, common_depth, are_programs_splits) for name in names}

    is_glob = re.search(r"[*?\[]", listing.path)
    distinct_splits = set(splits.values())
    if is_glob and len(distinct_splits) == 1:
        requested_splits = find_split_words(listing.path.rpartition("/")[2])
        if distinct_splits.pop() in requested_splits:  # The user selected these files, as with valid-*.txt.
            return dict.fromkeys(names)
    return splits


def find_other_words(name: str, ignored_words: Collection[str] = ()) -> set[str]:
    """Finds the words that may make a split word part of a title, such as "to" and "posts" in dev_to_posts.jsonl.

    Args:
        name: A relative path.
        ignored_words: Words that do not count.

    Returns:
        The other words of the path component that has a split word and the fewest other words.
    """
    candidates = []
    for component in name.split("/"):
        if not find_split_words(component):
            continue
        stem = next(part for part in [*component.split("."), component] if find_split_words(part))
        words = _split_into_words(stem)
        split_words = {word for word in words if _SPLIT_WORD.fullmatch(word)}
        has_year = _WORD_AND_YEAR.match(stem.lower()) and words[0] in split_words  # As in test2016.
        if has_year or any(map(_UNAMBIGUOUS_SPLIT_WORD.fullmatch, split_words)):
            return set()
        candidates.append(set(words) - split_words - _GENERIC_WORDS - set(ignored_words))
    return min(candidates, key=len, default=set())


def find_ambiguous_files(
    listing: Listing, inferred_splits: Mapping[str, str | None], assigned_splits: Mapping[str, str]
) -> dict[str, str]:
    """Finds the files whose names do not reliably determine their split.

    Args:
        listing: The source.
        inferred_splits: The result of `infer_splits` for the files to check.
        assigned_splits: The split that each file of the source would be read in.

    Returns:
        The reason for each ambiguous name, as a phrase that follows the name in a message.
    """
    train_names = [name for name, split in assigned_splits.items() if split == "train"]
    word_counts = collections.Counter(word for name in train_names for word in set(_split_into_words(name)))
    common_words = {word for word, count in word_counts.items() if 2 * count >= len(train_names)}
    explicit_train_names = [name for name in train_names if inferred_splits.get(name, "train") == "train"]
    has_held_out = len(train_names) < len(assigned_splits)
    has_named_splits = len(explicit_train_names) == len(train_names) or any(
        not find_other_words(name) for name in explicit_train_names
    )
    may_have_named_splits = has_named_splits or (explicit_train_names and has_held_out) or "tr" in word_counts
    # A short word in place of "train" may be an abbreviation. If nothing is held out, any word may name a split.
    similar_train_names = _find_similar_train_names(train_names, max_word_length=3 if has_held_out else 64)

    @functools.cache
    def get_split_size(split: str) -> int:
        return sum(get_file_size(listing.files[name]) for name in assigned_splits if assigned_splits[name] == split)

    def check_unnamed_file(name: str) -> str | None:
        if may_have_named_splits and any(map(_NEAR_SPLIT_WORD.fullmatch, _split_into_words(name))):
            return "resembles the name of a held-out split"
        if name in similar_train_names:
            return f"is named like {similar_train_names[name]}, but not for training"
        return None

    def check_held_out_file(name: str, split: str) -> str | None:
        if "train" in _find_nearest_split_words(name):
            return "is named both for training and as held out"
        other_words = find_other_words(name, common_words)
        if not other_words:
            return None
        is_in_train_directory = any("train" in find_split_words(directory) for directory in name.split("/")[:-1])
        is_larger_than_train = bool(train_names) and get_split_size(split) > get_split_size("train")
        if not has_named_splits or is_in_train_directory or other_words & _TITLE_WORDS or is_larger_than_train:
            return f"may be the {split} split, or contain that word by coincidence"
        return None

    reasons = {}
    for name, split in inferred_splits.items():
        reason = None
        if split in HELD_OUT_SPLITS:
            reason = check_held_out_file(name, split)
        elif split is None and not _is_program(name):
            reason = check_unnamed_file(name)
        if reason:
            reasons[name] = reason
    return reasons


@functools.lru_cache(maxsize=2**12)
def _split_into_words(text: str) -> tuple[str, ...]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()  # Splits camel case.
    text = re.sub("|".join(_SYNONYMS), lambda match: _SYNONYMS[match[0]], text)
    text = re.sub(r"(h[eo]ld)[ _-]out", r"\1out", text)
    return tuple(re.findall("[a-z]+", text))


def _is_program(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in CODE_SUFFIXES


def _count_common_directories(names: Sequence[str]) -> int:
    """Returns the number of leading directories that all `names` have in common."""
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    common_levels = itertools.takewhile(lambda directories: len(set(directories)) == 1, levels)
    return len(list(common_levels))


def _infer_file_split(name: str, common_depth: int, are_programs_splits: bool) -> str | None:
    *directories, file_name = name.split("/")
    directory_splits = [find_split_words(directory) for directory in directories]
    file_splits = find_split_words(file_name)
    if _is_program(name) and (directories or not are_programs_splits):
        file_splits = []
    is_in_test_directory = any("test" in splits for splits in directory_splits)
    if is_in_test_directory and {"holdout", "heldout"} & set(_split_into_words(name)):
        file_splits = []  # That word also describes a test split.

    # A directory that contains every file, as dev/ in dev/train.txt and dev/test.txt, is only a last resort.
    candidates = list(itertools.chain(file_splits, *reversed(directory_splits[common_depth:])))
    if not candidates:
        candidates = list(itertools.chain(*reversed(directory_splits)))
    for split in candidates:
        if split != "train":
            return split
    return "train" if candidates else None


def _find_nearest_split_words(name: str) -> list[str]:
    """Returns the splits of the innermost path component that has any. A program's own name comes last."""
    *directories, file_name = name.split("/")
    components = [*reversed(directories), file_name]
    if not _is_program(name):
        components.insert(0, file_name)
    return next(filter(None, map(find_split_words, components)))


def _find_similar_train_names(names: Sequence[str], max_word_length: int) -> dict[str, str]:
    """Maps each name that equals another but for the word "train" to that other: wikival.txt to wikitrain.txt."""
    if any(map(_is_program, names)):
        return {}
    normalized_names = {name: re.sub(r"\d+", "0", name.lower()) for name in names}
    templates = {}
    for name, normalized_name in normalized_names.items():
        if match := _AROUND_TRAIN.match(normalized_name):
            templates[match.groups()] = name

    similar_names = {}
    for (prefix, suffix), train_name in itertools.islice(templates.items(), _MAX_NAME_TEMPLATES):
        anchor = "" if suffix.endswith("/") else "$"
        pattern = re.compile(rf"{re.escape(prefix)}[^\W\d]{{1,{max_word_length}}}{re.escape(suffix)}{anchor}")
        for name, normalized_name in normalized_names.items():
            if "train" not in normalized_name and pattern.match(normalized_name):
                similar_names[name] = train_name
    return similar_names
