"""TFDS data sets, read without TensorFlow and without any host but loopback."""

import dataclasses
import functools
import http.server
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import tensorflow_datasets
from etils import epath
from PIL import Image
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf

from sketchax.data import Images, tfds
from sketchax.data.sources.tfds import _prepare
from sketchax.errors import UserError
from tests.support.tfrecords import write_tfrecords

PIXELS = np.random.default_rng(0).integers(256, size=(50, 4, 5, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _allow_only_loopback(monkeypatch, tmp_path):
    """Blocks the lookup of any other host, and fails the test even if a library suppresses the error."""
    blocked_hosts = []
    get_address_info = socket.getaddrinfo

    def resolve_loopback(host, *args, **options):
        if host != "127.0.0.1":
            blocked_hosts.append(host)
            raise OSError(f"{host} is not loopback")
        return get_address_info(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    yield
    assert not blocked_hosts


def read_indices(source, split="train"):
    return [int(text.split()[-1]) for (text,) in tfds.load(source).texts(split, ["text"])]


@pytest.fixture
def tfrecord_directory(tmp_path):
    return write_tfrecords(tmp_path / "data/old/en/1.0.0", {"train": [7, 0, 5, 8], "validation": [3], "test": [2]})


class SketchPairs(tensorflow_datasets.core.GeneratorBasedBuilder):
    VERSION = tensorflow_datasets.core.Version("1.2.0")
    BUILDER_CONFIGS = (
        tensorflow_datasets.core.BuilderConfig(name="ende"),
        tensorflow_datasets.core.BuilderConfig(name="other"),
    )
    url = None

    def _info(self):
        features = tensorflow_datasets.features.Translation(languages=["en", "de"])
        return tensorflow_datasets.core.DatasetInfo(builder=self, features=features, supervised_keys=("en", "de"))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(dl_manager.download(self.url))}

    def _generate_examples(self, path):
        for number, line in enumerate(path.read_text().splitlines()):
            yield number, dict(zip(["en", "de"], line.split("\t"), strict=True))


class SketchPictures(tensorflow_datasets.core.GeneratorBasedBuilder):
    VERSION = tensorflow_datasets.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tensorflow_datasets.features.Image(encoding_format="png"),
            "kind": tensorflow_datasets.features.ClassLabel(num_classes=50),
            "parity": tensorflow_datasets.features.ClassLabel(num_classes=2),
            "note": {"text": tensorflow_datasets.features.Text()},
            "tags": tensorflow_datasets.features.Sequence(tensorflow_datasets.features.Text()),
        }
        features = tensorflow_datasets.features.FeaturesDict(features)
        return tensorflow_datasets.core.DatasetInfo(
            builder=self, features=features, supervised_keys=("picture", "kind")
        )

    def _split_generators(self, dl_manager):
        ranges = {"train": (0, 30), "validation": (30, 42), "test": (42, 50), "hidden": (0, 3), "ragged": (0, 3)}
        return {split: self._generate_examples(split, range(*ends)) for split, ends in ranges.items()}

    def _generate_examples(self, split, indices):
        for index in indices:
            picture = Image.fromarray(PIXELS[index, : 3 if split == "ragged" else 4])
            kind = -1 if split == "hidden" else index
            note = {"text": f"n {index}"}
            yield index, {"picture": picture, "kind": kind, "parity": index % 2, "note": note, "tags": ["a"] * index}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("pictures")))
        return tfds.load("tfds:sketch_pictures").files[0].parent


@pytest.mark.slow
def test_import_leaves_tfds_unloaded():
    code = "import sys; from sketchax.data import tfds; sys.exit('tensorflow_datasets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_tfrecord_directory_is_found_from_each_level(tfrecord_directory):
    for source in (
        tfrecord_directory,
        tfrecord_directory.parent,
        str(tfrecord_directory.parent.parent),
        "tfds:old",
        "TFDS:Old/en",
        "tfds:old/en:1.*.*",
    ):
        assert tfds.is_tfds(source)
        dataset = tfds.load(source)
        assert dataset.splits == {"train": "train", "eval": "validation", "test": "test"}
        assert (dataset.name, dataset.text_features, len(dataset.files)) == ("old:1.0.0", ["text"], 5)
        assert list(dataset.texts("train", ["text"])) == [(f"train é {i}",) for i in range(20)]
    with pytest.raises(UserError, match="Did you mean 'text'"):
        dataset.texts("train", ["Text"])


