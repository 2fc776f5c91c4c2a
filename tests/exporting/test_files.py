import json
import random
import zlib
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch.testing import assert_close

import jitnb

SAMPLE = Path(__file__).with_name("version_1.jitnb")  # (x @ [[1, 2], [3, 4]].T + calls) / n, where calls counts from 1


def test_the_version_1_sample_opens_whole():
    program = jitnb.load(SAMPLE)
    for calls in (1, 2):
        assert_close(program(torch.ones(3, 2)), (torch.tensor([[3.0, 7.0]] * 3) + calls) / 3)
    assert sorted(program.state_dict()) == ["calls", "weight"]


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
    (lambda path: rewritten(path, version="2"), "format version 2.*Upgrade jitnb"),
    (first_node(op="print"), "not the name of an operator"),
    (first_node(op="aten.from_file.default"), "which a program may not do"),
    (first_node(op="mine.scale.default"), "mine.scale.default, which this process does not have"),
    (first_node(kwargs={"a=1)#": 1}), "is not a name"),
]


@pytest.mark.parametrize(("write", "message"), BAD_FILES)
def test_a_bad_file_gets_a_clear_error(tmp_path, write, message):
    write(tmp_path / "bad")
    with pytest.raises(ValueError, match=f"cannot load .*bad: .*{message}"):
        jitnb.load(tmp_path / "bad")


def test_a_damaged_file_is_refused_or_is_still_right(tmp_path):
    rng, whole, x = random.Random(0), SAMPLE.read_bytes(), torch.ones(3, 2)
    want, refused = jitnb.load(SAMPLE)(x), 0
    for _ in range(500):
        data, at = bytearray(whole), rng.randrange(len(whole))
        data[at : at + rng.choice([0, 1, 1, 1, 9, len(whole)])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
        (tmp_path / "damaged").write_bytes(data)
        try:
            program = jitnb.load(tmp_path / "damaged")
        except ValueError as error:
            refused += "cannot load" in str(error)
        else:
            assert_close(program(x), want)
    assert refused > 400


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("no space left")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", disk_full)
    with pytest.raises(OSError, match="no space"):
        jitnb.load(SAMPLE).save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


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
