"""The half of capture that deals with tensors. It builds a graph, and the guards under which that graph is right.

The bytecode interpreter makes one `Recorder` for each segment that it traces. Nothing here knows about bytecode. The
recorder works on *fakes*, which are tensors with a shape, strides and a dtype but no data:

    recorder = Recorder(InputHistory())
    x = recorder.add_tensor(torch.ones(4, 3), key, "x", "user", origin)   # a fake
    y = recorder.call(torch.sum, (x, 0), {}, origin)                      # a fake of shape (3,), and one node
    recorder.finish([y]).graph                                            # def forward(x): return (torch.sum(x, 0),)
    recorder.guards(spell, bind)                                          # x is float32, shape (4, 3), contiguous
"""

from jitnb.recording.findings import DataSite
from jitnb.recording.inputs import is_traceable
from jitnb.recording.policy import InputHistory, mark_dynamic, mark_static
from jitnb.recording.recorder import Export, Recorder, Recording
from jitnb.recording.refusal import Refusal
from jitnb.recording.rules import is_handled
from jitnb.recording.tensor_guards import Guards
from jitnb.recording.traced_functions import TracedFunction

__all__ = [
    "Export",
    "Guards",
    "InputHistory",
    "Recorder",
    "Recording",
    "Refusal",
    "DataSite",
    "TracedFunction",
    "is_handled",
    "is_traceable",
    "mark_dynamic",
    "mark_static",
]
