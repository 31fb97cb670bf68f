"""Every shipped config and the docs' examples, run from the built wheel in a directory outside the repository."""

import contextlib
import json
import operator
import re
import shlex
import shutil

import numpy as np
import pytest

from sketchax.utils.platform import override_platform
from tests.support import wheel
from tests.support.commands import MAIN_CONFIG_FLAG, format_flags, read_metrics
from tests.support.paths import ROOT
from tests.support.published_models import write_chat_model
from tests.support.tfrecords import write_tfrecords
from tests.support.trainers import create_trainer

INCOMPLETE_CONFIGS = ("base", "lora")
CONFIGS = sorted(path.stem for path in ROOT.glob("sketchax/configs/*.gin") if path.stem not in INCOMPLETE_CONFIGS)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These commands need a bucket, a cluster or another build of JAX.
SKIPPED_COMMAND = re.compile("gs://|--cluster|--target")

SMALL_RUN = {"STEPS": 3, "BATCH_SIZE": 4, "SEED": 1, "MESH": {"data": 1}, "Experiment.eval_examples": 8}
SMALL_MODEL = {"Transformer.width": 16, "Transformer.layers": 1, "Transformer.heads": 2, "Transformer.mlp_width": 32}
# These change how much data there is, and not the shapes in a training step.
DATA_SETTING_NAMES = ("DATA", "MODEL", "Episodes.steps")


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def find_commands(page):
    """Returns the arguments of each `sketchax` command on `page` that can run here."""
    script = "".join(find_code_blocks(page, "sh"))
    script = script.replace("\\\n", "").replace("python train.py", "sketchax train")
    commands = []
    for line in script.splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["sketchax"] and not SKIPPED_COMMAND.search(line):
            commands.append(words[1:])
    return commands


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=operator.attrgetter("name"))


@pytest.fixture(scope="module")
def small_settings(corpus, tmp_path_factory):
    """The settings that make each config small, by config name."""
    model_directory = write_chat_model(tmp_path_factory.mktemp("published"))
    text = {"DATA": corpus, "Text.sequence_length": 16, "LanguageModel.sample_length": 4}
    episodes = SMALL_MODEL | {"Episodes.steps": 1000}
    settings = dict.fromkeys(CONFIGS, SMALL_MODEL | text) | {
        "adagrad_embeddings": {"DATA": corpus},
        "gpt2_124m": SMALL_MODEL | text | {"Transformer.vocab_size": 256},
        "sm3_finetune_smollm2": text | {"MODEL": model_directory, "Text.sequence_length": 64},
        "sm3_masked_lm": SMALL_MODEL | {"DATA": corpus},
        "sm3_policy": episodes,
        "sm3_time_series": SMALL_MODEL | {"Forecast.origins": 4},
        "sm3_translation": SMALL_MODEL | {"Transformer.encoder_layers": 1, "Translation.bleu_sentences": 4},
        "sm3_world_model": episodes,
        "vsgd_mlp": {},
    }
    return {config: SMALL_RUN | config_settings for config, config_settings in settings.items()}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The content of the wheel."""
    directory = tmp_path_factory.mktemp("wheel")
    site_directory = wheel.install_wheel(directory)
    imported_path = wheel.run_python(site_directory, ["-c", "import sketchax; print(sketchax.__file__)"], directory)
    assert imported_path.startswith(str(site_directory))
    return site_directory


@pytest.fixture(scope="module")
def worker(site_directory):
    with contextlib.closing(wheel.CommandWorker(site_directory)) as worker:
        yield worker


@pytest.fixture(scope="module")
def template_directory(site_directory, small_settings, corpus, tmp_path_factory):
    """The files that the docs assume, including a run from `python -m sketchax train`."""
    directory = tmp_path_factory.mktemp("user")
    shutil.copy(corpus, directory / "corpus.txt")
    shutil.copy(corpus, directory / "other.txt")
    with (directory / "chat.jsonl").open("w") as file:
        for index in range(40):
            messages = [{"role": "user", "content": f"q{index}"}, {"role": "assistant", "content": f"a{index}"}]
            file.write(json.dumps({"messages": messages}) + "\n")
    days = np.arange("2020-01-01", "2021-02-01", dtype="datetime64[D]")
    sales_rows = [f"{day},{index % 7}\n" for index, day in enumerate(days)]
    (directory / "sales.csv").write_text("day,sales\n" + "".join(sales_rows))
    flags = [MAIN_CONFIG_FLAG, *format_flags(small_settings["sm3_transformer"]), "--output_dir=runs/mine"]
    wheel.run_python(site_directory, ["-m", "sketchax", "train", *flags], directory)
    return directory


@pytest.fixture
def user_directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "user")


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS)
def test_config_trains_from_the_wheel(worker, small_settings, tmp_path, config):
    flags = [f"--gin_file=configs/{config}.gin", *format_flags(small_settings[config]), "--output_dir=run"]
    output = worker.run_command(["train", *flags], tmp_path)
    assert re.search(r"Run \w+: .*run", output)  # The command prints where the run is.
    last_metrics = read_metrics(tmp_path / "run")[-1]
    assert last_metrics["step"] == 3
    assert last_metrics["eval/loss"] > 0
    assert not last_metrics["train/skipped"]


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS)
def test_full_size_step_lowers_for_accelerators_without_cpu_workarounds(small_settings, config):
    settings = {name: value for name, value in small_settings[config].items() if name in DATA_SETTING_NAMES}
    trainer = create_trainer(settings | {"MESH": {"data": 1}}, config=config)
    for platform, lowering_platform in (("gpu", "cuda"), ("tpu", "tpu")):
        with override_platform(platform):
            stablehlo = trainer.lower_step(lowering_platform).as_text()
        assert "stablehlo.add" in stablehlo
        assert "stablehlo.case" not in stablehlo
        assert "LayoutConstraint" not in stablehlo


@pytest.mark.slow
@parametrize_pages([page for page in PAGES if find_commands(page)])
def test_documented_commands_succeed(worker, small_settings, user_directory, page):
    output = ""
    for command, *flags in find_commands(page):
        if command == "sweep":
            flags.append("--dry_run")
        elif command == "sample":
            flags.insert(0, "--length=4")
        elif command in ("train", "plan") and (match := re.search(r"configs/(\w+)\.gin", flags[0])):
            flags = format_flags(small_settings[match[1]]) + flags
        output += worker.run_command([command, *flags], user_directory)
    assert output


@pytest.mark.slow
@parametrize_pages([page for page in PAGES if find_code_blocks(page, "python") and page.stem != "extending"])
def test_documented_python_runs(site_directory, user_directory, page):
    """test_extending.py runs the page that is excluded here."""
    write_tfrecords(user_directory / "data/c4/en/2.3.0", {"train": [20]})
    code = "\n".join([*find_code_blocks(page, "python"), "print('finished')"])
    assert wheel.run_python(site_directory, ["-c", code], user_directory).endswith("finished\n")


@parametrize_pages(PAGES)
def test_relative_links_exist(page):
    targets = re.findall(r"\]\(([\w./]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
