"""Tasks around a user's own Linen module, or a changed Transformer."""

import dataclasses
import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import unflatten_dict
from safetensors.numpy import load_file

from sketchax.cli import main
from sketchax.config import register
from sketchax.data import Images, Text, WordPairs
from sketchax.errors import UserError
from sketchax.models import Block, Transformer, linen
from sketchax.models.decoding import generate
from sketchax.step.gradients import compute_gradient, compute_loss_scale, look_up_tables
from sketchax.tasks import Classification, LanguageModel, WordEmbeddings
from sketchax.utils.trees import named_leaves
from tests.support.commands import MAIN_CONFIG_FLAG, read_metrics, run_train_command
from tests.support.trainers import MESH, assert_same_training, create_trainer
from tests.support.weights import create_random_arrays

KEY = jax.random.key(0)
SIZES = {"width": 16, "layers": 2, "heads": 2, "mlp_width": 16, "compute_dtype": "float32"}


class GPTLayer(nn.Module):
    deterministic: bool

    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
        init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", "mlp"))
        y = nn.Dense(16, kernel_init=init)(x)
        return x + nn.Dropout(0.1, deterministic=self.deterministic)(y), None


@register
class GPT(nn.Module):
    """Its learned positions need rows of exactly 16 tokens."""

    vocab_size: int = 8
    causal: bool = True
    separates_segments: bool = True
    scan_axis: int = 0

    @nn.compact
    def __call__(self, tokens, segments, train):
        x = nn.Embed(self.vocab_size, 16)(tokens) + self.param("positions", nn.initializers.normal(), (16, 16))
        segments = segments * self.separates_segments
        mask = nn.make_attention_mask(segments, segments, jnp.equal)
        if self.causal:
            mask *= nn.make_causal_mask(tokens)
        tower = nn.scan(
            nn.remat(GPTLayer, prevent_cse=False),
            variable_axes={"params": self.scan_axis},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=3,
            metadata_params={nn.PARTITION_NAME: None},
        )
        x, _ = tower(not train, name="tower")(x, mask)
        return nn.Dense(self.vocab_size)(x)


class Bigram(nn.Module):
    logit_count: int = 256
    collection: str = "intermediates"

    @nn.compact
    def __call__(self, tokens):
        self.sow(self.collection, "balance", 1.0)
        return nn.Embed(256, self.logit_count)(tokens)


