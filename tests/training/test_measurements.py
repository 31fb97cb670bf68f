"""Bits per byte, token counts, throughput, the initial evaluation of a fine-tune, and the profile."""

import json
import math

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer

from sketchax.cli import main
from sketchax.training import throughput
from tests.support.commands import MAIN_CONFIG_FLAG, format_flags, read_metrics, read_summary, run_train_command

pytestmark = pytest.mark.slow

PEAK_FLOPS = 1e12
TOKENS_PER_STEP = 8 * 16


def run_eval_command(capsys, run_directory, *flags):
    """Returns the metrics that `sketchax eval --json` prints."""
    capsys.readouterr()
    assert main(["eval", str(run_directory), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def settings(tiny, tmp_path_factory):
    words = np.random.default_rng(1).choice(["cata", "dogb", "owlé"], 300)
    held_out_path = tmp_path_factory.mktemp("held_out") / "held_out.txt"
    held_out_path.write_text(" ".join(words), encoding="utf-8")
    return tiny | {
        "STEPS": 6,
        "LOG_EVERY": 1,
        "EVAL_EVERY": 3,
        "LanguageModel.sample_length": 0,
        "Text.tokenizer": "@Subwords()",
        "Text.eval_source": held_out_path,
        "Subwords.vocab_size": 300,
    }


@pytest.fixture(scope="module")
def run_directory(settings, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(throughput, "get_peak_flops", lambda _: PEAK_FLOPS)
        assert run_train_command(run_directory, MAIN_CONFIG_FLAG, "--profile=2", settings=settings) == 0
    return run_directory


def test_bits_per_byte_is_the_total_loss_over_the_scored_bytes(run_directory, settings, capsys):
    text = settings["Text.eval_source"].read_text(encoding="utf-8")
    tokenizer = Tokenizer.from_file(str(run_directory / "artifacts/tokenizer.json"))
    ids = tokenizer.encode(text).ids
    first_token_bytes = len(tokenizer.decode(ids[:1]).encode())  # The first token is never a target.
    scored_bytes = len(text.encode()) - first_token_bytes
    assert scored_bytes > 1.5 * len(ids)

    summary = read_summary(run_directory)
    total_bits = summary["eval/loss"] * (len(ids) - 1) / math.log(2)
    assert summary["eval/bits_per_byte"] == pytest.approx(total_bits / scored_bytes)
    assert run_eval_command(capsys, run_directory)["eval/bits_per_byte"] == pytest.approx(total_bits / scored_bytes)


def test_metrics_have_token_counts_and_no_rates(run_directory):
    metrics = read_metrics(run_directory)
    assert [line["tokens"] for line in metrics] == [step * TOKENS_PER_STEP for step in range(1, 7)]
    assert metrics[-1].keys().isdisjoint({"tokens_per_second", "mfu"})


def test_timings_have_the_rates_of_each_interval(run_directory):
    first, second = map(json.loads, (run_directory / "timing.jsonl").read_text().splitlines())
    interval_seconds = second["train_seconds"] - first["train_seconds"]
    assert second["tokens_per_second"] == pytest.approx(3 * TOKENS_PER_STEP / interval_seconds)
    assert "mfu" in second


def test_summary_has_the_rates_of_the_whole_run(run_directory):
    summary = read_summary(run_directory)
    assert summary["tokens_per_second"] == pytest.approx(summary["tokens"] / summary["train_seconds"])
    # This is PaLM's count of FLOPs, without the embedding table.
    embedding_size = 320 * 32
    attention_flops = 12 * 2 * 32 * 16  # 12 × layers × width × sequence length
    flops_per_token = 6 * (summary["parameters"] - embedding_size) + attention_flops
    assert summary["mfu"] == pytest.approx(summary["tokens_per_second"] * flops_per_token / PEAK_FLOPS)


def test_profile_has_the_requested_number_of_steps(run_directory):
    (path,) = run_directory.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    event_names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert event_names.count("train") == 2


@pytest.mark.cpu
def test_fine_tune_is_evaluated_before_its_first_step(run_directory, settings, tmp_path):
    fine_tune_settings = settings | {"Experiment.init_from": run_directory, "STEPS": 1}
    assert run_train_command(tmp_path, MAIN_CONFIG_FLAG, settings=fine_tune_settings) == 0
    metrics = read_metrics(tmp_path)
    summary = read_summary(tmp_path)
    parent_loss = read_summary(run_directory)["eval/loss"]
    assert [line["step"] for line in metrics] == [0, 1]
    assert metrics[0]["eval/loss"] == parent_loss
    assert summary["eval/loss"] != parent_loss
    assert "mfu" not in summary


def test_mixture_has_a_loss_for_each_source(tiny, corpus, tmp_path, capsys):
    numbers_path = tmp_path / "numbers.txt"
    numbers = np.random.default_rng(0).integers(10**6, size=3000)
    numbers_path.write_text(" ".join(map(str, numbers)))
    settings = tiny | {
        "DATA": {str(corpus): 3, str(numbers_path): 1},
        "Experiment.eval_examples": "None",
        "LanguageModel.sample_length": 0,
    }
    run_directory = tmp_path / "run"
    assert run_train_command(run_directory, MAIN_CONFIG_FLAG, settings=settings) == 0

    summary = read_summary(run_directory)
    corpus_loss, numbers_loss = (loss for name, loss in summary.items() if name.startswith("eval/loss/"))
    assert summary["eval/loss"] == pytest.approx((3 * corpus_loss + numbers_loss) / 4)
    numbers_metrics = run_eval_command(capsys, run_directory, *format_flags({"DATA": numbers_path}))
    assert numbers_metrics["eval/loss"] == pytest.approx(numbers_loss)
