"""Every public function, class and member lists its parameters and its result, and has an example that runs."""

import doctest
import functools
import importlib.util
import inspect
import re

import pytest

import pymc_priorcv as pcv

EXPORTED = {name: getattr(pcv, name) for name in pcv.__all__}
FUNCTIONS = {name: value for name, value in EXPORTED.items() if inspect.isfunction(value)}
CLASSES = {name: value for name, value in EXPORTED.items() if inspect.isclass(value) and not issubclass(value, Warning)}
#: The examples that need a package which is optional.
NEEDS = {"PriorSelection.bambi_priors": "bambi", "PriorSelection.model_config": "pymc_extras"}


def function_of(member):
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else member


MEMBERS = {
    f"{cls.__name__}.{name}": function_of(member)
    for cls in CLASSES.values()
    for name, member in vars(cls).items()
    if not name.startswith("_") or name == "__getitem__"
}
CALLABLES = FUNCTIONS | MEMBERS


def sections(documented):
    """The text under each underlined heading of a docstring."""
    _, *parts = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(documented), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2]))


@pytest.mark.parametrize("name", CALLABLES)
def test_the_parameters_and_the_result_are_described(name):
    signature, found = inspect.signature(CALLABLES[name]), sections(CALLABLES[name])
    # An entry is a line of names, and then an indented description.
    entries = re.findall(r"^(\S[^:\n]*).*\n +\S", found.get("Parameters", ""), flags=re.MULTILINE)
    listed = [parameter.strip(" *") for entry in entries for parameter in entry.split(",")]
    assert sorted(listed) == sorted(set(signature.parameters) - {"self"})
    assert ("Returns" in found) == (signature.return_annotation is not None)


def run_example(name, documented, names):
    """Run a docstring's example among these names, and return them with those that it defines."""
    test = doctest.DocTestParser().get_doctest(sections(documented)["Examples"], dict(names), name, None, 0)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test, out=report.append, clear_globs=False)
    assert attempted and not failed, "".join(report)
    return test.globs


@functools.cache
def names_after_example(class_name):
    return run_example(class_name, CLASSES[class_name], {})


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_an_example_that_stands_alone(name, tmp_path, monkeypatch, no_sampling):
    monkeypatch.chdir(tmp_path)
    run_example(name, FUNCTIONS[name], {name: FUNCTIONS[name]})


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMBERS)
def test_a_member_has_an_example_that_continues_from_its_class(name, tmp_path, monkeypatch):
    if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
        pytest.skip(f"{NEEDS[name]} is not installed")
    monkeypatch.chdir(tmp_path)
    class_name, _ = name.split(".")
    run_example(name, MEMBERS[name], names_after_example(class_name))