@register
class OwnMeshAxes(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        init = nn.with_partitioning(nn.initializers.zeros, ("model", None))
        return nn.Embed(256, 256, embedding_init=init)(tokens)


@register
class BatchNormClassifier(nn.Module):
    @nn.compact
    def __call__(self, x, classes, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x.reshape(len(x), -1))
        return nn.Dense(classes)(x)


class PenaltyBlock(Block):
    @nn.compact
    def __call__(self, x, context):
        penalty = self.weight("penalty", nn.initializers.ones, (), ())
        self.sow("losses", "square", penalty**2)
        self.sow("metrics", "depth", context.layer)
        return x


class ScaleBlock(Block):
    @nn.compact
    def __call__(self, x, context):
        return x * self.weight("scale", nn.initializers.ones, (), ())


class CappedLogits(Transformer):
    def logits(self, x):
        return jnp.tanh(super().logits(x))


class DoubledLogits(Transformer):
    def __call__(self, tokens, **inputs):
        return 2 * super().__call__(tokens, **inputs)


@pytest.fixture(scope="module")
def plain_text(corpus):
    return Text(corpus, sequence_length=16)


@pytest.fixture(scope="module")
def packed_documents(corpus, tmp_path_factory):
    lines = corpus.read_text().splitlines()[:400]
    records = [json.dumps({"text": line[: 3 + index % 31]}) + "\n" for index, line in enumerate(lines)]
    path = tmp_path_factory.mktemp("documents") / "documents.jsonl"
    path.write_text("".join(records))
    return Text(path, sequence_length=16)


@pytest.fixture(scope="module")
def gpt_settings(tiny):
    settings = {name: value for name, value in tiny.items() if not name.startswith("Transformer.")}
    return settings | {"LanguageModel.model": "@GPT()"}


def create_task_weights(task, scale=0.3):
    """Returns random weights, without compiling the initializers."""
    return create_random_arrays(jax.eval_shape(task.init, KEY), scale)


def evaluate_batch(task, weights, batch=None):
    batch = batch or next(task.data.train_batches(4, 0))
    return jax.jit(lambda weights: task.compute_totals(look_up_tables(task, weights, batch), batch, None))(weights)


def test_stacked_weights_axes_and_remat_are_inferred(plain_text):
    task = LanguageModel(GPT(), plain_text)
    shapes = named_leaves(jax.eval_shape(task.init, KEY))
    assert set(task.stacked) == {name for name in shapes if name.startswith("tower/")}
    assert task.recomputes_blocks
    assert task.weight_axes == {"tower/Dense_0/kernel": (None, "width", "hidden")}
    assert shapes["Dense_0/kernel"].shape == (16, 256)
    task = LanguageModel(Bigram(), plain_text)
    assert (task.stacked, task.statistics, task.recomputes_blocks) == ((), (), False)


def test_module_may_name_axes_that_the_mesh_lacks(gpt_settings):
    trainer = create_trainer(gpt_settings | MESH | {"LanguageModel.model": "@OwnMeshAxes()"})
    table = trainer.init(0).weights["Embed_0"]["embedding"]
    assert table.sharding.shard_shape((256, 256)) == (128, 256)
    assert trainer.lower_step().as_text()


def test_transformer_inside_a_module_keeps_its_stacks_and_axes(plain_text):
    class Wrapper(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return Transformer(**SIZES, name="inner")(tokens)

    task = LanguageModel(Wrapper(), plain_text)
    assert "inner/blocks/mlp/norm" in task.stacked
    assert "inner/embedding" not in task.stacked
    assert task.weight_axes["inner/blocks/attention/out"] == (None, "heads", "width")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("experts", "embed", "mlp"), ("hidden", "width", None)),
        ((None, "model"), (None, "hidden")),
        (("vocab", ("fsdp", "sequence")), ("vocab", "width")),
        (("kv", "other"), (None, None)),
    ],
)
def test_normalized_axes_use_each_mesh_axis_once(names, expected):
    assert linen.normalize_axes(names) == expected


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Bigram(logit_count=100), r"logits of shape \(4, 16, 256\)"),
        (Bigram(collection="aux_loss"), "sows into 'aux_loss'"),
        (GPT(scan_axis=1), "first axis"),
    ],
)
def test_module_that_would_train_incorrectly_is_rejected(plain_text, model, message):
    task = LanguageModel(model, plain_text)
    with pytest.raises(UserError, match=message):
        assert task.stacked == ()
        evaluate_batch(task, create_task_weights(task))


def test_packed_documents_need_a_segments_argument_or_an_opt_out(packed_documents):
    task = LanguageModel(Bigram(), packed_documents)
    opted_out = LanguageModel(Bigram(), packed_documents, separate_documents=False)
    with pytest.raises(UserError, match="would attend across"):
        evaluate_batch(task, create_task_weights(task))
    assert evaluate_batch(opted_out, create_task_weights(opted_out)).count > 0


@pytest.mark.slow
def test_module_that_attends_to_its_targets_or_another_document_is_rejected(packed_documents):
    task = LanguageModel(GPT(), packed_documents)
    weights = create_task_weights(task)
    task.check_model(weights)
    for model, message in ((GPT(causal=False), "not causal"), (GPT(separates_segments=False), "packed document")):
        with pytest.raises(UserError, match=message):
            LanguageModel(model, packed_documents).check_model(weights)


