"""The memory, traffic and estimated time of a config's step before it is launched, from the compiler's analysis."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.extend.backend

from sketchax.config.flags import ConfigArgs, get_overlay_file
from sketchax.errors import UserError
from sketchax.planning import estimate, hlo, targets, traffic
from sketchax.planning.memory import USABLE_MEMORY_FRACTION, count_bytes, count_elements, get_peak_bytes
from sketchax.planning.summary import format_plans
from sketchax.step import Trainer
from sketchax.step.sharding import count_mesh_devices
from sketchax.training.experiment import load_experiment
from sketchax.utils.accelerators import Accelerator, find_accelerator

_MAX_SIMULATED_DEVICES = 512  # Each simulated CPU has its own threads.


def create_target_trainer(args: ConfigArgs, target: str | None = None) -> Trainer:
    """Creates a trainer that can compile its programs, but need not be able to run them.

    Args:
        args: The config.
        target: A name such as "h100". With None, it uses this machine, or simulated CPUs if the mesh is larger.

    Returns:
        The trainer.
    """
    experiment = load_experiment(args).value
    device_count = count_mesh_devices(experiment.mesh) if experiment.mesh else 1
    devices = None
    if target:
        devices = targets.get_devices(target, device_count)
        if device_count > len(devices):
            raise UserError(f"MESH {experiment.mesh} needs {device_count} devices, and {target} has {len(devices)}.")
    elif device_count > jax.device_count():
        _simulate_cpu_devices(device_count)
    notes = experiment.task.prepare_for_planning()
    trainer = experiment.create_trainer(devices)
    trainer.notes += notes
    return trainer


def compute_plan(
    args: ConfigArgs, target: str | None = None, hlo_file: Path | None = None, kernel_count: int = 0
) -> dict[str, Any]:
    """Compiles a config's step, and counts the bytes that each device holds, moves and sends.

    Args:
        args: The config.
        target: As for `create_target_trainer`.
        hlo_file: Where to write the compiled step's text.
        kernel_count: How many of the costliest kernels to list.

    Returns:
        The plan. docs/accelerators.md describes its keys.
    """
    trainer = create_target_trainer(args, target)
    state = trainer.abstract_state
    device = trainer.mesh.devices.flat[0]
    hlo_text = trainer.compiled_step.as_text() or ""
    if hlo_file:
        try:
            hlo_file.expanduser().write_text(hlo_text, encoding="utf-8")
        except OSError as error:
            raise UserError(f"Cannot write {hlo_file}: {error.strerror}.") from None
    program = hlo.Program(hlo_text)
    weight_bytes = count_bytes((state.weights, state.average), per_device=True)
    state_bytes = count_bytes(state.slots, per_device=True)
    peak_bytes = get_peak_bytes(trainer.compiled_step)
    card = targets.get_accelerator(target) if target else find_accelerator(device.device_kind)
    update = None
    if device.platform != "cpu":
        opt_params = trainer.train_step.select_traced_params(state.opt_params)
        update = traffic.measure_update(trainer.optimizer, state.weights, state.slots, opt_params)
    return {
        "parameters": count_elements(state.weights),
        "weight_bytes": weight_bytes,
        "state_bytes": state_bytes,
        "scratch_bytes": peak_bytes - weight_bytes - state_bytes,
        "peak_bytes": peak_bytes,
        "devices": trainer.mesh.size,
        "platform": device.platform,
        "device_kind": device.device_kind,
        **compute_fit(peak_bytes, card),
        **_estimate_step(program, card, kernel_count),
        "update_bytes": update.moved_bytes if update else None,
        "least_update_bytes": update.min_bytes if update else None,
        "exchanged_bytes": program.bytes_exchanged(),
        "collectives": len(program.collectives()),
        "data": trainer.task.data.description,
        "notes": trainer.notes,
    }


def compute_fit(peak_bytes: int, card: Accelerator | None) -> dict[str, Any]:
    """Returns a plan's "memory_bytes" and "fits" for `peak_bytes` on `card`. Both are None for an unknown device."""
    if card is None:
        return {"memory_bytes": None, "fits": None}
    return {"memory_bytes": card.memory, "fits": peak_bytes <= USABLE_MEMORY_FRACTION * card.memory}


def create_report(
    args: ConfigArgs,
    overlays: Sequence[str],
    as_json: bool,
    target: str | None = None,
    hlo_file: Path | None = None,
    kernel_count: int = 0,
) -> str:
    """Plans a config, and the same config with other optimizers.

    Args:
        args: The config.
        overlays: The optimizers to compare: names of shipped overlays, or gin files.
        as_json: Whether to return JSON instead of a table.
        target: As for `create_target_trainer`.
        hlo_file: Where to write the text of the config's own step.
        kernel_count: How many of that step's costliest kernels to list.

    Returns:
        The output of `sketchax plan`.
    """
    plan = compute_plan(args, target, hlo_file, kernel_count)
    overlay_files = {name: get_overlay_file(name) for name in overlays}
    alternatives = {}
    for name, overlay_file in overlay_files.items():
        alternatives[name] = compute_plan(dataclasses.replace(args, files=(*args.files, overlay_file)), target)
    if not as_json:
        return format_plans(plan, alternatives)
    if alternatives:
        plan["optimizers"] = alternatives
    return json.dumps(plan, indent=2)


def _simulate_cpu_devices(device_count: int) -> None:
    if device_count > _MAX_SIMULATED_DEVICES:
        raise UserError(
            f"MESH has {device_count:,} devices. For over {_MAX_SIMULATED_DEVICES}, name a card with --target."
        )
    jax.extend.backend.clear_backends()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)


def _estimate_step(program: hlo.Program, card: Accelerator | None, kernel_count: int) -> dict[str, Any]:
    """Returns the step's FLOPs, bytes and estimated time, which are None except on a GPU, and its costliest kernels."""
    if card is None or card.compute_capability is None:
        if kernel_count:
            raise UserError("--kernels needs a known GPU. Add --target=h100, or another card that --help lists.")
        return dict.fromkeys(("estimated_step_seconds", "step_flops", "step_bytes"))
    kernels = program.list_kernels()
    total = estimate.estimate_cost(kernels, card)
    figures: dict[str, Any] = {
        "estimated_step_seconds": total.seconds,
        "step_flops": round(total.flops),
        "step_bytes": round(total.bytes),
    }
    if kernel_count:
        costliest = estimate.list_costliest_kernels(kernels, card)[:kernel_count]
        figures["kernels"] = [{"kernel": description, **dataclasses.asdict(cost)} for description, cost in costliest]
    return figures
