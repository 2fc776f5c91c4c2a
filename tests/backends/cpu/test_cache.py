import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from jitnb.backends.cpu import native
from jitnb.backends.cpu.cache import DiskCache
from tests.backends.cpu.by_hand import HOST, NARROWER, apply_each

SAMPLE = Path(__file__).with_name("sample-v1.entry")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs one kernel with the cache under `tmp_path`, and says how many modules that took compiling."""
    apply_each(HOST, [("neg", torch.float32)], torch.ones(3))  # loads the launcher
    monkeypatch.setenv("JITNB_CACHE_DIR", str(tmp_path))
    texts, optimised = [], native._optimised
    monkeypatch.setattr(native, "_optimised", lambda text, machine: texts.append(text) or optimised(text, machine))

    def run(machine=HOST):
        texts.clear()
        assert apply_each(machine, [("neg", torch.float32)], torch.ones(3))[0].tolist() == [-1, -1, -1]
        return len(texts)

    return run


def test_a_kernel_is_compiled_once_for_each_machine(compiles):
    assert [compiles(), compiles()] == [1, 0]
    assert [compiles(machine) for machine in NARROWER.values()] == [1] * len(NARROWER)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_costs_one_compile(compiles, tmp_path, damage):
    compiles()
    (entry,) = (tmp_path / "cpu").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_a_directory_that_others_can_write_to_is_not_trusted(compiles, tmp_path):
    compiles()
    assert (tmp_path / "cpu").stat().st_mode & 0o777 == 0o700
    (tmp_path / "cpu").chmod(0o777)
    assert compiles() == 1


def test_a_directory_that_cannot_be_made(compiles, tmp_path):
    (tmp_path / "cpu").write_text("a file is in the way")
    assert [compiles(), compiles()] == [1, 1]


def test_a_full_disk_leaves_nothing_behind(compiles, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert [compiles(), compiles()] == [1, 1]
    assert not list((tmp_path / "cpu").iterdir())


def test_the_entries_used_longest_ago_go_first(tmp_path):
    for age, key in enumerate("abc"):
        DiskCache(tmp_path).write(key, bytes(1000))
        os.utime(tmp_path / key, (1000 - age, 1000 - age))
    cache = DiskCache(tmp_path, size_cap=2500)
    assert cache.read("c") == bytes(1000)
    cache.trim()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]


def test_the_stored_format(tmp_path):
    for key in ("sample", "other"):
        shutil.copy(SAMPLE, tmp_path / key)
    assert DiskCache(tmp_path).read("sample") == b"machine code"
    assert DiskCache(tmp_path).read("other") is None
