"""Shared by the benchmarks: interleaved timing, and Markdown tables."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax


class Stepper:
    """A compiled step that keeps its own state. Each call runs one step.

    Args:
        step: Called as `step(state, *inputs)`. It returns the next state.
        state: The initial state, which is donated.
        *inputs: The other arguments, which are the same at every step.
        compiled: Whether `step` is already compiled. If False, it is compiled here.
    """

    def __init__(self, step: Callable[..., Any], state: Any, *inputs: Any, compiled: bool = False) -> None:
        start_time = time.perf_counter()
        self.compiled: Any = step
        if not compiled:
            self.compiled = jax.jit(step, donate_argnums=0).lower(state, *inputs).compile()
        self.compile_seconds = time.perf_counter() - start_time
        self._state = state
        self._inputs = inputs

    def __call__(self) -> Any:
        self._state = self.compiled(self._state, *self._inputs)
        return self._state

    @property
    def scratch_bytes(self) -> int:
        """The size of the step's temporary buffers, according to the compiler."""
        analysis: Any = self.compiled.memory_analysis()
        return int(analysis.temp_size_in_bytes)


class Table(NamedTuple):
    """A table that is computed only if the command line selects it."""

    generate_rows: Callable[[], Iterable[Sequence[object]]]
    headers: Sequence[str]


def measure_median_seconds(
    calls: Mapping[str, Callable[[], object]], rounds: int, queued_count: int = 20
) -> dict[str, float]:
    """Times the calls in interleaved rounds, so that drift in the machine's speed affects all of them equally.

    Each timed call follows an untimed call of the same function, so that none pays for freeing another's memory.

    Args:
        calls: The functions to time, by name.
        rounds: The number of measurements of each.
        queued_count: On an accelerator, the number of calls that are queued at once, as in a training loop.

    Returns:
        The median seconds of one call, by name.
    """
    call_count = 1 if jax.default_backend() == "cpu" else queued_count
    measurements: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            jax.block_until_ready(call())
            start_time = time.perf_counter()
            for _ in range(call_count):
                result = call()
            jax.block_until_ready(result)
            measurements[name].append((time.perf_counter() - start_time) / call_count)
    return {name: statistics.median(seconds) for name, seconds in measurements.items()}


def time_call(call: Callable[[], object], rounds: int) -> float:
    """Returns `measure_median_seconds` for a single function."""
    return measure_median_seconds({"call": call}, rounds)["call"]


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints the platform and a Markdown table. Each row is printed as soon as `rows` yields it."""
    print(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print(f"| {' | '.join(headers)} |")
    print("|---" * len(headers) + "|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_tables(description: str, tables: Mapping[str, Table]) -> None:
    """Prints the tables that the command line names, or all of them. `description` is the text of --help."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", default=list(tables), metavar="|".join(tables))
    for name in parser.parse_args().tables:
        generate_rows, headers = tables[name]
        print_table(headers, generate_rows())
