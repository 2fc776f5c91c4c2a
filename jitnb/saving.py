"""The one way in which jitnb writes a file: whole or not at all, and otherwise as `open(path, "w")` would."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, is_cache: bool = False) -> Iterator[Path]:
    """Yields a draft to write to, which takes the place of `path` if the block ends well.

    `~` is expanded, a symbolic link is followed, and a file that exists keeps its mode and owner. A cache's entry is
    private, and is not worth waiting for the disk.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.with_name(f".jitnb-{secrets.token_hex(8)}.partial")
    try:
        old = _status_if_replaceable(target)
        draft.touch(0o600 if old or is_cache else 0o666, exist_ok=False)
    except OSError as error:
        reason = error.strerror if target.parent.is_dir() else f"the folder {target.parent} does not exist"
        raise OSError(error.errno, f"cannot save to {os.fspath(path)}: {reason}") from None
    try:
        wanted = old or draft.stat()  # now, since the block may put a file of another mode in the draft's place
        yield draft
        if not is_cache:
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
        if old and hasattr(os, "chown"):
            with contextlib.suppress(OSError):  # only root may give a file away, but its group is anyone's to keep
                os.chown(draft, old.st_uid if os.getuid() == 0 else -1, old.st_gid)
        with contextlib.suppress(OSError):  # some file systems have no modes
            draft.chmod(stat.S_IMODE(wanted.st_mode))
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str, *, is_cache: bool = False) -> None:
    with replacing(path, is_cache=is_cache) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def _status_if_replaceable(target: Path) -> os.stat_result | None:
    """None if there is no such file. Renaming would get past a read-only mode, and would destroy a device or a pipe."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "it is not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    return status
