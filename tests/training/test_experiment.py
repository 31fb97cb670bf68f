"""Invalid configs are reported before anything is written."""

import pytest

from sketchax.cli import main
from tests.support.commands import MAIN_CONFIG_FLAG, format_flags, run_train_command


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"STPES": 5}, "STEPS"),
        ({"Adam.momentum": 0.5}, "never"),
        ({"SM3.momentum_dtyp": "int8"}, "--gin.SM3.momentum_dtyp"),
        ({"STEPS": 0}, "STEPS must be an integer of at least 1"),
        ({"MESH": {"fdsp": 2}}, "Did you mean 'fsdp'"),
        ({"MESH": {"data": 64}}, "needs 64 devices"),
        ({"MESH": {"data": 8}, "BATCH_SIZE": 4}, "must be a multiple of 8"),
        ({"Experiment.groups": {"embeding": None}}, "Did you mean 'embedding'"),
        ({"Experiment.schedules": "{'momentun': @Schedule()}"}, "Did you mean 'momentum'"),
        ({"DATA": "missing.txt"}, "missing.txt"),
    ],
)
def test_invalid_config_stops_the_run_before_it_writes(tiny, tmp_path, capsys, change, message):
    assert run_train_command(tmp_path / "run", MAIN_CONFIG_FLAG, settings=tiny | change) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["train", "plan"])
@pytest.mark.parametrize(
    ("config", "change"),
    [
        ("sm3_transformer", {"BATCH_SIZE": 10**9}),
        ("sm3_transformer", {"BATCH_SIZE": 2**24}),
        ("sm3_transformer", {"Transformer.width": 10**7}),
        ("sm3_transformer", {"Transformer.layers": 10**6}),
        ("sm3_transformer", {"Transformer.vocab_size": 10**9}),
        ("sm3_transformer", {"Text.sequence_length": 10**8}),
        ("sm3_transformer", {"MESH": {"data": 10**6}}),
        ("sm3_transformer", {"Experiment.microbatches": 10**9}),
        ("sm3_translation", {"Pairs.sequence_length": 10**8}),
        ("sm3_time_series", {"Forecast.horizon": 10**8}),
        ("sm3_time_series", {"Forecast.context": 10**8}),
        ("sm3_world_model", {"Episodes.steps": 10**10}),
        ("adagrad_embeddings", {"WordEmbeddings.width": 10**7}),
        ("vsgd_mlp", {"MLP.hidden": [10**9]}),
    ],
)
def test_size_over_its_limit_is_rejected(corpus, tmp_path, monkeypatch, capsys, command, config, change):
    monkeypatch.chdir(tmp_path)
    data = {"DATA": corpus} if config == "sm3_transformer" else {}
    assert main([command, f"--gin_file=configs/{config}.gin", *format_flags(data | change)]) == 2
    assert "limit" in capsys.readouterr().err
