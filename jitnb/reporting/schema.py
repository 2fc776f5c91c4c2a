"""The report's format: its name, its version, and the columns of each of its tables.

A report is a dictionary of tables, and a table is a list of rows that goes straight into a DataFrame.
"""

from __future__ import annotations

import copy
from typing import Any

FORMAT = "jitnb-report"
VERSION = 2

Row = dict[str, Any]
Facts = dict[str, Any]

# A type is the name of a plain one, a list of one type, a row's columns, or {"*": type} for any keys.
Type = str | list["Type"] | dict[str, "Type"]
_PLAIN: dict[str, tuple[type, ...]] = {
    "str": (str,),
    "int": (int,),
    "bool": (bool,),
    "number": (int, float),
    "bool?": (bool, type(None)),  # None until it has been measured
    "number?": (int, float, type(None)),
}


def _columns(kind: Type, names: str) -> dict[str, Type]:
    return dict.fromkeys(names.split(), kind)


_OWNER = _columns("str", "function function_id")
_PLACE = _columns("str", "file where code") | {"line": "int"}  # "In[3]:8" and its text; "" and 0 if unknown
_LOCATED = _OWNER | _PLACE
_BREAK = _LOCATED | _columns("str", "kind reason hint") | {"count": "int", "seconds": "number"}
_TALLIES = _columns("int", "calls graphs breaks recompiles fallbacks") | _columns("number", "seconds compile_seconds")

_VERSION_1: dict[str, dict[str, Type]] = {
    "functions": {
        **_PLACE,
        **_columns("str", "id name"),
        **_TALLIES,
        "inlined": "bool",  # its code is in the graphs of another function
    },
    "graphs": {
        **_LOCATED,
        **_columns("str", "id name backend"),
        **_columns("int", "ops calls saved_bytes eager_saved_bytes"),
        **_columns("number", "seconds compile_seconds"),
        "phases": {"*": "number"},  # seconds by compile phase
        "listings": {"*": "str"},  # the graph's text by stage
        "notes": ["str"],
    },
    "breaks": _BREAK,
    "boundaries": _BREAK,  # `backward()`, `step()`: native by design, and no fault
    "recompiles": {
        **_LOCATED,
        **_columns("str", "cause outcome caller"),
        "call": "int",
        "seconds": "number",
        "changes": [_columns("str", "name old new")],
    },
    "variants": {**_LOCATED, **_columns("str", "id graph source"), **_columns("int", "hits guards")},
    "guards": {**_LOCATED, **_columns("str", "name text variant"), "hits": "int", "routine": "bool"},
    "fallbacks": {**_LOCATED, **_columns("str", "kind reason culprit")},
    "regions": {**_LOCATED, **_columns("str", "name reason"), "reused": "bool"},
    "kernels": {
        **_OWNER,
        **_columns("str", "id graph name kind phase where boundary source"),
        **_columns("int", "calls bytes flops"),
        **_columns("number", "seconds share gb_per_second gflop_per_second"),
        "lines": ["int"],
        "places": [{"file": "str", "line": "int"}],
        "nodes": ["str"],  # their names in the graph of its phase
        "languages": ["str"],  # the first is that of `source`
    },
    # With the kernels, these add up to a function's time.
    "overheads": {**_OWNER, "name": "str", **_columns("number", "seconds share")},
    "nodes": {
        **_LOCATED,
        **_columns("str", "graph stage name op type variable module role forward_node kernel"),
        "inputs": ["str"],
        "recomputed": "bool",
    },
    "saved": {
        **_LOCATED,
        **_columns("str", "graph name node type"),
        "bytes": "int",
        "consumers": ["str"],  # nodes of the backward graph
        "needed_for": ["str"],  # what those differentiate or recompute, in the user's names where there are any
        "is_input": "bool",
    },
    # The user's source. `code` keeps its indentation here.
    "lines": {
        **_PLACE,
        **_columns(["str"], "graphs kernels"),
        **_columns("int", "breaks boundaries recompiles fallbacks"),
        **_columns("number", "seconds share"),
    },
    "verdicts": {
        **_OWNER,
        "text": "str",
        **_columns("number?", "eager_seconds compiled_seconds speedup calls_to_repay max_error"),
        "matches": "bool?",
    },
}

_FINDING: dict[str, Type] = {"module": "str", "stack": [_PLACE]}  # the lines that lead to it, innermost first
_VERSIONED: dict[str, Type] = {"version": "int", "is_earlier": "bool", "seconds_per_call": "number"}
_ADDED_IN_VERSION_2: dict[str, dict[str, Type]] = {
    "functions": {**_VERSIONED, "gain": "str"},
    "graphs": {"sizes": "str", "reused": "bool", "copies": "int"},
    "breaks": _FINDING,
    "boundaries": _FINDING,
    "fallbacks": _FINDING,
    "recompiles": {**_FINDING, "graph": "str"},
    "kernels": {"module": "str"},
    "saved": {"module": "str"},
    "modules": {
        **_OWNER,
        **_columns("str", "module kind"),
        **_columns("int", "repeats saved_bytes breaks fallbacks"),
        **_columns("number", "seconds backward_seconds python_seconds share"),
    },
    "versions": {**_OWNER, **_PLACE, **_TALLIES, **_VERSIONED},
}

TABLES = {
    name: _VERSION_1.get(name, {}) | _ADDED_IN_VERSION_2.get(name, {}) for name in _VERSION_1 | _ADDED_IN_VERSION_2
}
# The JupyterLab viewer checks and upgrades a file by the same data: see `extension/src/schema.json`.
SCHEMA: dict[str, Any] = {
    "format": FORMAT,
    "versions": [_VERSION_1, TABLES],
    # What a column holds in a report that was saved before there was one.
    "blanks": {
        **{"version": 1, "copies": 1, "seconds_per_call": 0, "is_earlier": False, "reused": False, "stack": []},
        **dict.fromkeys(("gain", "sizes", "module", "graph"), ""),
    },
}


def validate(facts: Any) -> None:
    """Raise a ValueError that says what keeps `facts` from being a report. One of an earlier version is upgraded."""
    if not isinstance(facts, dict) or facts.get("format") != FORMAT:
        raise ValueError(f'it has no "format": "{FORMAT}"')
    version = facts.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its version is {version!r}, which is no version number")
    if version > VERSION:
        raise ValueError(f"it has format version {version} and this jitnb reads up to {VERSION}: upgrade jitnb")
    tables = SCHEMA["versions"][version - 1]
    for table, columns in tables.items():
        if not isinstance(facts.get(table), list):
            raise ValueError(f"it has no list {table!r}")
        _check(facts[table], [columns], table)
    for table, columns in TABLES.items():
        if table not in tables:
            facts[table] = []
        for row in facts[table]:
            row.update({name: copy.copy(SCHEMA["blanks"][name]) for name in columns if name not in tables[table]})
    facts["version"] = VERSION


def _check(value: Any, expected: Type, path: str) -> None:
    if type(value) not in (_PLAIN[expected] if isinstance(expected, str) else (type(expected),)):
        raise ValueError(f"{path} cannot be {value!r:.60}")
    if isinstance(expected, list):
        for index, item in enumerate(value):
            _check(item, expected[0], f"{path}[{index}]")
    elif isinstance(expected, dict):
        for column, kind in (dict.fromkeys(value, expected["*"]) if "*" in expected else expected).items():
            if column not in value:
                raise ValueError(f"{path} has no {column!r}")
            _check(value[column], kind, f"{path}.{column}")
