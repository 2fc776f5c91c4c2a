"""A string that is nowhere in the source is in nothing that jitnb writes, however it reaches the compiled code."""

import functools
import json
import math
import secrets
import types

import pytest
import torch

import jitnb
from jitnb import api
from jitnb.errors import Unsupported
from jitnb.journal import quoting
from tests.comparing import assert_same

X = torch.ones(3)
SECRET, OTHER = ("s" + secrets.token_hex(6) for _ in range(2))  # each is an identifier, and is short enough to quote
CURRENT = types.SimpleNamespace(key=SECRET)


@functools.cache
def cached(*args, **kwargs):
    return 2


def by_default(key):
    def f(x, token=key):
        return x + len(token)

    return f


# Each takes a tensor, the secret, and a dictionary, a namespace and a tuple that are made of it.
ROUTES = {
    "a test": lambda x, key, *_: x + 1 if key else x,
    "an attribute's value": lambda x, *_: x + (CURRENT.key == "guess"),
    "bytes": lambda x, key, *_: (x + 1, key.encode()),
    "an argument of a break": lambda x, key, *_: (x + len(key), jitnb.disable(len)(key + "!")),
    "a result": lambda x, key, *_: (x + 1, key.title()[1:], {key: f"<{key}>"}, {key}),
    "a key": lambda x, key, table, *_: x * table[key] + table.get(key + "?", 1),
    "all keys": lambda x, key, table, *_: sum(x * each for each in table.values()),
    "a tuple as a key": lambda x, key, table, *_: x + table.get((key, 1), 1),
    "an attribute's name": lambda x, key, table, space, _: x * getattr(space, key) + hasattr(math, key),
    "all attributes": lambda x, key, table, space, _: x * len(vars(space).copy()),
    "a new attribute": lambda x, key, table, space, _: (x + 1, setattr(space, key + "_", 1)),
    "keywords": lambda x, key, table, *_: x * (lambda **named: len(named))(**table) * cached(**{key: 1}),
    "a cached function": lambda x, key, *_: x * cached(key),
    "a tuple": lambda x, key, table, space, parts: x + (parts == ("a", b"b")) + len(parts[1]),
    "an operator": lambda x, key, *_: (torch.ops.aten._assert_async.msg(x.sum() > 0, key), x.cos()),
    "a caught exception": lambda x, key, *_: x + _number_or_one(key),
}


def _number_or_one(text):
    try:
        return int(text)
    except ValueError as error:
        return len(str(error))


def _arguments(key):
    CURRENT.key = key
    return X.clone().requires_grad_(), key, {key: X * 2}, types.SimpleNamespace(**{key: X * 3}), (key, key.encode())


def _all_that_is_written(compiled, folder, capsys):
    report, unit = jitnb.report(compiled), api.COMPILER.unit_of(compiled)
    for name in ("report.json", "report.html"):
        report.save(folder / name)
    kernels = [each for graph in unit.graphs for each in graph.kernels]
    texts = [str(report), json.dumps(report.to_dict()), repr(unit), *capsys.readouterr()]
    texts += [each.listings[language]() for each in kernels for language in {"loops", "python"} & set(each.listings)]
    return "\n".join([*texts, *(each.read_text() for each in folder.iterdir())]).lower()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.breaks
def test_a_secret_is_in_no_output(route, tmp_path, capsys):
    compiled = jitnb.compile(ROUTES[route], backend="auto" if route == "an operator" else "eager")
    for key in (SECRET, OTHER):
        assert_same(compiled(*_arguments(key)), ROUTES[route](*_arguments(key)))
    written = _all_that_is_written(compiled, tmp_path, capsys)
    assert SECRET[1:] not in written and OTHER[1:] not in written
    assert jitnb.report(compiled).to_dict()["graphs"] and "def segment" in written


@pytest.mark.parametrize("kind", [KeyError, ValueError, Unsupported])
@pytest.mark.falls_back
@pytest.mark.no_kernels
def test_a_failure_of_the_compiler_does_not_repeat_a_secret(kind, monkeypatch, tmp_path, capsys):
    def fail(*_):
        raise kind(f"no {SECRET} and no {[OTHER * 2]} here")

    monkeypatch.setenv("JITNB_STRICT", "0")
    monkeypatch.setattr(api, "compile_with_autograd", fail)
    jitnb.reset()
    compiled = jitnb.compile(by_default(SECRET))
    assert_same(compiled(X), X + len(SECRET))
    written = _all_that_is_written(compiled, tmp_path, capsys)
    assert SECRET not in written and OTHER not in written and "<str of length" in written


@pytest.mark.falls_back("unsupported")
def test_a_backward_that_cannot_be_compiled_does_not_repeat_a_secret():
    compiled = jitnb.compile(lambda x: x + 1, backend="eager")
    compiled(X)
    api.COMPILER.unit_of(compiled).graphs[0].fallbacks.append(f"the backward fails on {SECRET!r}")
    assert [each["reason"] for each in jitnb.report(compiled).to_dict()["fallbacks"]] == [
        "the backward fails on <str of length 13>"
    ]


def test_the_report_names_a_secret_and_shows_a_string_from_the_source(capture):
    compiled = capture(lambda x, mode: x + (mode == "ascending"))
    for mode in ("descending", SECRET, OTHER):
        compiled(X, mode)
    hidden = f"<str of length {len(SECRET)}>"
    assert capture.changes == [("mode", "'descending'", hidden), ("mode", hidden, f"another {hidden}")]


def test_two_secrets_of_one_length_are_still_two_keys(capture):
    table = {SECRET: X * 2, OTHER: X * 3}
    assert_same(capture(lambda first, second: table[first] - table[second], fullgraph=True)(SECRET, OTHER), -X)
    assert len(capture.graphs) == 1


def test_a_message_keeps_its_prose_and_loses_the_environments_values(monkeypatch):
    monkeypatch.setenv("A_TOKEN", token := secrets.token_hex(4))
    message = f"the optimizer's step can't take 'float32' from {token}, or b'{OTHER}"
    want = "the optimizer's step can't take 'float32' from <str of length 8>, or <str of length 13>"
    assert quoting.screened(message) == want
