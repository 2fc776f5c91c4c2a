"""When a cell is run again with the same content, its records follow it to the new file and lines."""

from __future__ import annotations

import dataclasses
from types import CodeType
from typing import Any

from jitnb.journal.origin import Origin
from jitnb.journal.units import Unit

_ATOMS = frozenset((str, int, float, bool, type(None)))  # most of what the records hold


def relocate(unit: Unit, pairs: list[tuple[CodeType, CodeType]]) -> None:
    """`pairs` holds the old and the new code of each function."""
    moves = {}
    for old, new in pairs:
        lines = zip((old.co_firstlineno, *_lines(old)), (new.co_firstlineno, *_lines(new)))
        moves.update(
            {(old.co_filename, before): (new.co_filename, after) for before, after in lines if before and after}
        )
    if any(before != after for before, after in moves.items()):
        _Mover(moves).move(unit)


def _lines(code: CodeType) -> list[int | None]:
    return [position[0] for position in code.co_positions()]


class _Mover:
    def __init__(self, moves: dict[tuple[str, int], tuple[str, int]]) -> None:
        self.moves = moves
        self.seen: dict[int, tuple[Any, Any]] = {}

    def move(self, value: Any) -> Any:
        """A record with its origins moved: the same object if it is mutable, else a copy."""
        if type(value) in (list, tuple):
            moved = [each if type(each) in _ATOMS else self.move(each) for each in value]
            return type(value)(moved) if any(new is not old for new, old in zip(moved, value)) else value
        if type(value) is dict:
            value.update({key: self.move(each) for key, each in value.items()})
        if not dataclasses.is_dataclass(value):
            return value
        if id(value) not in self.seen:
            self.seen[id(value)] = value, self._move_record(value)
        return self.seen[id(value)][1]

    def _move_record(self, record: Any) -> Any:
        fields = [(name, old) for name, old in vars(record).items() if type(old) not in _ATOMS]
        changes = {name: new for name, old in fields if (new := self.move(old)) is not old}
        if type(record) is Origin and (record.file, record.line) in self.moves:
            changes["file"], changes["line"] = self.moves[record.file, record.line]
        if record.__dataclass_params__.frozen:
            return dataclasses.replace(record, **changes) if changes else record
        vars(record).update(changes)
        return record