def test_other_sources_are_not_tfds(tfrecord_directory, tmp_path):
    (tmp_path / "arrow").mkdir()
    (tmp_path / "arrow/dataset_info.json").write_text("{}")
    (tfrecord_directory.parent / "corpus.txt").write_text("words")
    for source in (
        None,
        "",
        "part?.txt",
        "x" * 5000,
        tmp_path / "arrow",
        tfrecord_directory.parent,
        tfrecord_directory.parent / "corpus.txt",
    ):
        assert not tfds.is_tfds(source)


def test_name_selects_the_newest_version_and_the_default_config(tfrecord_directory):
    root = tfrecord_directory.parent.parent
    write_tfrecords(root / "en/10.0.0", {"train": [1]})
    write_tfrecords(root / "en/9.0.0", {"train": [2]})
    assert [len(read_indices(source)) for source in ("tfds:old", "tfds:old/en:9.0.0")] == [1, 2]
    write_tfrecords(root / "de/1.0.0", {"train": [4]})
    for source in ("tfds:old", root, root / "en"):
        with pytest.raises(UserError, match=r"ambiguous.*en/10\.0\.0"):
            tfds.load(source)
    (root / ".config").mkdir()
    (root / ".config/metadata.json").write_text('{"default_config_name": "de"}')
    assert len(read_indices("tfds:old")) == 4


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("train[:90%]", range(18)),
        ("train[33%:66%]", range(7, 13)),
        ("train[-3:]", range(17, 20)),
        ("train[5:9] + train[:2]", [5, 6, 7, 8, 0, 1]),
        ("train[2shard]", range(7, 12)),
    ],
)
def test_slice_selects_the_expected_examples(tfrecord_directory, expression, expected):
    assert read_indices(f"{tfrecord_directory}?train={expression}") == list(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("train=train+validation", {"train": "train+validation", "eval": "test"}),
        ("eval=test[:1]", {"train": "train", "eval": "test[:1]"}),
        ("test=", {"train": "train", "eval": "validation"}),
        ("train=all", {"train": "all"}),
        ("Train=train[:9]&eval=train[9:]", {"train": "train[:9]", "eval": "train[9:]", "test": "test"}),
    ],
)
def test_unassigned_splits_default_to_the_unused_ones(tfrecord_directory, options, expected):
    assert tfds.load(f"tfds:old?{options}").splits == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("old?eval=train[90%:]", "overlap in eval=train.90%:. and train=train"),
        ("old?train=train[:11]&test=train[10:]", "overlap"),
        ("old?train=trian", "Unknown split 'trian'"),
        ("old?train=train[:21]", "incompatible with 20"),
        ("old?train=train[5:5]", "selects no examples"),
        ("old?train=train[5:50%]", "same unit"),
        ("old?train=train[:", "cannot select"),
        ("old?train=", "no split to train on"),
        ("old?validation=test", "must be one of train, eval, test"),
        ("old?eval=test&eval=test", "each option once"),
        ("huggingface:imdb", "not of the form"),
        ("old/../old", "not of the form"),
        ("sketch_pair", "nor known to TFDS. Did you mean 'sketch_pairs'"),
    ],
)
def test_invalid_source_raises(tfrecord_directory, source, message):
    with pytest.raises(UserError, match=message):
        tfds.load(f"tfds:{source}")


def flip_bits(content, offset, mask):
    return content[:offset] + bytes([content[offset] ^ mask]) + content[offset + 1 :]


def test_every_bit_flip_and_truncation_of_a_tfrecord_names_the_file(tfrecord_directory):
    (path,) = tfrecord_directory.glob("*test*")
    dataset = tfds.load(tfrecord_directory)
    content = path.read_bytes()
    truncations = [content[:length] for length in range(len(content))]
    bit_flips = [flip_bits(content, offset, 1 << offset % 8) for offset in range(len(content))]
    for corrupt_content in [*truncations, *bit_flips, content * 2]:
        path.write_bytes(corrupt_content)
        with pytest.raises(UserError, match=path.name):
            list(dataset.read_examples("test", dict))


