"""Image classification."""

import flax.linen as nn

from sketchax.data import Images
from sketchax.tasks._types import Batch
from sketchax.tasks.linen_task import LinenTask


class Classification(LinenTask):
    """Predicts the class of an image.

    Args:
        model: Any Linen module that maps (images, number of classes) to logits.
        data: The images.
    """

    data: Images

    def __init__(self, model: nn.Module, data: Images) -> None:
        self.model = model
        self.data = data

    def inputs(self, batch: Batch) -> tuple:
        return batch["inputs"], self._get_data_attribute("num_classes")
