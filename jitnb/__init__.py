"""Compile PyTorch code in a notebook with `%%compile`, and see what the compiler did.

The names in `__all__` are public. Every submodule is internal.
"""

from importlib import import_module
from typing import Any

from jitnb import collector as _collector

__version__ = "0.1.0"

# Each name is imported on first use, so that `import jitnb` needs neither IPython nor Triton.
_HOMES = {
    "compile": "jitnb.api",
    "report": "jitnb.api",
    "reset": "jitnb.api",
    "assert_no_recompiles": "jitnb.api",
    "load_report": "jitnb.reporting",
    "disable": "jitnb.capture",
    "graph_break": "jitnb.capture",
    "region": "jitnb.capture",
    "mark_dynamic": "jitnb.recording",
    "mark_static": "jitnb.recording",
    "GraphBreakError": "jitnb.capture",
    "aot_function": "jitnb.toolkit",
    "aot_module": "jitnb.toolkit",
    "memory_efficient_fusion": "jitnb.toolkit",
    "joint_graph": "jitnb.toolkit",
    "minify": "jitnb.toolkit",
    "export": "jitnb.exporting",
    "load": "jitnb.exporting",
    "Dim": "jitnb.exporting",
    "dashboard": "jitnb.notebook.widgets",
    "step_through": "jitnb.steppers",
}

__all__ = list(_HOMES)


def _problem_with_torch() -> str:
    """Why nothing can be compiled with this torch; empty if it has every private name that jitnb needs."""
    torch = import_module("torch")
    try:
        import_module("jitnb.torch_private")
    except ImportError as error:
        missing = str(error).partition(" (")[0]
        return f"jitnb {__version__} cannot compile with torch {torch.__version__}: {missing}"
    return ""


def _load(module: str, will_compile: bool) -> Any:
    load = import_module("jitnb.loading").load
    if will_compile:
        load("jitnb.backends.cpu.runtime").start_on_launcher()
    return load(module)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jitnb' has no attribute {name!r}")
    with _collector.new_objects_born_old():
        if problem := _problem_with_torch():
            value = import_module("jitnb.uncompiled").stand_in(name, problem)
        else:
            value = getattr(_load(_HOMES[name], will_compile=name == "compile"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext jitnb`."""
    with _collector.new_objects_born_old():
        if problem := _problem_with_torch():
            import_module("jitnb.uncompiled").register(shell, problem)
        else:
            _load("jitnb.notebook.magics", will_compile=True).register(shell)
