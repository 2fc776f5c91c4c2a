"""Lets a segment that runs often skip the guards on things that have not changed since it last checked them.

Most of a model's guards ask the same of the same objects on every call: that a layer has its class and no hooks, and
that its weight has its shape. A *seal* is a copy of the words of memory that decide those guards (see `words.py`).
Native code compares them all in a few microseconds, and hands back the values that the rest of the segment needs:

    def segment(live_0, live_1, live_2):
        if (found := recall(seals.get((id(live_0),)))) is None:
            return unsealed(live_0, live_1, live_2)
        weight, bias = found
        ...  # the other guards, and then all the rest

A broken seal decides nothing: the call goes to the segment as it was first written. There is one seal for each module
that the segment is passed, so each layer that calls a region has its own. It keeps none of the user's objects alive.
"""

from __future__ import annotations

import ast
import functools
import re
import sys
import threading
from array import array
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

from torch import nn

from jitnb.capture import limits
from jitnb.capture.running import words
from jitnb.capture.tracing.values import is_literal
from jitnb.writing import tuple_text

# Takes a seal's table, or None. Gives the table's objects if all its words are as they were, and otherwise None.
Recall = Callable[[bytes | None], tuple[object, ...] | None]

_VARIABLE = re.compile(r"\w+__\d+")


@dataclass(frozen=True, eq=False)
class Check:
    """One line of a segment's guards."""

    line: str
    rule: words.Rule | None
    operands: tuple[str, ...]  # variables, the segment's globals, or literals
    result: str = ""  # the variable that it sets


@dataclass(frozen=True)
class _Seal:
    table: bytes  # the number of words and of objects, the address and content of each word, and the objects' addresses
    found: list[object]  # from `Sealer._found`. It keeps the literals alive, so that no other value gets their address


