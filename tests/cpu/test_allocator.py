"""When the allocator is tuned."""

import pytest

from sketchax.cpu import allocator


@pytest.mark.parametrize(
    ("platforms", "plugin", "expected"), [("", None, True), ("", "jax_plugins", False), ("cpu", "libtpu", True)]
)
def test_allocator_is_tuned_only_when_jax_uses_the_cpu(monkeypatch, platforms, plugin, expected):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(allocator.importlib.util, "find_spec", lambda name: name == plugin)
    assert allocator._should_tune_allocator() == expected
