"""Building a config: values, the operative text, and the errors that gin itself accepts."""

import dataclasses
import math
import sys
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
import pytest

from sketchax.config import _gin, build, register
from sketchax.config.flags import ConfigArgs
from sketchax.errors import UserError


@register
@dataclasses.dataclass(frozen=True)
class Slow:
    learning_rate: float
    momentum: float = 0.9
    limit: float = math.inf

    def __post_init__(self):
        if self.momentum > 1:
            raise UserError("momentum is above 1.")


@register
@dataclasses.dataclass
class Fast:
    learning_rate: float = 1.0


@register
@dataclasses.dataclass
class Part:
    optimizer: Any


@register
class Net(nn.Module):
    width: int = 4


@register
@dataclasses.dataclass
class Job:
    steps: int
    optimizer: Any
    parts: list = dataclasses.field(default_factory=list)
    extra: Any = None


BASE = """STEPS = 600
RATE = 0.1
EMBED_RATE = 0.5
Job.steps = %STEPS
Job.optimizer = @Slow()
Slow.learning_rate = %RATE
Job.parts = [@embed/Part()]
embed/Part.optimizer = @embed/Slow()
embed/Slow.learning_rate = %EMBED_RATE
"""
EXPECTED = Job(600, Slow(0.1), [Part(Slow(0.5))])


@pytest.fixture(autouse=True)
def _in_config_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("base.gin", BASE)


def write_file(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def build_job(overlay="", *flags):
    return build(ConfigArgs(("base.gin", write_file("over.gin", overlay)), flags), Job)


def rebuild_from_text(built):
    rebuilt = build(ConfigArgs((write_file("run/config.gin", built.text),)), Job)
    assert (rebuilt.text, rebuilt.bindings) == (built.text, built.bindings)
    return rebuilt.value


def test_values_and_bindings():
    built = build_job("STEPS = 7\nSlow.momentum = 0.5", "STEPS = 1e3")
    assert built.value == rebuild_from_text(built) == Job(1000, Slow(0.1, 0.5), [Part(Slow(0.5, 0.5))])
    assert type(built.value.steps) is int
    assert built.bindings["embed/Slow.learning_rate"] == "0.5"
    assert built.bindings["Job.parts"] == "[@embed/Part()]"
    assert (built.bindings["Job.extra"], built.bindings["Slow.limit"]) == ("None", "inf")
    assert Slow(1.0).momentum == 0.9
    assert build_job().value == EXPECTED


def test_operative_text_round_trips_nonfinite_and_escaped_values():
    extra = rebuild_from_text(
        build_job("""X = [-inf, nan]\nJob.extra = {'a': %X, 'b': ("it's é\\n",), 'c': -2}""")
    ).extra
    assert repr(extra) == repr({"a": [-math.inf, math.nan], "b": ("it's é\n",), "c": -2})


def test_overlay_may_leave_bindings_unread():
    built = build_job("Job.optimizer = @Fast()\nJob.parts = []")
    assert built.value == rebuild_from_text(built) == Job(600, Fast())
    assert "Slow" not in built.text
    assert "RATE" not in built.text


def test_linen_module_behind_a_macro_and_block_syntax():
    net = rebuild_from_text(build_job("NET = @Net()\nNet:\n  width = 8\nJob.extra = %NET")).extra
    assert type(net) is Net
    assert net.width == 8


def test_uncalled_reference_keeps_its_bindings():
    assert rebuild_from_text(build_job("Job.extra = @late/Fast", "late/Fast.learning_rate = 3.0")).extra() == Fast(3.0)


def test_bom_and_crlf():
    name = write_file("windows.gin", "\ufeff" + BASE.replace("\n", "\r\n"))
    assert build(ConfigArgs((name,)), Job).value == EXPECTED


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Job.extra = true", "Write True"),
        ("Job.extra = corpus.txt", "Put text in quotes"),
        ("Job.extra = 'corpus", "quote is not closed"),
        ("Job.extra = “corpus”", "plain quotes"),
        ("Job.extra = [1,", "not closed"),
        ("Job.extra = -%STEPS", "minus sign"),
        ("Job.extra = 2 * 3", "Expected one value"),
        ("Job.extra = @Fast(1)", "takes no arguments"),
        ("Job.extra = @Fsat()", "Did you mean 'Fast'"),
        ("Slwo.momentum = 0", "Did you mean 'Slow'"),
        ("Slow.momentun = 0", "Did you mean 'momentum'"),
        ("Slow.lr = 0", "Did you mean 'learning_rate'"),
        ("embd/Slow.momentum = 0", "scope 'embd'. Did you mean 'embed'"),
        ("Job.extra = %STPES", "not defined. Did you mean 'STEPS'"),
        ("STPES = 5", "macro STPES. Did you mean 'STEPS'"),
        ("STEPS = %STEPS", "Macro cycle"),
        ("STEPS = %gin.REQUIRED", "STEPS is required"),
        ("include 'bsae.gin'", "Did you mean 'base.gin'"),
        ("include base.gin", "name in quotes"),
        ("include 'over.gin'", "Include cycle"),
        ("import no_such_module", "Cannot import"),
        ("Job.extra = @optax.adamww()", "Did you mean 'optax.adamw'"),
    ],
)
def test_error_names_its_line(line, message):
    with pytest.raises(UserError, match=f"^over.gin:2: .*{message}"):
        build_job(f"# A comment.\n{line}\n")


