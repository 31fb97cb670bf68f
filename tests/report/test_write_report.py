"""`sketchax report`: the runs that it finds, its arguments and its output files."""

import subprocess
import sys
from pathlib import Path

import pytest

from sketchax.cli import main
from sketchax.errors import UserError
from sketchax.report import _tables, write_report
from sketchax.report._reading import read_runs
from tests.support.mock_gcs import MockGcs
from tests.support.report_runs import ReportPage, compare_directory, write_baseline_runs, write_run


def test_finds_each_run_once_and_skips_checkpoints(tmp_path):
    run = write_run(tmp_path / "x", name="run")
    write_run(tmp_path / "y" / "deep", name="run")
    write_run(tmp_path / "checkpoints")
    write_run(run / "checkpoints")
    (tmp_path / "y" / "loop").symlink_to(tmp_path)
    assert [run.name for run in read_runs([tmp_path, run], "eval/loss")] == ["x/run", "y/deep/run"]


@pytest.mark.parametrize("status", ["pending", "crashed", "diverged", "running"])
def test_report_without_a_finished_run(tmp_path, status):
    write_run(tmp_path, rate=0.1, loss=None, status=status)
    write_run(tmp_path, rate=0.3, loss=None, status=status)
    assert f"2 {status}" in write_report([tmp_path], tmp_path)
    assert "No result yet" in ReportPage(tmp_path).text


@pytest.mark.parametrize("name", ["results.csv", "report.html"])
def test_never_overwrites_a_user_file(tmp_path, name):
    write_run(tmp_path)
    (tmp_path / name).write_text("run,status,mine\n")
    with pytest.raises(UserError, match="was not written by"):
        write_report([tmp_path], tmp_path)
    assert [path.read_text() for path in tmp_path.glob("re*")] == ["run,status,mine\n"]


@pytest.mark.usefixtures("without_figures")
def test_output_directory_and_argument_errors(tmp_path, monkeypatch, capsys):
    first = write_run(tmp_path, "SM3")
    second = write_run(tmp_path, "Adam")
    monkeypatch.chdir(tmp_path)
    assert main(["report", first.name]) == main(["report", first.name]) == 0
    assert "SM3: eval/loss 2.0000" in ReportPage(first).text
    assert not (tmp_path / "report.html").exists()
    assert main(["report", first.name, second.name]) == 0
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 3
    (tmp_path / "empty").mkdir()
    for argv, message in ((["nowhere"], "not a directory"), (["empty"], "no runs"), ([".", "--picture=a.gif"], "png")):
        assert main(["report", *argv]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_imports_neither_jax_nor_gin():
    code = "import sys, sketchax.report; assert not {'jax', 'gin'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_reads_and_writes_a_bucket(tmp_path):
    write_run(tmp_path / "sweep", "SM3")
    write_run(tmp_path / "sweep", "Adam", loss=3.0)
    expected = _tables.format_results_csv(compare_directory(tmp_path))
    with MockGcs() as gcs:
        for path in tmp_path.glob("sweep/*/*"):
            gcs.put(str(path.relative_to(tmp_path)), path.read_bytes())
        command = [sys.executable, "-m", "sketchax", "report", "gs://bucket/sweep"]
        subprocess.run(command, env=gcs.environment(tmp_path), cwd=Path(__file__).parents[2], check=True)
    assert gcs.objects["sweep/results.csv"][0].decode() == expected
    assert b"SM3 leads" in gcs.objects["sweep/report.html"][0]


@pytest.mark.usefixtures("without_figures")
def test_unknown_baseline_is_refused_and_the_summary_ignores_a_known_one(tmp_path, capsys):
    write_baseline_runs(tmp_path)
    assert main(["report", str(tmp_path), "--baseline=adan"]) == 2
    assert "'Adam'" in capsys.readouterr().err
    assert main(["report", str(tmp_path), "--baseline=SM3"]) == 0
    assert "Next is Adam, at +0.5000" in ReportPage(tmp_path).text
