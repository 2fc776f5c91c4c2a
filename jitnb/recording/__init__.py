"""The tensor half of capture: real tensors and numbers in; a graph, and the guards under which it holds, out.

The bytecode interpreter drives one `Recorder` for each segment that it traces. Nothing here knows about bytecode.
"""

from jitnb.recording.recorder import Guards, History, Recorder, Recording, is_handled, is_traceable
from jitnb.recording.refusal import Refusal

__all__ = ["Guards", "History", "Recorder", "Recording", "Refusal", "is_handled", "is_traceable"]
