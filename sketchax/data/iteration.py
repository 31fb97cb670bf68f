"""Grouping the items of an iterator by their total size."""

from collections.abc import Callable, Iterable, Iterator


def batch_by_size[T](items: Iterable[T], get_size: Callable[[T], int], min_size: int) -> Iterator[list[T]]:
    """Groups consecutive items.

    Args:
        items: The items.
        get_size: Returns the size of an item.
        min_size: The total size at which a group is complete.

    Yields:
        Lists that each just reach `min_size`, except the last.
    """
    batch = []
    total_size = 0
    for item in items:
        batch.append(item)
        total_size += get_size(item)
        if total_size >= min_size:
            yield batch
            batch = []
            total_size = 0
    if batch:
        yield batch


def take_texts(texts: Iterator[str], character_count: int) -> list[str]:
    """Returns the next `texts`, as many as reach `character_count` in total, or all that remain."""
    return next(batch_by_size(texts, len, character_count), [])
