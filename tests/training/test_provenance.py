"""The hashes of what the data's fingerprint leaves out: a test file, and published weights."""

from sketchax.config.flags import ConfigArgs
from sketchax.data import Text
from sketchax.training import experiment
from sketchax.training.provenance import hash_test_split, identify_published_weights
from tests.support.published_models import LLAMA_CONFIG, create_random_tensors, write_model


def test_hash_changes_with_one_character_of_the_test_file(corpus, tmp_path):
    (tmp_path / "train.txt").write_text(corpus.read_text())
    (tmp_path / "valid.txt").write_text("validation " * 100)
    hashes = []
    for middle in "aab":
        (tmp_path / "test.txt").write_text("0123456789" * 50 + middle + "9876543210" * 50)
        hashes.append(hash_test_split(Text(str(tmp_path), sequence_length=16), None))
    assert hashes[0] == hashes[1] != hashes[2]
    assert hash_test_split(Text(str(corpus)), None) == ""


def test_hash_covers_a_reserved_test_split_of_a_mixture(corpus, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text(corpus.read_text().upper())
    data = Text({str(corpus): 1, str(other): 1}, sequence_length=16)
    data.reserve_test()
    assert hash_test_split(data, 4) == hash_test_split(data, 4) != hash_test_split(data, None)


def test_hash_of_published_weights_follows_their_content(tmp_path):
    tensors = create_random_tensors(LLAMA_CONFIG)
    doubled = {name: 2 * tensor for name, tensor in tensors.items()}
    hashes = []
    for name, content in {"original": tensors, "copy": tensors, "doubled": doubled}.items():
        write_model(tmp_path / name, tensors=content, shards=2)
        bindings = (f"MODEL = '{tmp_path / name}'",)
        built = experiment.load_experiment(ConfigArgs(("configs/sm3_finetune_smollm2.gin",), bindings))
        hashes.append(identify_published_weights(built.value))
    assert hashes[0] == hashes[1] != hashes[2]
