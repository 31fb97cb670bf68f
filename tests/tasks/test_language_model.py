"""Sampling from, fine-tuning and exporting a language model."""

import io
import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

from sketchax.data import Published, Text
from sketchax.models import Transformer
from sketchax.pretrained import Pretrained
from sketchax.tasks import (
    LanguageModel,
    SampleRequest,
    generation,
)
from sketchax.tasks.sampling import replace_control_characters
from tests.support.commands import MAIN_CONFIG_FLAG, format_flags, read_metrics, run_train_command
from tests.support.conversations import write_rows
from tests.support.exports import read_json, write_documents
from tests.support.published_models import (
    CONFIGS,
    GENERATION_CONFIG,
    REFERENCE_PATH,
    create_row,
    write_chat_model,
    write_model,
)
from tests.support.tasks import (
    create_task_weights,
    run_command,
    run_json_command,
    write_short_documents,
)
from tests.support.trainers import load_config

FINE_TUNING_FLAG = "--gin_file=configs/sm3_finetune_smollm2.gin"
LORA_FLAG = "--gin_file=configs/lora.gin"
SMALL_FLAGS = format_flags({"MESH": {"data": 1}, "Transformer.compute_dtype": "float32", "Text.sequence_length": 64})


@pytest.fixture
def model_directory(tmp_path):
    return write_chat_model(tmp_path / "model", num_hidden_layers=1)


@pytest.mark.slow
def test_a_published_model_answers_as_transformers_does(tmp_path, capsys):
    directory = write_chat_model(tmp_path / "model")
    (directory / "generation_config.json").write_text(json.dumps(GENERATION_CONFIG))
    expected = replace_control_characters(read_json(REFERENCE_PATH)["answer"])
    assert run_command(capsys, "sample", directory, "--prompt=the cat", *SMALL_FLAGS) == expected + "\n"
    assert run_command(capsys, "sample", directory, "--prompt=the cat", "--raw", *SMALL_FLAGS).startswith("the cat")
    assert "no data of its own" in run_command(capsys, "eval", directory, expected_status=2)
    output_flag = f"--output={directory}/config.json"
    assert "part of the run" in run_command(capsys, "sample", directory, "--prompt=a", output_flag, expected_status=2)


@pytest.mark.slow
def test_a_tokenizer_may_have_an_added_token_that_the_model_lacks(tmp_path, capsys):
    directory = write_chat_model(tmp_path / "model", vocab_size=265)
    definition = read_json(directory / "tokenizer.json")
    definition["added_tokens"].append(definition["added_tokens"][-1] | {"id": 265, "content": "<pad>"})
    (directory / "tokenizer.json").write_text(json.dumps(definition))
    (directory / "generation_config.json").write_text(json.dumps(GENERATION_CONFIG))
    assert run_command(capsys, "sample", directory, "--prompt=the cat", *SMALL_FLAGS).strip()

    def read_error(command, flag):
        return run_command(capsys, command, directory, flag, *SMALL_FLAGS, expected_status=2)

    assert "table of 265 rows lacks" in read_error("sample", "--prompt=<pad>")
    data_path = write_rows(tmp_path / "chat.jsonl", [create_row("a", "<pad>")])
    assert "chat.jsonl has the token 265" in read_error("eval", f"--data={data_path}")
    write_model(directory, CONFIGS["qwen3"] | {"vocab_size": 260})
    assert "more than the published model has" in read_error("sample", "--prompt=a")


def test_an_interactive_chat_keeps_its_history_until_cleared(model_directory, capsys, monkeypatch):
    histories = []

    def generate_fixed_answer(self, weights, messages, request, rng, on_text):
        histories.append([message["content"] for message in messages])
        for text in ("\ufffd", "é", "é\x1b"):
            on_text(text)
        return "é\x1b!"

    monkeypatch.setattr(LanguageModel, "generate_answer", generate_fixed_answer)
    monkeypatch.setattr("sys.stdin", io.StringIO("b\r\n\n/clear\nc\n"))
    assert run_command(capsys, "sample", model_directory, "--chat", "--system=s", "--prompt=a") == "é\ufffd!\n" * 3
    assert histories == [["s", "a"], ["s", "a", "é\x1b!", "b"], ["s", "c"]]
    assert "nothing to answer" in run_command(capsys, "sample", model_directory, expected_status=2)


@pytest.mark.slow
def test_the_seed_changes_the_adapters_and_not_the_published_weights(model_directory, tmp_path):
    data = Text(write_documents(tmp_path), 64, tokenizer=Published(model_directory))
    task = LanguageModel(Transformer(lora_rank=1), data, pretrained=Pretrained(str(model_directory)))
    abstract = jax.eval_shape(task.init, jax.random.key(0))
    first_mlp = task.load_pretrained_weights(abstract, seed=0)["blocks"]["mlp"]
    second_mlp = task.load_pretrained_weights(abstract, seed=1)["blocks"]["mlp"]
    assert np.array_equal(first_mlp["up"], second_mlp["up"])
    assert not np.array_equal(first_mlp["up_lora_a"], second_mlp["up_lora_a"])


