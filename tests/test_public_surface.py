"""What is public is a promise. docs/api.md lists it, and this fails when the list and the code differ."""

import inspect
import re
from pathlib import Path

import torch

import jitnb
from jitnb.notebook import flags

ROOT = Path(__file__).parents[1]
API, MAGICS = ((ROOT / "docs" / page).read_text() for page in ("api.md", "magics.md"))


def listed(heading):
    """The entries of the block under a heading. A long one continues on indented lines."""
    block = re.search(rf"^### {heading}\n.*?^```text\n(.*?)^```", API, re.M | re.S)[1]
    return re.sub(r"\n +", " ", block).replace("\n\n", "\n").splitlines()


def spelled(name, value):
    if not (inspect.isroutine(value) or inspect.isclass(value)) or value is jitnb.GraphBreakError:
        return name
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def is_ours(kind):
    return kind.__module__.startswith("jitnb.")


def members(label, value):
    """The public names that jitnb gives an object, and then those of jitnb's objects that it holds."""
    own = {name for kind in type(value).__mro__ if is_ours(kind) for name in vars(kind)}
    if all(is_ours(kind) or kind is object for kind in type(value).__mro__):
        own |= set(getattr(value, "__dict__", ()))
    for name in sorted(name for name in own if not name.startswith("_")):
        member = getattr(value, name)
        yield spelled(f"{label}.{name}", member)
        if isinstance(member, list | tuple) and member and is_ours(type(member[0])):
            yield from members(f"{label}.{name}[i]", member[0])
        elif is_ours(type(member)):
            yield from members(f"{label}.{name}", member)


def test_the_functions():
    assert sorted(listed("Functions")) == sorted(spelled(name, getattr(jitnb, name)) for name in jitnb.__all__)


def test_the_objects_that_they_return():
    x = torch.ones(2, requires_grad=True)
    dashboard = jitnb.dashboard()
    objects = {
        "report": jitnb.report(),
        "dashboard": dashboard,
        "stepper": jitnb.step_through("tape", torch.sum, x),
        "joint": jitnb.joint_graph(torch.sum, (x,)),
        "program": jitnb.export(lambda x: x.sin(), (x.detach(),)),
        "dim": jitnb.Dim("n"),
    }
    found = [line for label, value in objects.items() for line in members(label, value)]
    dashboard.close()
    assert listed("Objects") == found


def test_the_environment_variables():
    source = "".join(path.read_text() for path in (ROOT / "jitnb").rglob("*.py"))
    assert set(re.findall(r"^\| `(JITNB_\w+)", API, re.M)) == set(re.findall(r'"(JITNB_\w+)"', source))


def test_the_flags_and_commands():
    first_cells = " ".join(re.findall(r"^\| (`-.*?) \|", MAGICS, re.M))
    assert set(re.findall(r"`(-[\w-]+)", first_cells)) == set(flags.FLAGS)
    assert re.findall(r"^\| `%jitnb (\w+)", MAGICS, re.M) == list(flags.COMMANDS)