@pytest.mark.parametrize("reference", ["@embed/Part", "@embed/Slow"])
def test_misspelled_scope_in_a_reference(reference):
    write_file("base.gin", BASE.replace(reference, reference.replace("embed", "embd")))
    with pytest.raises(UserError, match=r"base.gin:8: .*scope 'embe?d'.* Did you mean 'embe?d'"):
        build_job()


@pytest.mark.parametrize(
    ("overlay", "flag", "message"),
    [
        ("", "Fast.learning_rate = 2", r"--gin.Fast.learning_rate: .*never reads.*'Slow.learning_rate'"),
        ("Job.parts = []", "EMBED_RATE = 2", "--gin.EMBED_RATE: .*never reads"),
        ("Job.optimizer = @Fast()", "Slow.learning_rate = 2", "never reads.*'embed/Slow.learning_rate'"),
        ("", "Slow.momentum = 2", r"^momentum is above 1\.\Z"),
        ("", "Job.extra = @Part()", r"^Part.optimizer has no value[^\n]*\Z"),
        ("", "STEPS = 'many'", r"^Job.steps must be an integer, not 'many'\.\Z"),
        ("", "Job.extra = @Job()", "cycle"),
    ],
)
def test_invalid_flag_is_rejected(overlay, flag, message):
    with pytest.raises(UserError, match=message):
        build_job(overlay, flag)


def test_search_path_order():
    write_file("mine/top.gin", "include 'base.gin'\ninclude 'near.gin'\ninclude 'far.gin'")
    write_file("mine/base.gin", "never read")
    write_file("mine/near.gin", "STEPS = 1")
    write_file("more/near.gin", "never read")
    write_file("more/far.gin", "Job.extra = 2")
    value = build(ConfigArgs(("mine/top.gin",), search_paths=("more",)), Job).value
    assert (value.steps, value.extra) == (1, 2)


def test_missing_file_imports_nothing():
    write_file("trap/__init__.py", "raise AssertionError")
    with pytest.raises(UserError, match=r"--gin_file: No gin file 'trap/inner/x\.gin'"):
        build(ConfigArgs(("trap/inner/x.gin",)), Job)


def test_user_module_is_importable_from_the_run_directory():
    write_file("mine/own_rules.py", "import gin\n@gin.configurable\ndef own_rule(size): return 2 * size")
    top = write_file("mine/top.gin", "import own_rules\ninclude 'base.gin'\nJob.extra = @own_rule()")
    path = list(sys.path)
    with pytest.raises(UserError, match=r"^own_rule\(\) missing 1 required positional argument: 'size'\Z"):
        build(ConfigArgs((top,)), Job)
    built = build(ConfigArgs((top,), ("own_rule.size = 4",)), Job)
    del sys.modules["own_rules"]
    with sys.modules["gin"].config.interactive_mode():  # Lets the module register a second time.
        assert rebuild_from_text(built).extra == 8
    assert sys.path == path