@pytest.mark.slow
def test_sharded_update_in_backward_equals_the_ordinary_step(gpt_settings):
    ordinary = create_trainer(gpt_settings | {"Experiment.update_in_backward": False}, "momentum")
    sharded = create_trainer(gpt_settings | MESH, "momentum")
    assert sharded.train_step.in_backward
    assert sharded.weight_shardings["tower"]["Dense_0"]["kernel"].shard_shape((3, 16, 16)) == (3, 8, 8)
    assert_same_training(ordinary, sharded)


@pytest.mark.slow
def test_module_is_trained_sampled_and_exported(gpt_settings, tmp_path, capsys):
    run_directory = tmp_path / "run"
    assert run_train_command(run_directory, MAIN_CONFIG_FLAG, settings=gpt_settings | {"STEPS": 30}) == 0
    assert read_metrics(run_directory)[-1]["eval/loss"] < 4
    capsys.readouterr()
    assert main(["sample", str(run_directory), "--prompt=cat", "--temperature=0", "--length=6"]) == 0
    sample = capsys.readouterr().out
    assert main(["export", str(run_directory), str(tmp_path / "out")]) == 0
    variables = {"params": unflatten_dict(load_file(tmp_path / "out/model.safetensors"), sep="/")}
    compute_logits = jax.jit(lambda row: GPT(256).apply(variables, row, row * 0, False))
    row = np.zeros((1, 16), np.int32)
    row[0, :3] = list(b"cat")
    for index in range(3, 9):
        row[0, index] = np.asarray(compute_logits(row))[0, index - 1].argmax()
    assert sample == bytes(row[0, :9].tolist()).decode() + "\n"


def test_full_window_slides_without_a_cache(plain_text):
    task = LanguageModel(Bigram(), plain_text)
    weights = create_task_weights(task)
    tokens = np.ones((2, 12), int)
    filled = generate(task.model, weights, tokens, np.arange(12) > 0, lambda logits, _: logits.argmax(-1), window=4)
    successors = np.asarray(weights["Embed_0"]["embedding"]).argmax(-1)
    np.testing.assert_array_equal(filled[:, 1:], successors[filled[:, :-1]])


@pytest.mark.slow
def test_classification_updates_batch_statistics_and_evaluates_with_them():
    settings = {"Classification.model": "@BatchNormClassifier()", "MESH": {"data": 1}, "BATCH_SIZE": 8}
    trainer = create_trainer(settings | {"Adam.weight_decay": 0.5}, "adam", "vsgd_mlp")
    state = trainer.init(0)
    batches = trainer.iterate_batches(0)
    expected_mean = 0
    for _ in range(3):
        batch = next(batches)
        state, _ = trainer.step(state, batch)
        expected_mean = (expected_mean + batch["inputs"].mean(0).ravel()) / 2
    params = dict(state.weights)
    statistics = params.pop("statistics")
    np.testing.assert_allclose(statistics["batch_stats"]["BatchNorm_0"]["mean"], expected_mean, atol=1e-6)
    variables = {"params": params, **statistics}
    expected = jax.jit(lambda x: BatchNormClassifier().apply(variables, x, 10, False))(batch["inputs"])
    np.testing.assert_allclose(jax.jit(trainer.task.outputs)(state.weights, batch, None), expected, atol=1e-5)


def test_module_with_no_evaluation_mode_is_rejected():
    class AlwaysTraining(nn.Module):
        @nn.compact
        def __call__(self, x, classes):
            return BatchNormClassifier()(x, classes, True)

    task = Classification(AlwaysTraining(), Images())
    with pytest.raises(UserError, match="`train` argument"):
        evaluate_batch(task, create_task_weights(task))