def test_corruption_of_an_array_record_names_the_file_or_is_harmless(image_directory, tmp_path):
    directory = shutil.copytree(image_directory, tmp_path / "1.0.0")
    (path,) = directory.glob("*-test.*")
    dataset = tfds.load(directory)
    content = path.read_bytes()
    expected = list(dataset.read_examples("test", dict))
    error_count = 0
    with path.open("r+b", buffering=0) as stream:
        for offset in range(0, len(content.rstrip(b"\0")), 1 + len(content) // 2000):
            os.pwrite(stream.fileno(), bytes([content[offset] ^ 4]), offset)
            try:
                assert list(dataset.read_examples("test", dict)) == expected  # Most of the file is padding.
            except UserError as error:
                assert path.name in str(error)
                error_count += 1
            os.pwrite(stream.fileno(), content[offset : offset + 1], offset)
    assert error_count > 20
    for length in (0, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=path.name):
            list(dataset.read_examples("test", dict))


def test_missing_shard_raises_only_if_it_is_selected(tfrecord_directory):
    (tfrecord_directory / "old-train.tfrecord-00003-of-00004").unlink()
    with pytest.raises(UserError, match="00003-of-00004 is missing"):
        tfds.load(tfrecord_directory)
    assert read_indices(f"{tfrecord_directory}?train=train[:3shard]") == list(range(12))


def test_older_dataset_info_is_read_and_an_invalid_one_raises(tfrecord_directory):
    path = tfrecord_directory / "dataset_info.json"
    path.write_text('\ufeff{"name": "old",\r\n"splits": [{"name": "train", "numShards": "4"}]}')
    assert read_indices(f"{tfrecord_directory}?train=train[50%:]") == list(range(10, 20))
    for content, message in [
        ("{", "not valid JSON"),
        ('{"name": "old"}', "does not describe"),
        ('{"fileFormat": "parquet"}', "stored as parquet"),
    ]:
        path.write_text(content)
        with pytest.raises(UserError, match=message):
            tfds.load(tfrecord_directory)


def test_array_record_slices_equal_tfds(image_directory):
    dataset = tfds.load(f"{image_directory}?train=train[15%:85%]+validation[-5:]")
    assert (dataset.text_features, dataset.image_features) == (["note/text"], ["picture"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_utils, "_is_gcs_disabled", True)
        reference = tensorflow_datasets.builder_from_directory(image_directory).as_data_source(
            split=dataset.splits["train"]
        )
    assert list(dataset.texts("train", ["note/text"])) == [(row["note"]["text"].decode(),) for row in reference]


def test_downloads_and_prepares_once(tmp_path, monkeypatch, capsys):
    (tmp_path / "pairs.tsv").write_text("one\teins\ntwo\tzwei\nfive\tfünf\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            monkeypatch.setattr(SketchPairs, "url", f"http://127.0.0.1:{server.server_port}/absent.tsv")
            with pytest.raises(UserError, match=r"absent\.tsv.*404"):
                tfds.load("tfds:sketch_pairs")
            monkeypatch.setattr(SketchPairs, "url", f"http://127.0.0.1:{server.server_port}/pairs.tsv")
            first = tfds.load("tfds:sketch_pairs")
        finally:
            server.shutdown()
    assert not capsys.readouterr().out
    dataset = tfds.load("tfds:sketch_pairs")
    assert (dataset.name, dataset.supervised) == ("sketch_pairs/ende:1.2.0", ("en", "de"))
    assert dataset.files == first.files
    assert "array_record" in first.files[0].name
    assert sorted(dataset.texts("train", ["en", "de"])) == [("five", "fünf"), ("one", "eins"), ("two", "zwei")]


def test_unreachable_url_and_unknown_config_raise(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(SketchPairs, "url", f"http://127.0.0.1:{closed.getsockname()[1]}/pairs.tsv")
        with pytest.raises(UserError, match=r"pairs.tsv cannot be reached. Run `tfds build sketch_pairs/other`"):
            tfds.load("tfds:sketch_pairs/other")
    with pytest.raises(UserError, match="nope"):
        tfds.load("tfds:sketch_pairs/nope")


def test_builder_that_tfds_does_not_import_is_found():
    assert _prepare._find_builder_class("c4").name == "c4"


def read_with_tensorflow(path):
    return tf.io.gfile.GFile(path)


@pytest.mark.parametrize(
    ("package", "method", "title"),
    [
        ("tensorflow", lambda self, path: read_with_tensorflow(path), "TensorFlow"),
        ("tensorflow", lambda self, manager: manager.download_and_extract(self.url), "TensorFlow"),
        ("apache_beam", lambda self, path: tensorflow_datasets.core.lazy_imports.apache_beam, "Apache Beam"),
    ],
)
def test_missing_package_is_detected_before_any_download(monkeypatch, package, method, title):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(SketchPairs, "_generate_examples", method)
    monkeypatch.setattr(SketchPairs, "url_infos", {"http://127.0.0.1/a": types.SimpleNamespace(filename="a.zip")})
    with pytest.raises(UserError, match=f"its builder needs {title}. Run `tfds build"):
        tfds.load("tfds:sketch_pairs")


def test_missing_package_that_tfds_imports_is_named(monkeypatch):
    if importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is installed")
    monkeypatch.setattr(SketchPairs, "_split_generators", lambda *_, **__: encode_array(PIXELS[0]))
    encode_array = tensorflow_datasets.features.Image().encode_example
    with pytest.raises(UserError, match="its builder needs TensorFlow"):
        tfds.load("tfds:sketch_pairs")


def test_cloud_storage_is_never_accessed(monkeypatch):
    @dataclasses.dataclass
    class Recorder:
        used: bool = False

        def exists(self, path):
            self.used = True

    recorder = Recorder()
    monkeypatch.setitem(epath.gpath._PREFIX_TO_BACKEND, "gs", recorder)
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    monkeypatch.setattr(SketchPairs, "_split_generators", lambda *_, **__: epath.Path("gs://mock/a").exists())
    with pytest.raises(UserError, match="reads gs://mock/a from cloud storage"):
        tfds.load("tfds:sketch_pairs")
    assert not recorder.used


def test_images_with_validation_and_test_splits(image_directory):
    images = Images(image_directory)
    assert (images.train_size, images.eval_size, images.test_size) == (30, 12, 8)
    assert (images.image_shape, images.num_classes) == ((4, 5, 3), 50)
    expected = (PIXELS - PIXELS[:30].mean(axis=0)) / 255
    batches = [next(images.train_batches(30, 0)), *images.eval_batches(12), *images.eval_batches(8, split="test")]
    for batch, labels in zip(batches, [range(30), range(30, 42), range(42, 50)], strict=True):
        assert sorted(batch["targets"]) == list(labels)
        np.testing.assert_allclose(batch["inputs"], expected[batch["targets"]], atol=1e-6)


@pytest.mark.parametrize("options", ["eval=&test=", "eval=hidden&test="])
def test_images_hold_out_a_fraction_without_a_labelled_eval_split(image_directory, options):
    images = Images(f"{image_directory}?{options}")
    assert (images.train_size, images.eval_size, images.test_size) == (27, 3, 0)
    train_batch = next(images.train_batches(27, 0))
    (eval_batch,) = images.eval_batches(3)
    assert sorted([*train_batch["targets"], *eval_batch["targets"]]) == list(range(30))
    expected = (PIXELS - PIXELS[train_batch["targets"]].mean(axis=0)) / 255
    np.testing.assert_allclose(eval_batch["inputs"], expected[eval_batch["targets"]], atol=1e-6)


def test_image_options_apply_and_invalid_ones_raise(image_directory, tfrecord_directory):
    images = Images(f"{image_directory}?eval=ragged", size=2, label="parity")
    assert (images.image_shape, images.num_classes) == ((2, 2, 3), 2)
    for source, options, message in [
        (f"{image_directory}?eval=ragged", {}, "ragged.*record 1: the image is 3x5, but the first is 4x5"),
        (f"{image_directory}?train=hidden", {}, "no labelled examples"),
        (image_directory, {"size": 10**5}, "over the limit"),
        (image_directory, {"label": "Kind"}, "Did you mean 'kind'"),
        (tfrecord_directory, {}, "no image feature, only id, text"),
        (None, {"size": 2}, "TFDS sources only"),
    ]:
        with pytest.raises(UserError, match=message):
            Images(source, **options).eval_batches(1)
