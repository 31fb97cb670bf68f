"""The forms of a training step, which trade speed against memory."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from sketchax.planning.estimate import is_network_bound
from sketchax.planning.memory import USABLE_MEMORY_FRACTION, get_max_program_bytes
from sketchax.step.train_step import TrainStep
from sketchax.utils.accelerators import find_accelerator

_REMAT_DESCRIPTIONS = {
    "none": "recomputes nothing",
    "products": "saves the results of matmuls and attention",
    "full": "recomputes each block",
}


class StepForm(NamedTuple):
    """One way to compute the step. All forms give the same result, apart from rounding.

    Attributes:
        remat: The mode that this form gives to a model with `remat='auto'`, or None for any other model.
        train_step: The step.
        notes: What to tell the user if this form is used.
    """

    remat: str | None
    train_step: TrainStep
    notes: tuple[str, ...]


def list_forms(train_step: TrainStep, mesh: Mesh, token_count: int, update_in_backward: bool | None) -> list[StepForm]:
    """Lists the forms that the settings allow.

    Args:
        train_step: The ordinary step of the task as it is configured.
        mesh: The devices.
        token_count: The tokens in a batch.
        update_in_backward: The user's choice, or None to choose.

    Returns:
        The forms, fastest first.
    """
    whole_gradient_reason = train_step.optimizer.whole_gradient_reason
    if not whole_gradient_reason and train_step.microbatches > 1:
        whole_gradient_reason = "gradient accumulation"
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        tasks: dict[Any, Any] = train_step.task.list_remat_variants() or {None: train_step.task}
    # Only the update inside the backward pass gathers each layer's weights ahead of its matmuls.
    gathers_ahead = mesh.shape["fsdp"] > 1 and mesh.devices.flat[0].platform != "cpu"
    may_update_in_backward = not whole_gradient_reason and update_in_backward is not False
    if gathers_ahead and may_update_in_backward and "full" in tasks:
        tokens_per_device = token_count / (mesh.shape["data"] * mesh.shape["fsdp"])
        if is_network_bound(mesh.shape["fsdp"], tokens_per_device):  # The recomputation then overlaps the gather.
            tasks = {"full": tasks["full"]}
    forms = []
    for remat, task in tasks.items():
        if update_in_backward is not None:
            choices = [update_in_backward]
        elif remat == "products" and not gathers_ahead:
            choices = [False] if whole_gradient_reason else [False, True]
        else:
            choices = [task.recomputes_blocks]
        for prefers_backward in choices:
            in_backward = prefers_backward and not whole_gradient_reason
            variant = dataclasses.replace(train_step, task=task, in_backward=in_backward)
            forms.append(StepForm(remat, variant, _list_notes(remat, prefers_backward, whole_gradient_reason)))
    return forms


def describe_rejection(form: StepForm, needed_bytes: float, limit: float, device: Any) -> str:
    """Explains why `remat='auto'` did not choose a form.

    Args:
        form: The rejected form.
        needed_bytes: A lower bound on its peak memory.
        limit: The bytes that a step may take.
        device: One of the mesh's devices.

    Returns:
        A note, which names the setting that would make the form fit if there is one.
    """
    text = f"remat={form.remat!r} needs at least {needed_bytes / 1e9:.1f} GB of the {limit / 1e9:.1f} GB available."
    card = find_accelerator(device.device_kind)
    if device.platform == "gpu" and card and needed_bytes <= get_max_program_bytes(card):
        text += f" XLA_CLIENT_MEM_FRACTION={USABLE_MEMORY_FRACTION} would give JAX more of the card."
    return text


def _list_notes(remat: str | None, prefers_backward: bool, whole_gradient_reason: str | None) -> tuple[str, ...]:
    notes = []
    if remat:
        notes.append(f"remat='auto' chose {remat!r}, which {_REMAT_DESCRIPTIONS[remat]}.")
    if prefers_backward and whole_gradient_reason:
        notes.append(f"Taking the ordinary step, which holds the whole gradient, because of {whole_gradient_reason}.")
    elif prefers_backward:
        notes.append("Updating each block inside the backward pass.")
    return tuple(notes)
