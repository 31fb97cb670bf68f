"""Small image classifiers."""

from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from sketchax.errors import UserError, check_choice, check_integer

_ACTIVATIONS = {"tanh": nn.tanh, "relu": nn.relu, "gelu": nn.gelu}
_MAX_LAYERS = 2**10
_MAX_HIDDEN_SIZE = 2**20
_MAX_CHANNELS = 2**14


class MLP(nn.Module):
    """Dense layers on the flattened image. With no hidden layer it is softmax regression.

    Attributes:
        hidden: The width of each hidden layer.
        activation: "tanh", "relu" or "gelu".
    """

    hidden: Sequence[int] = (120,)
    activation: str = "tanh"

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, _ACTIVATIONS)
        _check_sizes("hidden", self.hidden, _MAX_HIDDEN_SIZE)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Array, classes: int) -> Array:
        kernel_init = nn.initializers.glorot_uniform()
        activation = _ACTIVATIONS[self.activation]
        x = x.reshape(len(x), -1)
        for index, width in enumerate(self.hidden):
            x = nn.Dense(width, kernel_init=kernel_init, name=f"hidden{index}")(x)
            x = activation(x)
        return nn.Dense(classes, kernel_init=kernel_init, name="output")(x)


class ConvNet(nn.Module):
    """3 × 3 convolutions of stride 2 with ReLU, then an MLP.

    Attributes:
        channels: The output channels of each convolution.
        hidden: The width of each hidden layer of the MLP.
    """

    channels: Sequence[int] = (16, 32)
    hidden: Sequence[int] = (64,)

    def __post_init__(self) -> None:
        _check_sizes("channels", self.channels, _MAX_CHANNELS)
        _check_sizes("hidden", self.hidden, _MAX_HIDDEN_SIZE)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Array, classes: int) -> Array:
        for index, channel_count in enumerate(self.channels):
            x = nn.Conv(channel_count, (3, 3), strides=2, name=f"conv{index}")(x)
            x = nn.relu(x)
        return MLP(self.hidden, "relu", name="mlp")(x, classes)


def _check_sizes(name: str, sizes: Sequence[int], max_size: int) -> None:
    """Raises a `UserError` unless `sizes` is a list of integers from 1 to `max_size`."""
    if not isinstance(sizes, Sequence):
        raise UserError(f"{name} must be a list of sizes, such as [{sizes!r}].")
    check_integer(f"The length of {name}", len(sizes), 0, _MAX_LAYERS)
    for size in sizes:
        check_integer(f"Each size in {name}", size, 1, max_size)
