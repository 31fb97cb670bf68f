"""Whether a config may continue the run in a directory."""

from collections.abc import Mapping
from typing import NamedTuple

from etils import epath

from sketchax.config import BuiltConfig
from sketchax.data.sources.listing import RUN_FILES
from sketchax.errors import UserError
from sketchax.migrations.runs_defaults import upgrade_bindings
from sketchax.storage import list_directory
from sketchax.training import bindings, run_files
from sketchax.training.bindings import Change, find_reachable_bindings, uses_default_corpus
from sketchax.training.experiment import Experiment


class RunIdentity(NamedTuple):
    """The bindings and the data's fingerprint that a run recorded."""

    bindings: dict[str, str]
    data_fingerprint: str


def find_unsaved_run(directory: epath.Path, config_text: str) -> RunIdentity | None:
    """Checks that a run may start from step 0 in a directory with no checkpoint.

    Args:
        directory: The output directory.
        config_text: The config.gin that the run will write.

    Returns:
        The identity of a run that started there and saved no checkpoint, or None if no run has started.

    Raises:
        UserError: The run would overwrite a file that no run wrote, or the results of a finished run.
    """
    existing_files = [name for name in list_directory(directory) if name in RUN_FILES]
    if not existing_files:
        return None
    if existing_files == ["config.gin"] and run_files.has_content(directory / "config.gin", config_text):
        return None
    record = run_files.read_json_object(directory / "run.json", {"format_version", "bindings", "data"})
    if not record:
        raise UserError(
            f"{directory} holds no run, and a run would overwrite its {existing_files[0]}. Use another --output_dir."
        )
    if "summary.json" in existing_files:
        raise UserError(f"{directory} holds a finished run whose checkpoints are gone. Use another --output_dir.")
    return RunIdentity(record["bindings"], record["data"])


def check_config_changes(
    built: BuiltConfig[Experiment], directory: epath.Path, stored_bindings: Mapping[str, str], step: int | None
) -> list[Change]:
    """Compares a config with that of the run which it continues.

    Args:
        built: The config.
        directory: The run directory, for messages.
        stored_bindings: The bindings that the run recorded.
        step: The step of its latest checkpoint, if it has one.

    Returns:
        The differences.

    Raises:
        UserError: A binding may not change, or no remaining step would use its new value.
    """
    experiment = built.value
    stored_bindings = upgrade_bindings(stored_bindings, built.bindings, built.defaults)
    unset = dict.fromkeys(stored_bindings | built.bindings, bindings.UNSET)
    old = unset | stored_bindings
    new = unset | built.bindings
    allowed = bindings.find_optimizer_bindings(built.bindings, experiment.opt_param_names)
    if forbidden := bindings.describe_forbidden_changes(old, new, allowed):
        raise UserError(
            f"{directory} holds a run that differs in {forbidden}. Use its config.gin, or another --output_dir."
        )
    changes = bindings.find_changes(old, new)
    if step == experiment.steps and old["Experiment.steps"] == new["Experiment.steps"]:
        # The run's scores would be recorded under settings that no step has used.
        training_names = bindings.find_training_bindings(built.bindings)
        unused = [bindings.describe_change(change) for change in changes if change["name"] in training_names]
        if unused:
            raise UserError(
                f"{directory} has completed all {step} steps, so no step would use {'; '.join(unused)}. "
                "Raise STEPS, or use another --output_dir."
            )
    return changes


def check_same_data(stored: RunIdentity, data_fingerprint: str, directory: epath.Path) -> None:
    """Raises a `UserError` unless the `stored` run in `directory` trained on the data with `data_fingerprint`."""
    if stored.data_fingerprint != data_fingerprint:
        raise UserError(
            f"{directory} holds a run that differs in the content of the data, or in how it is split. Use another "
            "--output_dir; there, Experiment.init_from can start from this run's weights."
            + get_default_corpus_advice(stored.bindings)
        )


def check_same_model(stored_bindings: Mapping[str, str], built: BuiltConfig[Experiment], directory: epath.Path) -> None:
    """Checks that a new run can start from the weights of another.

    Args:
        stored_bindings: The bindings of the other run.
        built: The new run's config.
        directory: The other run's directory, for the message.

    Raises:
        UserError: The model or the tokenizer differs.
    """
    names = find_reachable_bindings(stored_bindings, {name for name in stored_bindings if name.endswith(".model")})
    names |= {name for name in stored_bindings if name.endswith(".tokenizer")}
    model_bindings = {name: stored_bindings[name] for name in names}
    if forbidden := bindings.describe_forbidden_changes(model_bindings, built.bindings):
        raise UserError(f"Cannot start from {directory}, which differs in {forbidden}.")


def get_default_corpus_advice(stored_bindings: Mapping[str, str]) -> str:
    """Returns a sentence on how to restore the default corpus under another Python, or "" for a run on other data."""
    if not uses_default_corpus(stored_bindings):
        return ""
    return " If it began under another Python, set SKETCHAX_STDLIB to that one's library, such as /usr/lib/python3.11."
