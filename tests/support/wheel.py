"""Builds the wheel, and runs Sketchax from it instead of from the source tree."""

import contextlib
import io
import multiprocessing
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.paths import ROOT


def install_wheel(directory):
    """Builds the wheel in `directory`, and returns the subdirectory that it is extracted to."""
    source = directory / "source"
    shutil.copytree(ROOT / "sketchax", source / "sketchax", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check", source]
    subprocess.run(command, check=True, capture_output=True)
    site_directory = directory / "site"
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site_directory)
    return site_directory


def run_python(site_directory, arguments, cwd):
    """Runs a new interpreter with `site_directory` on its path, asserts that it succeeds, and returns its stdout."""
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, input="", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


class CommandWorker:
    """One process that runs `sketchax` commands from `site_directory`, so that they share imports and compilations."""

    def __init__(self, site_directory):
        self._site_directory = site_directory
        self._pool = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _replace_source_tree, [site_directory]
        )

    def run_command(self, arguments, cwd):
        """Runs `sketchax` with `arguments` in `cwd`, asserts that it succeeds, and returns its stdout."""
        status, stdout, stderr, module_paths = self._pool.submit(_run_command, arguments, cwd).result()
        assert status == 0, f"sketchax {arguments}\n{stderr}"
        assert [path for path in module_paths if not path.is_relative_to(self._site_directory)] == []
        return stdout

    def close(self):
        self._pool.shutdown()


def _replace_source_tree(site_directory):
    other_entries = [entry for entry in sys.path if Path(entry).resolve() != ROOT.resolve()]
    sys.path[:] = [str(site_directory), *other_entries]
    os.environ["PYTHONPATH"] = str(site_directory)


def _run_command(arguments, cwd):
    """Returns the exit status, stdout, stderr, and the path of each Sketchax module that has been imported."""
    from sketchax.cli import main

    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.chdir(cwd), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main(arguments)
        except SystemExit as error:  # argparse exits on an unknown flag.
            status = error.code
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "sketchax"]
    return status, stdout.getvalue(), stderr.getvalue(), [Path(module.__file__) for module in modules]
