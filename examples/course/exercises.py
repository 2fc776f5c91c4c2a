"""The two helpers of the course."""

import itertools
import types
from contextlib import contextmanager

import jitnb

_copies = itertools.count(1)


def compile_anew(function, **options):
    """As `jitnb.compile`, but starting with no graphs, however often the cell has been run.

    jitnb recognises a function that it has compiled before, and reuses those graphs. So this compiles a renamed copy.
    """
    name = f"{function.__name__.strip('<>')}_copy{next(_copies)}"
    code = function.__code__.replace(co_name=name, co_qualname=name)
    copy = types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)
    return jitnb.compile(copy, **options)


@contextmanager
def check():
    """Turns the assertions of an exercise into a verdict."""
    try:
        yield
    except AssertionError as error:
        print(f"Not yet: {str(error).strip()}")
    except Exception as error:
        print(f"Not yet. Your answer raised {type(error).__name__}: {error}")
    else:
        print("Correct.")
