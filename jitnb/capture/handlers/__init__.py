"""What each callable does during a trace. Importing a module here enters its handlers in the table."""

from jitnb.capture.handlers import (  # noqa: F401
    arrays,
    attributes,
    builtin_functions,
    calls,
    control_flow,
    custom_functions,
    dictionaries,
    iteration,
    layers,
    modules,
    objects,
    operators,
    regions,
    sequences,
    standard_library,
    subclasses,
    tensors,
    triton_launches,
    variables,
)
