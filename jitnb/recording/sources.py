"""Where a value from outside a trace comes from, as a tree.

The size in `cache[3].keys.shape[2]` is

    SIZE 2 of ATTRIBUTE "keys" of ITEM 3 of VARIABLE

A `Path` is that tree alone. It is equal from one trace to the next, so it is the key for all that is remembered about
the value. A `Source` belongs to one trace, and adds the Python that reads the value and the name that the user knows.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Hashable, Iterator

_LONGEST_NAME = 120
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")  # written as the user would: `self.fc`


class Link(enum.Enum):
    """How a value is reached from its parent. The first three have no parent."""

    VARIABLE = enum.auto()  # or a constant
    ARGUMENTS = enum.auto()  # `args` or `kwargs`
    LOOP = enum.auto()  # the iterator of a `for` statement
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    SIZE = enum.auto()  # a tensor's shape, or one of its sizes or strides
    COMPUTED = enum.auto()  # any other expression


class Path:
    __slots__ = ("digest", "link", "parent", "detail")

    def __init__(self, digest: int, link: Link, parent: Path | None = None, detail: Hashable = None) -> None:
        self.digest = digest  # of the whole tree, which can be thousands of links deep
        self.link, self.parent, self.detail = link, parent, detail

    def __hash__(self) -> int:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return type(other) is Path and self.digest == other.digest

    @staticmethod
    def of(key: Hashable) -> Path:
        """The path of one of the recorder's inputs, whose key may be anything."""
        return key if isinstance(key, Path) else Path(hash(key), Link.VARIABLE)

    def part(self, link: Link, detail: Hashable = None) -> Path:
        return Path(hash((self.digest, link, detail)), link, self, detail)

    def upwards(self) -> Iterator[Path]:
        path: Path | None = self
        while path:
            yield path
            path = path.parent

    @property
    def root(self) -> Path:
        return list(self.upwards())[-1]

    @property
    def collection(self) -> Path | None:
        """The outermost sequence that this is in: `cache` for both `cache[3].keys` and `cache[3][0]`."""
        found = None
        for each in self.upwards():
            is_position = type(each.detail) is int or (type(each.detail) is str and each.detail.isdigit())
            if each.link is Link.ITEM and is_position and each.parent and each.parent.link is not Link.ARGUMENTS:
                found = each.parent
        return found

    @property
    def family(self) -> Path:
        """What is blamed when this changes. All the sizes of a tensor, or of a sequence of them, count as one."""
        if self.link is Link.SIZE and self.parent:
            return (self.parent.collection or self.parent).part(Link.SIZE)
        return self


class Source:
    """`template` is Python with "{0}" for the first parent. `label` is the same for the name that the user knows."""

    def __init__(
        self,
        template: str,
        parents: tuple[Source, ...] = (),
        label: str = "",
        constant: object = None,
        link: Link = Link.VARIABLE,
        detail: Hashable = None,
    ) -> None:
        self.template = template
        self.parents = parents
        self.constant = constant  # a source with no template stands for this object
        self.name = label
        self.is_setting = False  # such as a layer's size, which stays constant even with `dynamic=True`
        self.is_routine = False  # of no interest to the user until it changes
        self.is_unnamed = False  # until it is stored in a variable
        self.draw = 0  # the step of a random draw that it comes from
        if not parents:
            self.key = Path(hash(template) if template else id(constant), link)
            return
        first = parents[0]
        self.key = Path(hash((template, *[each.key.digest for each in parents])), link, first.key, detail)
        self.is_setting = any(each.is_setting for each in parents)
        self.is_routine, self.is_unnamed = first.is_routine, first.is_unnamed
        self.draw = max(each.draw for each in parents)
        self.name = label.format(*[each.name for each in parents])[:_LONGEST_NAME]
        if "._" in self.name:
            self.name = _MEMBER.sub(lambda m: f"[{m[1]}]" if m[1].isdigit() else f".{m[1]}", self.name)
        if self.is_of_a_loop and label.endswith("]"):
            self.name = first.name.replace("the items", "an item")

    @property
    def is_of_a_loop(self) -> bool:
        """Whether it is a part of a `for` statement's iterator that no variable has held yet."""
        return self.is_unnamed and self.key.root.link is Link.LOOP
