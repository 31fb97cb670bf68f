"""The base install is enough to train, and a missing extra names its install command."""

import functools
import importlib.metadata
import itertools
import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sketchax.utils import extras
from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUN_WITHOUT_MODULES = """
import importlib.machinery

find_spec = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *args: None if name in {modules} else find_spec(name, *args)
from sketchax.cli import main

print([main(argv) for argv in {commands}])
"""


@functools.cache
def list_direct_requirements(distribution, extra):
    """Returns the requirements of an installed distribution that apply with `extra`, which may be empty."""
    if distribution == "sketchax":
        texts = PROJECT["optional-dependencies"].get(extra, [])
    else:
        texts = importlib.metadata.requires(distribution) or []
    return parse_requirements(texts, extra)


def parse_requirements(texts, extra=""):
    requirements = map(Requirement, texts)
    return [item for item in requirements if item.marker is None or item.marker.evaluate({"extra": extra})]


def resolve_distributions(texts):
    """Returns the distributions that pip would install for these requirements, by the installed ones' metadata."""
    visited = set()
    pending = parse_requirements(texts)
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in visited:
                visited.add((name, extra))
                pending += list_direct_requirements(name, extra)
    return {name for name, _ in visited} - {"sketchax"}


def resolve_extra(extra):
    return resolve_distributions([f"sketchax[{extra}]"])


@pytest.fixture(scope="module")
def distributions_by_module():
    distributions = importlib.metadata.packages_distributions()
    return {module: set(map(canonicalize_name, names)) for module, names in distributions.items()}


def test_base_install_adds_three_distributions_to_the_six_libraries():
    libraries = resolve_distributions(["jax", "flax", "gin-config", "tensorflow-datasets", "orbax-checkpoint", "clu"])
    additions = resolve_distributions(PROJECT["dependencies"]) - libraries
    assert additions <= {"filelock", "importlib-resources", "tensorboardx"}


def test_only_jax_may_have_an_upper_bound():
    requirements = [
        requirement for requirement in map(Requirement, PROJECT["dependencies"]) if requirement.name != "jax"
    ]
    assert {bound.operator for requirement in requirements for bound in requirement.specifier} == {">="}


def test_each_extra_installs_its_modules(distributions_by_module):
    all_distributions = resolve_extra("all")
    for extra, modules in extras.EXTRAS.items():
        installed = resolve_extra(extra)
        assert installed <= all_distributions
        for module in modules:
            assert distributions_by_module[module] & installed, (extra, module)


def test_each_optional_import_suggests_an_extra_that_installs_it(distributions_by_module):
    source = "".join(path.read_text() for path in (ROOT / "sketchax").rglob("*.py"))
    calls = set(re.findall(r'extras\.import_optional\("(\w+)[\w.]*"(?:, (?:extra=)?"(\w+)")?', source))
    assert calls
    for module, extra in calls:
        if extra:
            assert distributions_by_module[module] & resolve_extra(extra)
        else:
            assert module in itertools.chain(*extras.EXTRAS.values())


def test_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(extras.MissingExtraError, match=re.escape("pip install '.[sweep]'")):
        extras.import_optional("optuna")


def test_broken_package_raises_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken_extra.py").write_text("import its_absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="its_absent_dependency"):
        extras.import_optional("broken_extra")


@pytest.mark.slow
def test_training_needs_no_extra_and_every_other_command_names_one(distributions_by_module, tiny, tmp_path):
    base_distributions = resolve_distributions(PROJECT["dependencies"]) | {"sketchax"}
    optional_modules = {module for module, names in distributions_by_module.items() if not names & base_distributions}
    settings = tiny | {"Transformer.layers": 1, "STEPS": 2}
    flags = ["--gin_file=configs/sm3_transformer.gin", *(f"--gin.{name}={value}" for name, value in settings.items())]
    base_commands = [["train", *flags, "--output_dir=run"], ["eval", "run"], ["sample", "run"], ["inspect", "run"]]
    commands_by_extra = {
        "report": ["report", "run"],
        "sweep": ["sweep", *flags, "--seeds=2"],
        "wandb": ["train", *flags, "--wandb_project=p"],
        "tokenizers": ["train", *flags, "--gin.Text.tokenizer=@Subwords()"],
        "pretrained": ["train", "--gin_file=configs/sm3_finetune_smollm2.gin", f"--gin.DATA={tiny['DATA']}"],
        "translation": ["train", "--gin_file=configs/sm3_translation.gin"],
        "rl": ["train", "--gin_file=configs/sm3_policy.gin"],
    }
    code = RUN_WITHOUT_MODULES.format(modules=optional_modules, commands=[*base_commands, *commands_by_extra.values()])
    environment = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # Compiling takes most of the time.
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    expected_statuses = [0] * len(base_commands) + [2] * len(commands_by_extra)
    assert result.stdout.endswith(f"{expected_statuses}\n"), result.stderr
    suggested_extras = re.findall(r"pip install '\.\[(\w+)\]'", result.stderr)
    for suggested, expected in zip(suggested_extras, commands_by_extra, strict=True):
        # Translation's data first imports a package of a smaller extra.
        assert resolve_extra(suggested) <= resolve_extra(expected)