class Sealer:
    """Makes the seals of one segment. `write(opening, checks)` gives the segment's source with other guards."""

    def __init__(
        self,
        parameters: list[str],
        checks: list[Check],
        write: Callable[[list[str], list[str]], str],
        namespace: dict[str, Any],
        load_recall: Callable[[], Recall],
    ) -> None:
        self.due = limits.RUNS_BEFORE_SEALING  # the run from which the unsealed segment calls `note`
        self._parameters, self._checks, self._write = parameters, checks, write
        self._namespace, self._load_recall = namespace, load_recall
        self._modules: list[str] = []  # the parameters whose ids are a seal's key
        self._sealed: dict[Hashable, list[Check]] = {}  # in groups that have the same words
        self._results: list[str] = []  # the variables that those set
        self._recalled: list[str] = []  # the variables that `recall` gives
        self._restless: set[Check] = set()  # whose words have changed from one run to the next
        self._seals: dict[tuple[int, ...], _Seal] = {}
        self._tables: dict[tuple[int, ...], bytes] = {}  # of those seals that are no longer on trial
        self._made = 0
        self._is_busy = threading.Lock()

    def note(self, variables: dict[str, object]) -> None:
        """All the guards have just held, with these local variables."""
        if not self._is_busy.locked():
            with self._is_busy:
                self._renew_seal(variables)

    def _renew_seal(self, variables: dict[str, object]) -> None:
        """Another thread may have changed something since the guards ran.

        So a new seal is on trial until it has stayed whole through one more run of them, which has found the same
        objects. That also shows which words change all the time.
        """
        if not self._sealed and not self._divide(variables):
            return
        key = tuple(id(variables[each]) for each in self._modules)
        trial = None if self._tables.pop(key, None) else self._seals.get(key)
        if trial and trial.found == self._found(variables) and self._namespace["recall"](trial.table) is not None:
            self._tables[key] = trial.table
            return
        self._seals.pop(key, None)
        if trial and self._find_restless(trial, variables) and not self._divide(variables):
            return
        if len(self._seals) >= limits.SEALS_KEPT:
            self._forget()
        if seal := self._seal(variables):
            self._seals[key] = seal
        self._made += 1
        self.due = max(self.due, (self._made - limits.FREE_SEALS) * limits.RUNS_PER_SEAL)

    def _forget(self) -> None:
        self._tables.clear()
        self._seals.clear()

    def _divide(self, variables: Mapping[str, object]) -> bool:
        """Choose the checks that seals are to cover, and give the segment code without them, if they are enough."""
        self._forget()
        namespace, segment = self._namespace, self._namespace["segment"]
        if "unsealed" not in namespace:
            namespace.update(recall=self._load_recall(), unsealed=FunctionType(segment.__code__, namespace))
            self._modules = [each for each in self._parameters if issubclass(type(variables[each]), nn.Module)]
            # A function may have its model in a closure or a global.
            self._modules = self._modules or [x for x in self._parameters[:1] if type(variables[x]) is FunctionType]
        tables = f"seals_{len(namespace)}"  # a new name, since another thread may be starting on the earlier code
        namespace[tables] = self._tables = {}
        unsettled, sealed = set(variables) - set(self._modules), set()
        for check in self._checks:
            is_settled = check not in self._restless and unsettled.isdisjoint(check.operands)
            if is_settled and self._addresses(check, variables) is not None:
                sealed.add(check)
                unsettled.discard(check.result)
        if len(sealed) < limits.CHECKS_WORTH_A_SEAL:
            segment.__code__, self.due = namespace["unsealed"].__code__, sys.maxsize
            return False
        needed, kept = set(_VARIABLE.findall(self._write([], []))), []
        for check in reversed(self._checks):
            is_made_anew = check.result in needed and type(variables[check.result]) is MappingProxyType
            if check not in sealed or is_made_anew:
                kept.append(check.line)
                needed.update(_VARIABLE.findall(check.line))
                needed.discard(check.result)
        self._recalled = [check.result for check in self._checks if check.result in needed]
        self._results = [check.result for check in self._checks if check in sealed and check.result]
        self._sealed = {}
        for check in filter(sealed.__contains__, self._checks):
            is_plain_lookup = check.rule is words.of_entry and check.operands[1] not in variables
            key = check.rule, check.operands[: 1 if is_plain_lookup else None], not is_plain_lookup and check.result
            self._sealed.setdefault(key, []).append(check)
        opening = [
            f"if (found := recall({tables}.get({tuple_text([f'id({each})' for each in self._modules])}))) is None:",
            f"    return unsealed({', '.join(self._parameters)})",
            f"[{', '.join(self._recalled)}] = found",
        ]
        module = compile(self._write(opening, kept[::-1]), segment.__code__.co_filename, "exec")
        segment.__code__ = next(each for each in module.co_consts if type(each) is CodeType)
        return True

    def _addresses(self, check: Check, variables: Mapping[str, object]) -> words.Addresses:
        if check.rule is None:
            return None
        scope = self._namespace
        operands = [variables[x] if x in variables else scope[x] if x in scope else _literal(x) for x in check.operands]
        return check.rule(variables.get(check.result), *operands)

    def _seal(self, variables: Mapping[str, object]) -> _Seal | None:
        addresses = words.of_dictionary(self._namespace) or []  # the constants that the checks compare with
        for group in self._sealed.values():
            if (more := self._addresses(group[0], variables)) is None:
                return None
            addresses += more
        distinct = dict.fromkeys(addresses)
        table = array("Q", [len(distinct), len(self._recalled)])
        table.extend(word for address in distinct for word in (address, words.read(address)))
        table.extend(id(variables[each]) for each in self._recalled)
        return _Seal(table.tobytes(), self._found(variables))

    def _found(self, variables: Mapping[str, object]) -> list[object]:
        """The results of the sealed checks: each literal, and the id of anything else that is not new on every run."""
        results = map(variables.__getitem__, self._results)
        return [each if is_literal(each) else id(each) for each in results if type(each) is not MappingProxyType]

    def _find_restless(self, broken: _Seal, variables: Mapping[str, object]) -> bool:
        count, _, *rest = array("Q", broken.table)
        before = dict(zip(rest[: 2 * count : 2], rest[1 : 2 * count : 2]))
        has_changed = lambda address: address in before and before[address] != words.read(address)
        found = [x for x in self._sealed.values() if any(map(has_changed, self._addresses(x[0], variables) or ()))]
        self._restless.update(*found)
        return bool(found)


_literal = functools.lru_cache(maxsize=4096)(ast.literal_eval)
