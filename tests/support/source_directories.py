"""Directories of small text files, for the tests of split assignment."""

from tests.support.text_files import generate_sentences, write_texts


def write_files(directory, names):
    """Writes distinct seeded sentences to each of the space-separated `names`, and returns `directory`."""
    for seed, name in enumerate(names.split()):
        write_texts(directory / name, generate_sentences(seed))
    return directory