def test_optax_functions_are_registered_on_first_use():
    built = build_job("""
Job.optimizer = @optax.chain()
optax.chain.args = [@optax.clip(), @optax.sgd()]
optax.clip.max_delta = 1.0
optax.sgd.learning_rate = @optax.schedules.constant_schedule()
optax.constant_schedule.value = 0.25
Job.extra = [@optax.contrib.dog(), @optax.nadam()]
optax.nadam.learning_rate = 0.1
""")
    tx = rebuild_from_text(built).optimizer
    grads = np.array([0.5, -8.0])
    np.testing.assert_allclose(tx.update(grads, tx.init(grads))[0], [-0.125, 0.25])
    with pytest.raises(UserError, match="Unknown configurable 'sgd'"):
        build_job("Job.extra = @sgd()")


@register
@dataclasses.dataclass(frozen=True)
class Slower(Slow):
    limit: float = 5.0


@pytest.mark.parametrize(
    ("overlay", "line", "name"),
    [
        ("Fast.learning_rate = 2", 1, "Fast.learning_rate"),
        ("Job.parts = []\nembed/Slow.momentum = 0", 2, "embed/Slow.momentum"),
        ("embed/Slow.momentum = 0\nJob.parts = []", 1, "embed/Slow.momentum"),
        ("RATE = 0.3\nSlow.learning_rate = 0.2", 1, "RATE"),
        ("Job.parts = []\nJob.optimizer = @Slower()\nSlow.limit = 1", 3, "Slow.limit"),
    ],
)
def test_unread_binding_in_a_file_is_an_error(overlay, line, name):
    with pytest.raises(UserError, match=f"^over.gin:{line}: This run never reads {name}"):
        build_job(overlay)


def test_later_file_or_flag_may_leave_a_binding_unused():
    assert set(build_job("embed/Slow.momentum = 0", "Job.parts = []").unused_names) == {
        *("EMBED_RATE", "embed/Part.optimizer", "embed/Slow.learning_rate", "embed/Slow.momentum")
    }
    assert build_job("UNUSED = None").unused_names == ()


def test_subclass_inherits_bindings_unless_it_has_its_own_or_another_default():
    write_file("base.gin", BASE + "Slow.limit = 2.0\nSlow.momentum = 0.1")
    built = build_job("Job.optimizer = @Slower()\nJob.parts = []\nSlower.momentum = 0.2", "RATE = 0.7")
    assert built.value.optimizer == rebuild_from_text(built).optimizer == Slower(0.7, 0.2, 5.0)
    assert build_job("embed/Part.optimizer = @embed/Slower()").value.parts == [Part(Slower(0.5, 0.1))]


def test_user_name_shadows_a_shipped_name():
    register(lambda: "shipped", "twin", "sketchax.somewhere")
    register(lambda: "mine", "twin", "mine")
    assert rebuild_from_text(build_job("Job.extra = [@twin(), @somewhere.twin()]")).extra == ["mine", "shipped"]


@pytest.mark.parametrize(
    "line", ["import trax.models", "train.steps = 5", "Job.extra = @trax.models.Mine", "Net.d_model = 8"]
)
def test_trax_name_links_to_the_migration_guide(line):
    with pytest.raises(UserError, match=r"^over.gin:1: .*docs/moving\.md"):
        build_job(line)


def test_private_gin_api_is_unchanged():
    selector = f"{__name__}.Fast"
    assert _gin.match_selectors("Fast") == [selector]
    assert selector in _gin.list_selectors()
    assert _gin.get_wrapped(selector).registered is Fast
    assert _gin.get_wrapped("absent") is None
    assert not _gin.is_method(selector)
    assert _gin.is_constant("gin.REQUIRED")
    assert not _gin.is_constant("STEPS")
    build_job("Job.extra = @late/Fast()")
    assert _gin.get_recorded_calls()["late", selector] == {"learning_rate": 1.0}
    assert _gin.Parser("\n# A comment.\nA = 1\n", None).find_next_statement_line() == 3


def test_every_optimizer_records_the_options_of_all_its_bases():
    from sketchax.config import _registry
    from sketchax.optimizers import SM3, SOAP, GaLore, Muon
    from sketchax.training import experiment  # noqa: F401 - registers them

    for optimizer in (SM3, Muon, SOAP, GaLore):
        assert {"stacked", "clip_grad_norm"} <= _registry.get_parameters(_registry.get_selector(optimizer)).keys()
