"""Private torch names that the autograd stage needs."""

import torch
from torch.fx import _lazy_graph_module
from torch.utils import checkpoint

BelowAutograd = torch._C._AutoDispatchBelowAutograd
DisableAutocast = torch._C._DisableAutocast
LazyGraphModule = _lazy_graph_module._LazyGraphModule
StopRecomputation = checkpoint._StopRecomputationError
current_autograd_node = torch._C._current_autograd_node
force_view_replay = torch.autograd._force_original_view_tracking
increment_versions = torch._C._increment_version
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_backward_keeping_graph = torch._C._autograd._get_current_graph_task_keep_graph
is_dispatched = torch._C._dispatch_has_kernel
has_storage = torch._C._has_storage
next_sequence_number = torch.autograd._get_sequence_nr
pause_saved_tensor_hooks = torch._C._autograd._saved_tensors_hooks_set_tracing
set_grad_enabled = torch._C._set_grad_enabled
top_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
