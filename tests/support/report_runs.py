"""Synthetic run directories, and readers of a report's output."""

import base64
import csv
import html.parser
import json
from xml.etree import ElementTree

from sketchax.report import _tables
from sketchax.report._compare import compare_runs
from sketchax.report._reading import read_runs


def write_run(
    root,
    optimizer="SM3",
    rate=0.1,
    seed=0,
    loss=2.0,
    *,
    status=None,
    name=None,
    extra_bindings=(),
    links=(),
    record=(),
    metrics=(),
    state=400,
    data="abc",
    time=4.0,
    swept=(),
    label=None,
    entry="",
    error=None,
    crowded=False,
):
    """Writes a run of 20 steps. With a `status` it is a trial, and a crashed or pending one has only trial.json.

    `links` maps parameters to their macros, `record` overrides keys of run.json, and `metrics` those of the last step.
    """
    directory = root / (name or f"{optimizer}-{rate}-{seed}")
    directory.mkdir(parents=True)
    if status:
        settings = {"overlay": optimizer.lower(), "LEARNING_RATE": rate, "SEED": seed} | dict(swept)
        trial = {"status": status, "settings": settings, "error": error, "variant": label}
        write_record(directory / "trial.json", trial | {"program": optimizer, "entry": entry, "crowded": crowded})
    if status in ("crashed", "pending"):
        return directory

    macro_names = {f"{optimizer}.learning_rate": "LEARNING_RATE", "Experiment.seed": "SEED"} | dict(links)
    lines = [f"LEARNING_RATE = {rate}", f"SEED = {seed}", *(f"{key} = %{macro}" for key, macro in macro_names.items())]
    (directory / "config.gin").write_text("\n".join(lines) + "\n")
    bindings = {
        "Experiment.optimizer": f"@{optimizer}()",
        f"{optimizer}.learning_rate": repr(rate),
        "Experiment.seed": repr(seed),
        "Experiment.task": "@LM()",
        "LM.data": "@Text()",
        "Text.source": "'a.txt'",
        "Text.tokenizer": "None",
    }
    run = {"bindings": bindings | dict(extra_bindings), "optimizer": optimizer, "learning_rate": rate, "seed": seed}
    run |= {"steps": 20, "parameters": 100, "state_bytes": state, "peak_bytes": 900, "data": data}
    write_record(directory / "run.json", run | dict(record))

    final_metrics = {"step": 20, "train/loss": 1.0, "eval/loss": loss} | dict(metrics)
    write_metrics(directory, [{"step": 10, "eval/loss": 5.0}, final_metrics])
    timing = {"step": final_metrics["step"], "train_seconds": time}
    (directory / "timing.jsonl").write_text(json.dumps(timing))
    if status in (None, "done"):
        write_record(directory / "summary.json", final_metrics | timing)
    return directory


def write_record(path, record):
    path.write_text(json.dumps({"format_version": 1} | record))


def write_metrics(directory, records):
    (directory / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def write_baseline_runs(root, tokens=True):
    """Adam ends at 2.0 after 20 steps and 8 s. Muon is at 1.9 by step 10, at half the batch, and takes 6 s in all."""
    for seed in (0, 1):
        for name, early_loss, final_loss, batch_size, time in (
            ("Adam", 3.0, 2.0, 64, 8.0),
            ("Muon", 1.9, 1.5, 32, 6.0),
            ("SM3", 4, 3, 64, 4),
        ):
            directory = write_run(root, name, seed=seed, loss=final_loss + seed / 100, time=time)
            records = [{"step": 10, "eval/loss": early_loss}, {"step": 20, "eval/loss": final_loss + seed / 100}]
            if tokens:
                records = [record | {"tokens": record["step"] * batch_size} for record in records]
            write_metrics(directory, records)


def compare_directory(root, metric="eval/loss"):
    return compare_runs(read_runs([root], metric), metric)


def read_csv_rows(root):
    return list(csv.DictReader(_tables.format_results_csv(compare_directory(root)).splitlines()))


class ReportPage(html.parser.HTMLParser):
    def __init__(self, root):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.figures = []
        self.addresses = []
        self.feed((root / "report.html").read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for key, value in attrs if key in ("src", "href")]
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(dict(attrs)["src"].partition(",")[2]))
            self.figures.append([node.text for node in svg.findall(".//{*}text")])

    def handle_data(self, data):
        self.text += data
