import json
import os
import random
import subprocess
import sys
import zlib
from collections import namedtuple
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import jitnb
from tests.exporting.test_export import Batch

SAMPLE = Path(__file__).with_name("version_1.jitnb")
LATEST = SAMPLE.with_name("version_2.jitnb")
Pair = namedtuple("Pair", "found count")


class Sampled(nn.Module):
    """What the sample was exported from, with `x.shape[0]` as `2*n+1` and `k` varying. It uses all of the format."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 2, bias=False)
        for weight in self.gru.parameters():
            weight.data = torch.linspace(-1, 1, 12).view(6, 2)
        self.register_buffer("calls", torch.zeros(4))
        self.register_buffer("floor", torch.tensor(-0.5).bfloat16(), persistent=False)
        self.shift = torch.ones(2)

    def forward(self, x, options, unit=1j):
        k, dtype, act = options.values()
        self.calls.unfold(0, 2, 2).add_(1)
        y = F.dropout(self.gru(x)[0], 0.5).clamp(max=torch.inf) + F.rrelu(-x, training=True) + act(-self.shift)
        found = y[x > self.floor] * self.calls.sum().item() / (len(x) if len(x) % 3 else 1)
        assert len(found) != 3
        return Pair(found[:k], len(found)), Batch(y.to(dtype) * unit), [None, "text"]


def sample_call(size=5):
    options = {"k": 4, "dtype": torch.float64, "act": nn.LeakyReLU(0.5)}
    return torch.linspace(-1, 1, size * 2).view(size, 2), options


def outcome(run, size=5):
    torch.manual_seed(0)
    pair, batch, constants = run(*sample_call(size))
    assert constants == [None, "text"]
    return pair.found, pair.count, batch.data, batch.gain


def test_the_version_1_sample_opens_whole():
    program, model = jitnb.load(SAMPLE), Sampled()
    for size in (5, 7):
        assert_close(outcome(program, size), outcome(model, size))
    assert_close(program.state_dict(), dict(model.state_dict()))
    with pytest.raises(ValueError, match="sizes: expected"):
        outcome(program, 9)


def test_a_version_1_program_is_saved_again_whole(tmp_path):
    jitnb.load(SAMPLE).save(tmp_path / "again")
    assert_close(outcome(jitnb.load(tmp_path / "again")), outcome(Sampled()))


def demanding(act, **named):
    """What the version 2 sample was exported from. It uses all that version 2 adds."""
    first, second, third = named.values()
    return act(first - third) * first.stride(0) + (first is second) + 2 * (first is third)


def test_the_version_2_sample_opens_whole():
    program, act, x, y = jitnb.load(LATEST), nn.LeakyReLU(0.5), torch.arange(2.0), torch.full((2,), 3.0)
    assert_close(program(act, a=x, b=x, c=y), demanding(act, a=x, b=x, c=y))
    hooked = nn.LeakyReLU(0.5)
    hooked.register_forward_hook(print)
    for layer, named, message in [
        (act, {"c": y, "a": x, "b": x}, "by position"),
        (act, {"a": x, "b": y, "c": y}, "the very tensor"),
        (act, {"a": x, "b": x, "c": x}, "another tensor"),
        (act, {"a": x, "b": x, "c": torch.ones(4)[::2]}, "contiguous"),
        (hooked, {"a": x, "b": x, "c": y}, "act's hooks"),
    ]:
        with pytest.raises(ValueError, match=message):
            program(layer, **named)


@pytest.mark.breaks("native_call", "tensor_identity", "tensor_value")
def test_the_sample_can_be_compiled_and_exported_again():
    shapes = {"x": {0: 2 * jitnb.Dim("n", min=2) + 1}, "options": {"k": "k"}}
    compiled = jitnb.compile(jitnb.load(SAMPLE), backend="aot_eager")
    for run in (compiled, jitnb.export(jitnb.load(SAMPLE), sample_call(), dynamic_shapes=shapes)):
        assert_close(outcome(run, 7), outcome(Sampled(), 7))
    assert jitnb.report(compiled).to_dict()["graphs"]


def test_a_loaded_program_is_saved_as_it_was_stored(tmp_path):
    jitnb.load(LATEST).save(tmp_path / "again")
    with safetensors.safe_open(LATEST, "pt") as old, safetensors.safe_open(tmp_path / "again", "pt") as new:
        assert new.metadata()["program"] == old.metadata()["program"]


def rewritten(path, change=lambda data: None, **overrides):
    with safetensors.safe_open(SAMPLE, "pt") as file:
        metadata, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    data = json.loads(metadata["program"])
    change(data)
    text = json.dumps(data)
    metadata |= {"program": text, "crc32": str(zlib.crc32(text.encode()))} | overrides
    safetensors.torch.save_file(tensors, path, metadata)


def first_node(**fields):
    return lambda path: rewritten(path, lambda data: data["graph"]["nodes"][0].update(fields))


BAD_FILES = [
    (lambda path: path.write_bytes(b""), "not a program saved by jitnb"),
    (lambda path: torch.save({"a": torch.ones(1)}, path), "not a program saved by jitnb"),
    (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "a safetensors file, but not a program"),
    (lambda path: path.write_bytes(SAMPLE.read_bytes()[:-3]), "cut short or damaged"),
    (lambda path: path.write_bytes((1 << 40).to_bytes(8, "little") + b"{}"), "header takes 1,099,511,627,776 bytes"),
    (lambda path: rewritten(path, version="3"), "format version 3.*Upgrade jitnb"),
    (first_node(op="print"), "not the name of an operator"),
    (first_node(op="aten.from_file.default"), "which a saved program may not do"),
    (first_node(op="mine.scale.default"), "mine.scale.default, which this process does not have"),
    (first_node(kwargs={"a=1)#": 1}), "is not a name"),
]


@pytest.mark.parametrize(("write", "message"), BAD_FILES)
def test_a_bad_file_gets_a_clear_error(tmp_path, write, message):
    write(tmp_path / "bad")
    with pytest.raises(ValueError, match=f"cannot load .*bad: .*{message}"):
        jitnb.load(tmp_path / "bad")


def test_a_damaged_file_is_refused_or_is_still_right(tmp_path):
    rng, whole = random.Random(0), SAMPLE.read_bytes()
    want, refused = outcome(jitnb.load(SAMPLE)), 0
    for _ in range(300):
        data, at = bytearray(whole), rng.randrange(len(whole))
        data[at : at + rng.choice([0, 1, 1, 1, 9, len(whole)])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
        (tmp_path / "damaged").write_bytes(data)
        try:
            program = jitnb.load(tmp_path / "damaged")
        except ValueError as error:
            refused += "cannot load" in str(error)
        else:
            assert_close(outcome(program), want)
    assert refused > 240


def places(data):
    for key, item in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield data, key
        yield from places(item)


def test_a_malformed_program_with_a_good_checksum_is_refused_or_can_be_shown(tmp_path):
    rng, refused = random.Random(0), 0

    def change(data):
        holder, key = rng.choice(list(places(data)))
        holder[key] = rng.choice([None, -1, 1 << 70, 0.5, "", "n", "a b", [], [[]], {}, {"node": "x"}, {"torch": "nn"}])

    for _ in range(200):
        rewritten(tmp_path / "malformed", change)
        try:
            assert "operators" in str(jitnb.load(tmp_path / "malformed"))
        except ValueError as error:
            assert "cannot load" in str(error)
            refused += 1
    assert refused > 100


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("no space left")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", disk_full)
    with pytest.raises(OSError, match="no space"):
        jitnb.load(SAMPLE).save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    program = jitnb.export(torch.relu, (torch.ones(2),))
    with pytest.raises(ValueError, match="calls aten.set.default, which a saved program may not do"):
        program.replace("relu", torch.ops.aten.set.default).save(tmp_path / "model")
    with pytest.raises(FileNotFoundError, match="the folder .*absent does not exist"):
        program.save(tmp_path / "absent" / "model")
    assert not list(tmp_path.iterdir())


def test_layouts_and_dtypes_survive(tmp_path):
    model = torch.nn.Conv2d(3, 4, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(1, 3, 4, 4).bfloat16()
    jitnb.export(model, (x,)).save(tmp_path / "model")
    program = jitnb.load(tmp_path / "model")
    assert_close(program.state_dict()["weight"], model.weight.data, check_stride=True)
    assert_close(program(x), model(x))


def test_a_saved_file_has_the_permissions_of_any_new_file(tmp_path):
    jitnb.load(SAMPLE).save(tmp_path / "saved")
    (tmp_path / "plain").touch()
    assert (tmp_path / "saved").stat().st_mode == (tmp_path / "plain").stat().st_mode


ELSEWHERE = """
import sys, torch, jitnb
program = jitnb.load("model.jitnb")
for inputs, logits in torch.load("calls.pt"):
    torch.testing.assert_close(program(**inputs).logits, logits)
assert "transformers" not in sys.modules
"""


def test_a_transformer_is_loaded_by_a_process_that_has_not_imported_its_library(tmp_path):
    def inputs(batch, length):
        ids = torch.randint(20, (batch, length))
        return {"input_ids": ids, "attention_mask": (ids > 3).long().index_fill(1, torch.tensor(0), 1)}

    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, use_cache=False)
    model, sizes = transformers.GPT2LMHeadModel(config).eval(), (jitnb.Dim("batch", min=2), jitnb.Dim("length", min=2))
    jitnb.export(model, (), inputs(3, 4), dynamic_shapes=(sizes, sizes)).save(tmp_path / "model.jitnb")
    calls = [inputs(*shape) for shape in ((2, 9), (5, 2), (4, 30))]
    torch.save([(each, model(**each).logits) for each in calls], tmp_path / "calls.pt")
    environment = os.environ | {"PYTHONPATH": str(Path(jitnb.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, env=environment, check=True)
