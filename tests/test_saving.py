"""Every file that users keep is written whole or not at all, and otherwise as `open` would write it."""

import os
import resource
import signal

import pytest
import torch

import jitnb
from jitnb.options import cache_directory


@pytest.fixture(params=["report.json", "report.html", "program.jitnb"])
def saved(request, tmp_path):
    """Something to save, a path for it, and what reads it."""
    if request.param.startswith("program"):
        return jitnb.export(torch.nn.Linear(2, 2), (torch.ones(2),)), tmp_path / request.param, jitnb.load
    compiled = jitnb.compile(lambda x: x.sin())
    compiled(torch.ones(2))
    return jitnb.report(compiled), tmp_path / request.param, jitnb.load_report


def test_a_file_keeps_its_mode_and_a_link_is_written_through(saved):
    thing, path, load = saved
    path.write_text("old")
    path.chmod(0o640)
    (link := path.with_stem("link")).symlink_to(path.name)
    thing.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and load(path)


def test_a_disk_that_fills_leaves_the_old_file_and_nothing_else(saved):
    thing, path, _ = saved
    path.write_text("old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(Exception, match="too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
            thing.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_a_tilde_is_the_home_folder(saved, monkeypatch):
    thing, path, load = saved
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.setenv("JITNB_CACHE_DIR", "~/cache")
    thing.save(f"~/{path.name}")
    assert path.exists() and load(f"~/{path.name}") and cache_directory() == path.parent / "cache"


def test_what_cannot_be_replaced_is_named_and_left(saved):
    thing, path, _ = saved
    os.mkfifo(path)
    with pytest.raises(OSError, match=f"cannot save to .*{path.name}: it is not a regular file"):
        thing.save(path)
    with pytest.raises(FileNotFoundError, match="the folder .*missing does not exist"):
        thing.save(path.parent / "missing" / path.name)
    assert path.is_fifo()


@pytest.mark.parametrize("suffix", [".json", ".html"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_is_read_after_an_editor_has_saved_it(tmp_path, suffix, encoding):
    compiled = jitnb.compile(lambda x: x.sin())
    compiled(torch.ones(2))
    path = jitnb.report(compiled).save(tmp_path / f"report{suffix}")
    before = jitnb.load_report(path).to_dict()
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert jitnb.load_report(path).to_dict() == before
