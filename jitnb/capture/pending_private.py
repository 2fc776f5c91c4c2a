"""Private torch names that capture needs."""

from torch._C import _get_tracing_state as get_tracing_state
from torch._C import _log_api_usage_once as log_api_usage_once

__all__ = ["get_tracing_state", "log_api_usage_once"]
