"""The disk cache, which stores bytes under a key.

An entry is one file: `MAGIC`, the SHA-256 of the key and the payload, and the payload. Entries are machine code, so
only a directory that no other user can write to is trusted. Whatever goes wrong here costs a recompile and no more.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from jitnb import saving

MAGIC = b"jitnb object 1\n"
SIZE_CAP = 256 << 20
_BLOCK_BYTES = 4096  # the least that a file takes of a disk
_TRIMS_PER_FILLING = 64  # while as many bytes as the cap are written


class DiskCache:
    def __init__(self, directory: Path, size_cap: int = SIZE_CAP) -> None:
        self._directory, self._size_cap = directory, size_cap

    def read(self, key: str) -> bytes | None:
        path = self._directory / key
        try:
            entry = path.read_bytes() if self._is_private() else b""
        except OSError:
            return None
        payload = entry[len(MAGIC) + hashlib.sha256().digest_size :]
        if entry != _entry(key, payload):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # the entries used longest ago go first
        return payload

    def write(self, key: str, payload: bytes) -> None:
        with contextlib.suppress(OSError):
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._is_private():
                return
            with saving.replacing(self._directory / key, is_cache=True) as draft:
                draft.write_bytes(_entry(key, payload))
            # Listing the directory is slow, so a write does it only by a chance that is in proportion to its size.
            lot = int.from_bytes(hashlib.sha256(key.encode()).digest()[:4]) / 2**32
            if lot * self._size_cap < max(len(payload), _BLOCK_BYTES) * _TRIMS_PER_FILLING:
                self.trim()

    def trim(self) -> None:
        """Delete the entries that were used longest ago, until the rest fit under the cap."""
        entries = []
        with contextlib.suppress(OSError):
            for path in self._directory.iterdir():
                with contextlib.suppress(OSError):  # another process is trimming too
                    status = path.stat()
                    entries.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self._size_cap:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _is_private(self) -> bool:
        if not hasattr(os, "getuid"):  # Windows guards a user's cache directory with access lists
            return True
        status = self._directory.stat()
        return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _entry(key: str, payload: bytes) -> bytes:
    return MAGIC + hashlib.sha256(key.encode() + payload).digest() + payload
