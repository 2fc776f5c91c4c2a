"""The report's format: its name, its version, and the columns of each of its tables.

A report is a dictionary of tables, and a table is a list of rows that goes straight into a DataFrame.
A later release may add tables and columns without changing the version.
"""

from __future__ import annotations

from typing import Any

FORMAT = "jitnb-report"
VERSION = 1

Row = dict[str, Any]
Facts = dict[str, Any]

_NUMBER = (int, float)
_MEASURED = (int, float, type(None))  # None until it has been measured


def _columns(kind: type | tuple[type, ...], names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


_OWNER = _columns(str, "function function_id")
_PLACE = {**_columns(str, "file where code"), "line": int}  # "In[3]:8" and its text; "" and 0 if unknown
_LOCATED = {**_OWNER, **_PLACE}
_BREAK = {**_LOCATED, **_columns(str, "kind reason hint"), "count": int, "seconds": _NUMBER}

TABLES: dict[str, dict[str, Any]] = {
    "functions": {
        **_PLACE,
        **_columns(str, "id name"),
        **_columns(int, "calls graphs breaks recompiles fallbacks"),
        **_columns(_NUMBER, "seconds compile_seconds"),
        "inlined": bool,  # its code is in the graphs of another function
    },
    "graphs": {
        **_LOCATED,
        **_columns(str, "id name backend"),
        **_columns(int, "ops calls saved_bytes eager_saved_bytes"),
        **_columns(_NUMBER, "seconds compile_seconds"),
        **_columns(dict, "phases listings"),  # seconds by compile phase; the graph's text by stage
        "notes": list,
    },
    "breaks": _BREAK,
    "boundaries": _BREAK,  # `backward()`, `step()`: native by design, and no fault
    "recompiles": {
        **_LOCATED,
        **_columns(str, "cause outcome caller"),
        "call": int,
        "seconds": _NUMBER,
        "changes": list,  # of name, old, new
    },
    "variants": {**_LOCATED, **_columns(str, "id graph source"), **_columns(int, "hits guards")},
    "guards": {**_LOCATED, **_columns(str, "name text variant"), "hits": int, "routine": bool},
    "fallbacks": {**_LOCATED, **_columns(str, "kind reason culprit")},
    "regions": {**_LOCATED, **_columns(str, "name reason"), "reused": bool},
    "kernels": {
        **_OWNER,
        **_columns(str, "id graph name kind phase where boundary source"),
        **_columns(int, "calls bytes flops"),
        **_columns(_NUMBER, "seconds share gb_per_second gflop_per_second"),
        # Line numbers; the same as file and line; node names in the graph of its phase; the first is `source`'s.
        **_columns(list, "lines places nodes languages"),
    },
    # With the kernels, these add up to a function's time.
    "overheads": {**_OWNER, "name": str, **_columns(_NUMBER, "seconds share")},
    "nodes": {
        **_LOCATED,
        **_columns(str, "graph stage name op type variable module role forward_node kernel"),
        "inputs": list,
        "recomputed": bool,
    },
    "saved": {
        **_LOCATED,
        **_columns(str, "graph name node type"),
        "bytes": int,
        "consumers": list,  # nodes of the backward graph
        "needed_for": list,  # what those differentiate or recompute, in the user's names where there are any
        "is_input": bool,
    },
    # The user's source. `code` keeps its indentation here; `graphs` and `kernels` hold ids.
    "lines": {
        **_PLACE,
        **_columns(list, "graphs kernels"),
        **_columns(int, "breaks boundaries recompiles fallbacks"),
        **_columns(_NUMBER, "seconds share"),
    },
    "verdicts": {
        **_OWNER,
        **_columns(str, "text"),
        **_columns(_MEASURED, "eager_seconds compiled_seconds speedup calls_to_repay max_error"),
        "matches": (bool, type(None)),
    },
}

# Columns that hold more than plain values: the type of each item, or the columns of each nested row.
_NESTED: dict[str, Any] = {
    "changes": _columns(str, "name old new"),
    "places": {"file": str, "line": int},
    "phases": _NUMBER,
    "lines": int,
}


def validate(facts: Any) -> None:
    """Raise a ValueError that says what keeps `facts` from being a report of this version."""
    if not isinstance(facts, dict) or facts.get("format") != FORMAT:
        raise ValueError(f'it has no "format": "{FORMAT}"')
    version = facts.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its version is {version!r}, which is no version number")
    if version > VERSION:
        raise ValueError(f"it has format version {version} and this jitnb reads up to {VERSION}: upgrade jitnb")
    for table, columns in TABLES.items():
        if not isinstance(facts.get(table), list):
            raise ValueError(f"it has no list {table!r}")
        for index, row in enumerate(facts[table]):
            _validate_value(row, columns, f"{table}[{index}]")


def _validate_value(value: Any, expected: Any, path: str) -> None:
    if not isinstance(value, dict if isinstance(expected, dict) else expected):
        raise ValueError(f"{path} cannot be {value!r:.60}")
    if not isinstance(expected, dict):
        return
    for column, kind in expected.items():
        if column not in value:
            raise ValueError(f"{path} has no {column!r}")
        _validate_value(value[column], kind, f"{path}.{column}")
        if kind in (list, dict):
            for item in value[column].values() if kind is dict else value[column]:
                _validate_value(item, _NESTED.get(column, str), f"an item of {path}.{column}")