@pytest.mark.parametrize("kind", ["chunked", "one chunk", "module", "images", "words"])
def test_model_of_zeros_has_zero_accuracy(plain_text, corpus, kind):
    factories = {
        "chunked": lambda: LanguageModel(Transformer(**SIZES, loss_chunk=50), plain_text),
        "one chunk": lambda: LanguageModel(Transformer(**SIZES), plain_text),
        "module": lambda: LanguageModel(Bigram(), plain_text),
        "images": lambda: Classification(BatchNormClassifier(), Images()),
        "words": lambda: WordEmbeddings(WordPairs(corpus)),
    }
    task = factories[kind]()
    totals = evaluate_batch(task, create_task_weights(task, 0), next(task.data.eval_batches(32, 32)))
    assert totals.correct == 0
    assert totals.count > 0


@pytest.mark.parametrize("options", [{}, {"remat": "full"}, {"layers": 9}])
def test_sown_losses_have_a_gradient_but_are_not_in_the_reported_loss(plain_text, options):
    task = LanguageModel(Transformer(**SIZES | options, block=PenaltyBlock), plain_text)
    layer_count = task.model.layers
    weights = create_task_weights(task)
    weights["blocks"]["penalty"] = np.ones(layer_count, np.float32)
    batch = next(plain_text.train_batches(4, 0))

    @jax.jit
    def compute_results(weights):
        grads, (totals, _) = compute_gradient(task, (), compute_loss_scale(batch), weights, batch, KEY)
        logits = task.model.apply({"params": weights}, batch["inputs"])
        expected_loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()
        return grads, totals.compute(), expected_loss

    grads, scores, expected_loss = compute_results(weights)
    scores = {name: float(value) for name, value in scores.items() if name != "accuracy"}
    expected = {"loss": float(expected_loss), "square": layer_count, "depth": (layer_count - 1) / 2}
    assert scores == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(grads["blocks"]["penalty"], np.full(layer_count, 2), rtol=1e-5)


@pytest.mark.parametrize(
    ("model_class", "loss_chunk"),
    [(Transformer, 100), (Transformer, None), (CappedLogits, 100), (DoubledLogits, 100)],
)
def test_loss_and_z_loss_are_those_of_the_models_own_logits(plain_text, model_class, loss_chunk):
    task = LanguageModel(model_class(**SIZES, block=ScaleBlock, z_loss=0.1, loss_chunk=loss_chunk), plain_text)
    batch = next(plain_text.train_batches(4, 0))

    def compute_reference(weights):
        logits = task.model.apply({"params": weights}, batch["inputs"])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()
        return loss + 0.1 * (jax.nn.logsumexp(logits, -1) ** 2).mean(), loss

    @jax.jit
    def compute_both(weights):
        grads, (totals, _) = compute_gradient(task, (), 1 / 64, weights, batch, KEY)
        return (grads, totals.compute()["loss"]), jax.grad(compute_reference, has_aux=True)(weights)

    (grads, loss), (expected_grads, expected_loss) = compute_both(create_task_weights(task))
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-5), grads, expected_grads
    )


def test_task_adds_metrics_in_training_and_evaluation(plain_text):
    batch = next(plain_text.train_batches(4, 0))
    space_fraction = (batch["targets"] == ord(" ")).mean()

    class OverridesMetrics(LanguageModel):
        def metrics(self, outputs, batch):
            return {"spaces": batch["targets"] == ord(" ")}

    class OverridesTotals(LanguageModel):
        def compute_totals(self, weights, batch, key):
            totals = super().compute_totals(weights, batch, key)
            return dataclasses.replace(totals, metrics={"spaces": space_fraction * 64})

    def compute_space_metrics(task, weights):
        evaluation_totals = task.compute_totals(weights, batch, None)
        training_totals, _ = task.forward(weights, batch, KEY)
        return [totals.compute()["spaces"] for totals in (evaluation_totals, training_totals)]

    for task_class in (OverridesMetrics, OverridesTotals):
        task = task_class(Transformer(**SIZES, block=ScaleBlock, tied=True), plain_text)
        values = jax.jit(functools.partial(compute_space_metrics, task))(create_task_weights(task, 0))
        assert values == pytest.approx([space_fraction] * 2)