@pytest.mark.slow
def test_a_mixture_has_the_same_metric_keys_from_any_directory(model_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_rows(tmp_path / f"{name}.jsonl", [create_row(f"{name}{n}", "the hat") for n in range(20)])
    settings = {
        "MODEL": model_directory,
        "DATA": {"a.jsonl": 1, "b.jsonl": 1},
        "STEPS": 1,
        "LanguageModel.sample_length": 0,
    }
    assert run_train_command("run", FINE_TUNING_FLAG, *SMALL_FLAGS, settings=settings) == 0
    monkeypatch.chdir(model_directory)
    scores = run_json_command(capsys, "eval", tmp_path / "run")
    assert [key for key in scores if key.startswith("eval/loss/")] == ["eval/loss/a.jsonl", "eval/loss/b.jsonl"]


@pytest.mark.slow
def test_plan_needs_only_the_config(tmp_path, corpus, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen2"] | {"num_hidden_layers": 1}))
    arguments = ["plan", FINE_TUNING_FLAG, f"--gin.MODEL={tmp_path}", f"--gin.DATA={corpus}", *SMALL_FLAGS]
    full_plan = run_json_command(capsys, *arguments)
    lora_plan = run_json_command(capsys, *arguments, LORA_FLAG, "--gin.Transformer.lora_rank=1")
    adapter_size = 2 * (16 + 16) + 2 * (16 + 8) + 3 * (16 + 24)
    assert lora_plan["parameters"] == full_plan["parameters"] + adapter_size
    assert lora_plan["state_bytes"] == 8 * adapter_size


@pytest.mark.slow
@pytest.mark.parametrize("overlay_flags", [[], [LORA_FLAG]], ids=["full", "lora"])
def test_a_fine_tuned_model_and_its_export_give_the_trained_answer(tmp_path, capsys, overlay_flags):
    source = write_chat_model(tmp_path / "model")
    data_path = write_rows(tmp_path / "chat.jsonl", [create_row(f"n{n}", "the hat") for n in range(60)])
    flags = [f"--gin.DATA={data_path}", *SMALL_FLAGS, "--gin.Transformer.weight_dtype=float32"]
    initial_loss = run_json_command(capsys, "eval", source, *flags)["eval/loss"]

    run_directory = tmp_path / "run"
    training_flags = [
        FINE_TUNING_FLAG,
        *overlay_flags,
        *format_flags({"MODEL": source, "LEARNING_RATE": 0.02, "STEPS": 60}),
    ]
    output = run_command(capsys, "train", *training_flags, *flags, f"--output_dir={run_directory}")
    assert "«the hat<|close|>»" in output
    first_record = read_metrics(run_directory)[0]
    assert first_record["step"] == 0
    assert first_record["eval/loss"] == pytest.approx(initial_loss, rel=1e-5)
    final_loss = run_json_command(capsys, "eval", run_directory)["eval/loss"]
    assert final_loss < initial_loss / 2

    export_directory = tmp_path / "export"
    run_command(capsys, "export", run_directory, export_directory)
    exported_loss = run_json_command(capsys, "eval", export_directory, *flags)["eval/loss"]
    assert exported_loss == pytest.approx(final_loss, rel=1e-3)
    assert 264 in read_json(export_directory / "generation_config.json")["eos_token_id"]
    source_table = load_file(source / "model.safetensors")["lm_head.weight"]
    exported_table = load_file(export_directory / "model.safetensors")["lm_head.weight"]
    assert np.array_equal(source_table, exported_table) == bool(overlay_flags)

    data_path.unlink()
    shutil.rmtree(source)
    assert run_command(capsys, "sample", run_directory, "--prompt=n7") == "the hat\n"
    assert run_command(capsys, "sample", export_directory, "--prompt=n7", *SMALL_FLAGS) == "the hat\n"


def test_a_model_of_documents_keeps_bos_and_its_window_after_an_export(corpus, tmp_path, monkeypatch):
    task = load_config(write_short_documents(tmp_path, corpus)).value.task
    directory = tmp_path / "export"
    task.export(create_task_weights(task), directory)
    assert tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json")).encode("hi").ids == [253, *b"hi"]

    calls = []

    def record_call(model, weights, tokens, *args, window, **kwargs):
        calls.append((tokens, window))

    monkeypatch.setattr(generation, "generate", record_call)
    settings = {"MODEL": directory, "DATA": corpus, "MESH": {"data": 1}, "Text.sequence_length": 16}
    fine_tuning_task = load_config(settings, config="sm3_finetune_smollm2").value.task
    fine_tuning_task.sample({}, SampleRequest(prompts=("hi",), length=500))
    ((tokens, window),) = calls
    assert tokens[0, :3].tolist() == [253, *b"hi"]
    assert window == task.data.sequence_length == 128


@pytest.mark.slow
def test_fine_tuning_an_export_starts_from_the_exported_model(tiny, tmp_path, capsys):
    first_run = tmp_path / "first"
    second_run = tmp_path / "second"
    export_directory = tmp_path / "export"
    no_preview = {"LanguageModel.sample_length": 0}
    settings = tiny | no_preview | {"STEPS": 40, "Transformer.layers": 1}
    assert run_train_command(first_run, MAIN_CONFIG_FLAG, settings=settings) == 0
    run_command(capsys, "export", first_run, export_directory)

    settings = {name: tiny[name] for name in ("DATA", "MESH", "Text.sequence_length", "Transformer.compute_dtype")}
    settings |= no_preview | {
        "MODEL": export_directory,
        "STEPS": 1,
        "LEARNING_RATE": 0,
        "Transformer.weight_dtype": "float32",
        "Experiment.eval_examples": 512,
    }
    assert run_train_command(second_run, FINE_TUNING_FLAG, settings=settings) == 0
    expected_loss = read_metrics(first_run)[-1]["eval/loss"]
    assert read_metrics(second_run)[-1]["eval/loss"] == pytest.approx(expected_loss, rel=1e-5)
    shutil.rmtree(export_directory)

    def sample_text(run_directory, seed):
        return run_command(
            capsys, "sample", run_directory, "--prompt=cata", "--length=12", "--top_p=0.9", f"--seed={seed}"
        )

    expected_text = sample_text(first_run, seed=1)
    assert expected_text.startswith("cata")
    assert len(expected_text) == 17
    assert sample_text(second_run, seed=1) == expected_text
    assert sample_text(second_run, seed=2) != expected_text
