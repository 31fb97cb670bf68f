"""The `may_change` declarations of the shipped classes."""

from sketchax.config import _gin, _registry
from sketchax.training import experiment  # noqa: F401 - registers the classes


def test_may_change_names_only_parameters_and_known_policies():
    selectors = filter(_registry.is_shipped, _gin.list_selectors())
    classes = {selector: _registry.get_registered_object(selector) for selector in selectors}
    declaring = {selector: cls for selector, cls in classes.items() if "may_change" in vars(cls)}
    assert len(declaring) > 5
    for selector, base in declaring.items():
        subclasses = [other for other, cls in classes.items() if base in getattr(cls, "__mro__", ())]
        parameters = {name for subclass in subclasses for name in _registry.get_parameters(subclass)}
        assert base.may_change.keys() <= parameters, selector
        assert set(base.may_change.values()) <= {"training", "always", "reading", "path"}
    short_names = [selector.rpartition(".")[2] for selector in classes]
    assert len(set(short_names)) == len(short_names)
