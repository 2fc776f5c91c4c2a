"""The tensor half of capture: real tensors and numbers in; a graph, and the guards under which it holds, out.

The bytecode interpreter drives one `Recorder` for each segment that it traces. Nothing here knows about bytecode.
"""

from jitnb.recording.findings import Site
from jitnb.recording.inputs import is_traceable
from jitnb.recording.policy import History, mark_dynamic, mark_static
from jitnb.recording.recorder import Export, Recorder, Recording
from jitnb.recording.refusal import Refusal
from jitnb.recording.rules import is_handled
from jitnb.recording.tensor_guards import Guards
from jitnb.recording.traced_functions import TracedFunction

__all__ = [
    "Export",
    "Guards",
    "History",
    "Recorder",
    "Recording",
    "Refusal",
    "Site",
    "TracedFunction",
    "is_handled",
    "is_traceable",
    "mark_dynamic",
    "mark_static",
]
