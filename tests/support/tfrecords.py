"""Writing a TFDS directory of TFRecord shards."""

import json
import struct

from tensorboardX.record_writer import masked_crc32c
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example


def write_tfrecords(directory, splits, **info):
    """Writes the data set "old" as an older TFDS did, with no features.json.

    Args:
        directory: The version directory to create.
        splits: The length of each shard, by split. Example i of split s has the text "s é i" and the id i.
        **info: Further keys of dataset_info.json.

    Returns:
        `directory`.
    """
    directory.mkdir(parents=True)
    for split, lengths in splits.items():
        start = 0
        for shard_index, length in enumerate(lengths):
            records = [_encode_record(f"{split} é {index}", index) for index in range(start, start + length)]
            shard_name = f"old-{split}.tfrecord-{shard_index:05}-of-{len(lengths):05}"
            (directory / shard_name).write_bytes(b"".join(records))
            start += length
    split_infos = [{"name": name, "shardLengths": list(map(str, lengths))} for name, lengths in splits.items()]
    info = {"name": "old", "version": directory.name, "splits": split_infos, **info}
    (directory / "dataset_info.json").write_text(json.dumps(info))
    return directory


def _encode_record(text, example_id):
    example = Example()
    example.features.feature["text"].bytes_list.value.append(text.encode())
    example.features.feature["id"].int64_list.value.append(example_id)
    content = example.SerializeToString()
    length = struct.pack("<Q", len(content))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, content))
