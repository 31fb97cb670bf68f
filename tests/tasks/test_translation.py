"""A translation run, and the commands that read it."""

import shutil

import pytest
import sacrebleu
from safetensors.numpy import load_file

from sketchax.tasks import translation
from tests.support.commands import format_flags, read_metrics, read_summary, run_train_command
from tests.support.tasks import (
    run_command,
    run_json_command,
    write_sentence_pairs,
)
from tests.support.trainers import MESH, load_config

# Most tests share one trained run, so they should share one worker.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("translation")]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return write_sentence_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def run_directory(settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("translation")
    training_settings = settings | {"STEPS": 500, "LEARNING_RATE": 0.01, "Transformer.dropout": 0.0}
    assert run_train_command(directory, "--gin_file=configs/sm3_translation.gin", settings=training_settings) == 0
    return directory


def test_the_logged_bleu_is_high_and_equals_that_of_the_samples(run_directory, settings, tmp_path, capsys):
    output_path = tmp_path / "test.out"
    run_command(capsys, "sample", run_directory, f"--input={settings['DATA']}/test.en", f"--output={output_path}")
    references = (settings["DATA"] / "test.de").read_text().splitlines()
    bleu = sacrebleu.corpus_bleu(output_path.read_text().splitlines(), [references]).score
    assert read_metrics(run_directory)[-1]["test/bleu"] == pytest.approx(bleu)
    assert bleu > 90


@pytest.mark.parametrize("flags", [[], ["--top_k=1"]], ids=["beam_search", "sampling"])
def test_sampling_needs_no_data_and_preserves_line_numbers(run_directory, tmp_path, capsys, flags):
    input_path = tmp_path / "input.txt"
    input_path.write_bytes("\ufeffsix one two\r\n\r\nfive four".encode())
    output = run_command(capsys, "sample", run_directory, f"--input={input_path}", "--gin.DATA=deleted", *flags)
    assert output == "sechs eins zwei\n\nfünf vier\n"


@pytest.mark.parametrize("change", [{"BATCH_SIZE": 3}, {"BATCH_SIZE": 32} | MESH])
def test_evaluation_is_independent_of_the_batch_size_and_the_mesh(run_directory, change, capsys):
    scores = run_json_command(capsys, "eval", run_directory, "--split=test", *format_flags(change))
    expected = read_metrics(run_directory)[-1]
    for name in ("test/loss", "test/accuracy", "test/bleu"):
        assert scores[name] == pytest.approx(expected[name], rel=1e-4)


def test_another_test_set_is_scored_without_limits_or_the_runs_data(run_directory, settings, tmp_path, capsys):
    for language in ("en", "de"):
        shutil.copy(settings["DATA"] / f"test.{language}", tmp_path / f"other.{language}")
    flags = format_flags({"DATA": "deleted", "Experiment.eval_examples": 2, "Translation.bleu_sentences": 1})
    scores = run_json_command(capsys, "eval", run_directory, f"--data={tmp_path}", *flags)
    expected = read_metrics(run_directory)[-1]
    for name in ("loss", "accuracy", "bleu"):
        assert scores[f"eval/{name}"] == pytest.approx(expected[f"test/{name}"], rel=1e-4)


def test_a_held_out_sentence_over_the_limit_is_truncated(settings, monkeypatch):
    task = load_config(settings, config="sm3_translation").value.task
    source_batches = []

    def record_sources(model, weights, sources, *args, **kwargs):
        source_batches.append(sources)
        return [[]]

    monkeypatch.setattr(translation, "beam_search", record_sources)
    assert task.translate_texts({}, ["one " * 3000]) == [""]
    (sources,) = source_batches
    assert sources.shape == (1, 2048)
    assert sources[0, -1] == task.data.tokenizer.eos


def test_an_output_never_overwrites_the_run_or_its_data(run_directory, settings, tmp_path, capsys):
    data_path = settings["DATA"] / "test.de"
    link = tmp_path / "link"
    link.symlink_to(data_path)
    for path in (data_path, link, run_directory / "config.gin", run_directory / "artifacts/tokenizer.json"):
        content = path.read_bytes()
        error = run_command(capsys, "sample", run_directory, "--prompt=one", f"--output={path}", expected_status=2)
        assert "part of the run or of its data" in error
        assert path.read_bytes() == content


def test_an_encoder_decoder_is_exported_under_its_own_names(run_directory, tmp_path, capsys):
    run_command(capsys, "export", run_directory, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert sum(tensor.size for tensor in tensors.values()) == read_summary(run_directory)["parameters"]
    assert "encoder/mlp/up" in tensors
    assert (tmp_path / "tokenizer.json").read_text() == (run_directory / "artifacts/tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample"], "Give the text to translate"),
        (["sample", "--prompt=one", "--top_p=2"], "top_p must be"),
        (["sample", "--prompt=one", "--beams=2", "--temperature=1"], "--beams does not apply"),
        (["sample", "--input=missing.txt"], "missing.txt"),
        (["sample", "--prompt=" + "one " * 3000], "limited to 2,048 tokens"),
        (["sample", "--prompt=one", "--length=3000"], "--length is limited"),
        (["sample", "--prompt=one", "--beams=100000"], "over the limit of 128"),
        (["sample", "--prompt=one", f"--count={10**12}"], "--count is limited"),
        (["sample", "--prompt=one", "--output=."], "must name a file"),
        (["eval", "--step=7"], "7"),
        (["eval", "--gin.Transformer.heads=4"], "Transformer.heads: 2 -> 4"),
    ],
)
def test_an_invalid_request_exits_with_a_message(run_directory, arguments, message, capsys):
    assert message in run_command(capsys, *arguments, run_directory, expected_status=2)


def test_a_modified_tokenizer_file_is_rejected(run_directory, tmp_path, capsys):
    directory = shutil.copytree(run_directory, tmp_path / "run")
    path = directory / "artifacts/tokenizer.json"
    path.write_text(path.read_text().replace("eins", "ains"))
    assert "tokenizer.json" in run_command(capsys, "sample", directory, "--prompt=one", expected_status=1)
