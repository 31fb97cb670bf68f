"""Flax Linen models, and the parts from which to build a block of your own."""

from sketchax.models.block import Attention, Block, FeedForward
from sketchax.models.classifiers import MLP, ConvNet
from sketchax.models.layers import Context, Layer
from sketchax.models.transformer import Transformer

__all__ = ["MLP", "Attention", "Block", "Context", "ConvNet", "FeedForward", "Layer", "Transformer"]
