"""Which source files a config depends on, and which edits change their digests."""

import importlib
import sys
from pathlib import Path

import pytest

from sketchax.config import build, collect_sources
from sketchax.config.flags import ConfigArgs
from sketchax.training import experiment


def run_nothing(value=0):
    return value


@pytest.fixture(autouse=True)
def _in_project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def collect_user_sources(*lines):
    sources = collect_sources(build(ConfigArgs((), lines), run_nothing))
    return {path: file for path, file in sources.items() if path.startswith("user_")}


@pytest.mark.parametrize(
    ("main", "expected"),
    [
        ("import json, numpy", []),
        ("import user_helper", ["user_deep.py", "user_helper.py"]),
        ("def f():\n    from user_helper import x", ["user_deep.py", "user_helper.py"]),
        ("try:\n    import user_absent\nexcept ImportError:\n    pass", []),
        ("from user_pkg import a", ["user_pkg/__init__.py", "user_pkg/a.py", "user_pkg/b.py"]),
        ("def f():\n    import user_pkg.a", ["user_pkg/__init__.py", "user_pkg/a.py", "user_pkg/b.py"]),
        ("def f():\n    from user_namespace.inner import c", ["user_namespace/inner/c.py"]),
        ("import importlib\nimportlib.import_module('user_deep')", ["user_deep.py"]),
        (
            "def f(name):\n    import_module(f'user_pkg.{name}')",
            ["user_pkg/__init__.py", "user_pkg/a.py", "user_pkg/b.py", "user_pkg/invalid.py"],
        ),
        ("def f(name):\n    import_module(name)", ["user_deep.py", "user_helper.py", "user_pkg/__init__.py"]),
    ],
)
def test_imports_are_followed(main, expected):
    write_files({"user_main.py": main, "user_helper.py": "import user_deep, user_main", "user_deep.py": ""})
    write_files({"user_pkg/__init__.py": "", "user_pkg/a.py": "from . import b", "user_pkg/b.py": ""})
    write_files({"user_pkg/invalid.py": "def (", "user_namespace/inner/c.py": ""})
    assert list(collect_user_sources("import user_main")) == sorted(["user_main.py", *expected])


def test_modules_of_an_earlier_config_are_left_out():
    write_files({"user_a.py": "import user_shared", "user_b.py": "import user_shared", "user_shared.py": ""})
    collect_user_sources("import user_a")
    assert list(collect_user_sources("import user_b")) == ["user_b.py", "user_shared.py"]


def test_installed_package_counts_only_if_the_config_imports_a_configurable_from_it(monkeypatch):
    rule = "import gin, user_library\n@gin.register\ndef installed_rule(): pass"
    write_files({"site-packages/user_rules.py": rule, "site-packages/user_library.py": ""})
    monkeypatch.syspath_prepend("site-packages")
    sources = collect_user_sources("import user_rules", "run_nothing.value = @installed_rule()")
    assert list(sources) == ["user_rules.py"]


def test_configurable_registered_from_python_is_found_without_a_gin_import():
    write_files({"user_script.py": "from sketchax.config import register\n@register\ndef scripted_rule(): pass"})
    importlib.import_module("user_script")
    assert list(collect_user_sources("run_nothing.value = @scripted_rule")) == ["user_script.py"]


@pytest.mark.parametrize(
    ("edited", "is_equal"),
    [
        ('\ufeff"""Docs."""\r\ndef f( x ):  # Comment\r\n  "More docs."\r\n  return (x, "a",)\r\n', True),
        ("def f(x):\n    return x, 'b'\n", False),
        ("def f(x=1):\n    return x, 'a'\n", False),
    ],
)
def test_digest_follows_the_imported_code_and_not_its_formatting(edited, is_equal):
    write_files({"user_main.py": "def f(x):\n    return x, 'a'\n"})
    before = collect_user_sources("import user_main")["user_main.py"]
    write_files({"user_main.py": edited})
    assert collect_user_sources("import user_main")["user_main.py"] == before
    importlib.reload(sys.modules["user_main"])
    after = collect_user_sources("import user_main")["user_main.py"]
    assert after.content == edited.encode()
    assert (after.digest == before.digest) == is_equal


def test_source_of_sketchax_is_limited_to_what_the_config_uses():
    paths = set(collect_sources(experiment.load_experiment(ConfigArgs(("configs/sm3_transformer.gin",)))))
    assert {"sketchax/models/block.py", "sketchax/optimizers/sm3.py", "sketchax/step/trainer.py"} <= paths
    assert not {"sketchax/optimizers/soap.py", "sketchax/optimizers/__init__.py", "sketchax/errors.py"} & paths


@pytest.mark.parametrize(
    "main",
    [
        "from sketchax import optimizers\ndef f(): return optimizers.SOAP()",
        "import sketchax.optimizers as so\ndef f(): return so.SOAP()",
        "import sketchax.optimizers\ndef f(): return sketchax.optimizers.SOAP()",
    ],
)
def test_attribute_of_a_sketchax_package_counts_as_an_import(main):
    write_files({"user_main.py": main})
    paths = set(collect_sources(build(ConfigArgs((), ("import user_main",)), run_nothing)))
    assert "sketchax/optimizers/soap.py" in paths
    assert "sketchax/optimizers/vsgd.py" not in paths


def test_source_includes_the_private_packages_and_utilities_that_compute_a_step():
    paths = set(collect_sources(experiment.load_experiment(ConfigArgs(("configs/sm3_transformer.gin",)))))
    directories = {str(Path(path).parent) for path in paths}
    assert {f"sketchax/optimizers/{name}" for name in ("_core", "_backends", "_fused_backward")} <= directories
    assert {"sketchax/data/batching", "sketchax/data/tokenizers"} <= directories
    assert "sketchax/utils/hashing.py" in paths
    assert not {"sketchax/storage", "sketchax/jobs"} & directories
