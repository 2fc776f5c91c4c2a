import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from jitnb import disk as cache_module
from jitnb.backends.cpu import native
from jitnb.disk import DiskCache
from tests.backends.cpu.by_hand import HOST, NARROWER, apply_each

SAMPLE = Path(__file__).with_name("sample-v1.entry")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs one kernel with the cache under `tmp_path`, and says how many modules that took compiling."""
    apply_each(HOST, [("neg", torch.float32)], torch.ones(3))  # loads the launcher
    monkeypatch.setenv("JITNB_CACHE_DIR", str(tmp_path))
    texts, optimised = [], native._optimised
    monkeypatch.setattr(native, "_optimised", lambda text, machine: texts.append(text) or optimised(text, machine))

    def run(machine=HOST, op="neg"):
        texts.clear()
        x = torch.tensor([1.0, -2.0, 3.0])
        assert torch.equal(apply_each(machine, [(op, torch.float32)], x)[0], getattr(x, op)())
        return len(texts)

    return run


def process(directory, code):
    """Another process, with a `cache` in `directory`. It loads that one file, which takes no time."""
    start = f"""
import pathlib, resource, runpy
directory = pathlib.Path({str(directory)!r})
cache = runpy.run_path({cache_module.__file__!r})["DiskCache"](directory)
"""
    return subprocess.Popen([sys.executable, "-c", start + code])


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


def test_a_directory_in_the_place_of_an_entry(compiles, tmp_path):
    compiles()
    (entry,) = (tmp_path / "cpu").iterdir()
    entry.unlink()
    entry.mkdir()
    assert [compiles(), compiles()] == [1, 1]
    assert list((tmp_path / "cpu").iterdir()) == [entry]


def test_a_disk_that_fills_in_the_middle_of_a_write_leaves_nothing_behind(tmp_path):
    code = "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); cache.write('key', bytes(100_000))"
    assert process(tmp_path, code).wait() == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC, errno.EACCES])
def test_a_disk_that_refuses_every_write_is_still_read(compiles, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    compiles()
    for name in ("open", "mkdir", "utime", "replace", "unlink"):
        monkeypatch.setattr(os, name, refuse)
    assert [compiles(), compiles(op="abs"), compiles(op="abs")] == [0, 1, 1]


def test_processes_that_write_and_trim_at_once_read_only_whole_entries(tmp_path):
    code = """
hits = 0
for turn in range(300):
    key = str(turn % 3)
    cache.write(key, key.encode() * 50_000)
    hits += (found := cache.read(key)) is not None
    assert found in (None, key.encode() * 50_000)
    type(cache)(directory, size_cap=120_000).trim()
assert hits
"""
    assert [writer.wait() for writer in [process(tmp_path, code) for _ in range(3)]] == [0] * 3
    assert {path.name for path in tmp_path.iterdir()} <= {"0", "1", "2"}


def test_writing_keeps_the_directory_near_its_cap(tmp_path):
    cache = DiskCache(tmp_path, size_cap=100_000)
    for number in range(400):
        cache.write(str(number), bytes(10_000))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 300_000


def test_the_entries_used_longest_ago_go_first(tmp_path):
    for age, key in enumerate("abc"):
        DiskCache(tmp_path).write(key, bytes(10_000))
        os.utime(tmp_path / key, (1000 - age, 1000 - age))
    cache = DiskCache(tmp_path, size_cap=25_000)
    assert cache.read("c") == bytes(10_000)
    cache.trim()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]


def test_the_stored_format(tmp_path):
    for key in ("sample", "other"):
        shutil.copy(SAMPLE, tmp_path / key)
    assert DiskCache(tmp_path).read("sample") == b"machine code"
    assert DiskCache(tmp_path).read("other") is None
