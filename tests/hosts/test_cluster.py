"""The flags that connect processes. No test here opens a connection."""

import socket

import jax
import pytest

from sketchax.cli import main


@pytest.fixture
def initialize_calls(monkeypatch):
    """The arguments of each call of `jax.distributed.initialize`, which finds no cluster."""
    calls = []

    def record_call(**options):
        calls.append(options)
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", record_call)
    return calls


def test_only_the_distributed_flag_looks_for_a_cluster(initialize_calls, capsys):
    manual_flags = ["--process_count=2", "--process_index=1"]
    assert main(["train"]) == 2
    assert not initialize_calls
    assert main(["train", "--distributed"]) == 2
    assert "Found no cluster" in capsys.readouterr().err
    assert "cluster_detection_method" not in initialize_calls.pop()
    for address, bind_address in (
        ("localhost:99", "127.0.0.1:99"),
        ("[::1]:99", "[::1]:99"),
        ("node.invalid:99", None),
    ):
        main(["train", f"--coordinator_address={address}", *manual_flags])
        options = initialize_calls.pop()
        assert (options["cluster_detection_method"], options["coordinator_bind_address"]) == (
            "deactivate",
            bind_address,
        )
        assert (options["coordinator_address"], options["process_id"]) == (bind_address or address, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--process_count=2", "together"),
        ("--coordinator_address=localhost --process_count=2 --process_index=0", "HOST:PORT"),
        ("--coordinator_address=localhost:99 --process_count=2 --process_index=2", "from 0 to 1"),
        ("--coordinator_address=localhost:99 --process_count=2 --process_index=1 --distributed", "either"),
        ("--coordinator_address=localhost:{port} --process_count=2 --process_index=0", "Cannot listen on port"),
    ],
)
def test_invalid_flags_are_rejected_before_connecting(initialize_calls, capsys, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert main(["train", *arguments.format(port=server.getsockname()[1]).split()]) == 2
    assert message in capsys.readouterr().err
    assert not initialize_calls
