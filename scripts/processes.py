"""Running Sketchax in other processes, and reading their results."""

import concurrent.futures
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["sketchax.training.run", "orbax.checkpoint", "clu.parameter_overview"])
_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.01

TINY = {"Transformer.width": 32, "Transformer.layers": 1, "Transformer.heads": 2, "Transformer.mlp_width": 64}
TINY_TEXT = TINY | {"Text.sequence_length": 16, "LanguageModel.sample_length": 0}


def format_flags(settings: Mapping[str, object], *configs: str) -> list[str]:
    """Returns the flags that apply `settings` on top of the shipped `configs`, which are named without ".gin"."""
    file_flags = [f"--gin_file=configs/{config}.gin" for config in configs]
    binding_flags = [f"--gin.{name}={value}" for name, value in settings.items()]
    return file_flags + binding_flags


def read_metrics(run_directory: Path) -> list[dict[str, Any]]:
    """Returns the complete lines of the run's metrics.jsonl, which may be absent or still being written."""
    path = run_directory / "metrics.jsonl"
    if not path.exists():
        return []
    complete_lines = path.read_text().split("\n")[:-1]
    return [json.loads(line) for line in complete_lines]


def read_stored_arrays(run_directory: Path, step: int) -> dict[str, bytes]:
    """Returns the bytes of each non-empty array in the checkpoint of `step`, by name."""
    from sketchax.checkpoint import Checkpoints

    checkpoint = Checkpoints(run_directory).verify(step)
    return {name: checkpoint.read(name).tobytes() for name, leaf in checkpoint.leaves.items() if leaf.nbytes}


def call_in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """Returns `function(*arguments)` from a new interpreter, which has its own allocator settings and peak memory."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_sketchax_command(arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> float:
    """Runs `sketchax` with `arguments` in a new interpreter, and returns the elapsed seconds, start-up included."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "sketchax", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return time.perf_counter() - start_time


class Launch:
    """Starts `sketchax train` on the CPU, in one or more processes. Leaving the context kills them.

    The processes start quickly, because they are forked from a server that has done the imports.

    Args:
        commands: The flags of each process. Several processes form one cluster on loopback.
        scratch: The working directory of the processes, which also contains their logs and caches.
        devices: The number of simulated devices in each process.
        optimized: Whether compilation runs LLVM's slow optimization passes.
        heartbeat_seconds: The time after which a process treats a silent peer as dead.
    """

    def __init__(
        self,
        commands: Sequence[Sequence[str]],
        scratch: Path,
        devices: int = 1,
        optimized: bool = False,
        heartbeat_seconds: int = 15,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as server:
            free_port = server.getsockname()[1]
        cluster_flags = [f"--coordinator_address=127.0.0.1:{free_port}", f"--process_count={len(commands)}"]
        self._log_directory = Path(tempfile.mkdtemp(dir=scratch))
        self.processes = []
        for index, command in enumerate(commands):
            argv = list(command)
            if len(commands) > 1:
                argv += [*cluster_flags, f"--process_index={index}"]
            log_path = self._log_directory / str(index)
            log_path.touch()
            arguments = (argv, scratch, log_path, devices, optimized, heartbeat_seconds)
            process = _CONTEXT.Process(target=_run_train_command, args=arguments)
            process.start()
            self.processes.append(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()

    def read_output(self, index: int = 0) -> str:
        """Returns what process `index` has written so far to stdout and stderr, which may end within a character."""
        return (self._log_directory / str(index)).read_text(errors="backslashreplace")

    def send_signal(self, signal_number: int, index: int = 0) -> None:
        """Sends a signal to process `index`, unless it has exited."""
        process = self.processes[index]
        if process.is_alive() and process.pid:
            os.kill(process.pid, signal_number)

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Waits until `condition()` is true, or until every process has exited."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while any(process.is_alive() for process in self.processes) and not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(self.read_output())
            time.sleep(_POLL_SECONDS)

    def wait_for_exit(self) -> list[int | None]:
        """Waits for every process to exit, and returns their exit statuses."""
        with self:
            for process in self.processes:
                process.join(_TIMEOUT_SECONDS)
        return [process.exitcode for process in self.processes]

    def wait_for_success(self) -> Self:
        """Waits for every process to exit, and raises `RuntimeError` unless every exit status is 0."""
        statuses = self.wait_for_exit()
        if any(statuses):
            outputs = [self.read_output(index) for index in range(len(statuses))]
            raise RuntimeError("\n".join([f"Exit statuses {statuses}", *outputs]))
        return self


def _run_train_command(
    argv: Sequence[str], scratch: Path, log_path: Path, devices: int, optimized: bool, heartbeat_seconds: int
) -> None:
    import jax

    from sketchax.cli import main
    from sketchax.hosts import _cluster
    from sketchax.storage import get_cache_directory

    with log_path.open("a") as log_file:
        for descriptor in (1, 2):
            os.dup2(log_file.fileno(), descriptor)
    os.chdir(scratch)
    _cluster.HEARTBEAT_SECONDS = heartbeat_seconds
    os.environ["SKETCHAX_CACHE"] = str(scratch / "cache")
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    # JAX read its environment variables when the server imported it.
    jax.config.update("jax_compilation_cache_dir", str(get_cache_directory("compiled")))
    jax.config.update("jax_compilation_cache_max_size", 2**31)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_disable_most_optimizations", not optimized)
    sys.exit(main(["train", *argv]))
