"""What each callable does during a trace. Importing a module here enters its handlers in the table."""

from jitnb.capture.handlers import (  # noqa: F401
    attributes,
    builtin_functions,
    calls,
    dictionaries,
    iteration,
    modules,
    objects,
    operators,
    sequences,
    standard_library,
    tensors,
    triton_launches,
    variables,
)
