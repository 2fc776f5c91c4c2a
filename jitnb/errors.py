"""The two exceptions by which a later stage tells an earlier one that eager PyTorch must take over."""


class Unsupported(Exception):
    """A known limit, and no bug: the graph runs as it was captured, and the report gives this message."""


class KernelError(RuntimeError):
    """A kernel's check failed. The caller runs the same operations eagerly, which raises eager's own exception."""
