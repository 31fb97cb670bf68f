"""A task joins a model to its data, and supplies the loss and the metrics.

`base` has the interface that training uses, and `metrics` is where to add a metric. Sampling, previews and exports are
optional: a task gets one by implementing its protocol in `sampling` or `export`.
"""

from sketchax.tasks._types import Batch, Weights
from sketchax.tasks.base import Task
from sketchax.tasks.classification import Classification
from sketchax.tasks.export import SupportsExport, export_task
from sketchax.tasks.forecast import Forecast
from sketchax.tasks.language_model import LanguageModel
from sketchax.tasks.linen_task import LinenTask
from sketchax.tasks.masked_language_model import MaskedLanguageModel
from sketchax.tasks.metrics import Totals
from sketchax.tasks.policy import Policy
from sketchax.tasks.sampling import SampleRequest, SupportsPreview, SupportsSampling, preview_task, sample_task
from sketchax.tasks.token_task import TokenTask
from sketchax.tasks.translation import Translation
from sketchax.tasks.word_embeddings import WordEmbeddings
from sketchax.tasks.world_model import WorldModel

__all__ = [
    "Batch",
    "Classification",
    "Forecast",
    "LanguageModel",
    "LinenTask",
    "MaskedLanguageModel",
    "Policy",
    "SampleRequest",
    "SupportsExport",
    "SupportsPreview",
    "SupportsSampling",
    "Task",
    "TokenTask",
    "Totals",
    "Translation",
    "Weights",
    "WordEmbeddings",
    "WorldModel",
    "export_task",
    "preview_task",
    "sample_task",
]
