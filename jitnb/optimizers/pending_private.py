"""Private torch names that the fused optimizer steps need."""

from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

global_step_hooks = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
