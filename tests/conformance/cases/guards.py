"""Anything a function reads may change between calls."""

import torch
from torch import nn

_OFFSET = 1
_SQUASH = torch.relu


def case_globals_rebound(compile):
    """Rebinding a global number or a global callable takes effect on the next call."""
    global _OFFSET, _SQUASH

    def f(x):
        return _SQUASH(x) + _OFFSET

    saved = _OFFSET, _SQUASH
    try:
        g = compile(f)
        x = torch.tensor([-2.0, 3.0])
        outs = [g(x)]
        _OFFSET = 5
        outs.append(g(x))
        _SQUASH = lambda t: t * t
        outs.append(g(x))
        _SQUASH = lambda t: -t
        outs.append(g(x))
    finally:
        _OFFSET, _SQUASH = saved
    return outs + [g(x)]


def case_class_attribute_changed(compile):
    """Attribute lookup follows changes on the base class, the subclass and the instance."""

    class Base:
        gain = 2

    class Derived(Base):
        pass

    settings = Derived()

    def f(x):
        return x * settings.gain, x + Derived.gain

    g = compile(f)
    x = torch.arange(3.0)
    outs = [g(x)]
    for owner, value in ((Base, 3), (Derived, 5), (settings, 7)):
        owner.gain = value
        outs.append(g(x))
    del settings.gain, Derived.gain
    return outs + [g(x)]


def case_tensor_attribute_replaced(compile):
    """After a module's tensor attribute is replaced, calls use the new tensor and leave the old one."""
    meter = nn.Module()
    meter.total = torch.zeros(3)

    def f(x):
        meter.total.add_(x)
        return meter.total * 2

    g = compile(f)
    outs = [g(torch.ones(3)), g(torch.ones(3))]
    old, meter.total = meter.total, torch.full((3,), 50.0)
    outs.append(g(torch.ones(3)))
    return outs, old, meter.total


def case_forward_hooks_added_later(compile):
    """Forward hooks run from the moment they are added until they are removed."""
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    log = []

    def before(module, args):
        log.append("before")
        return (args[0] * 2,)

    def after(module, args, out):
        log.append("after")
        return out + 10

    def f(x):
        return net(x)

    g = compile(f)
    x = torch.ones(2, 3)
    outs = [g(x)]
    handles = [net[1].register_forward_hook(after)]
    outs.append(g(x))
    handles.append(net[0].register_forward_pre_hook(before))
    outs.append(g(x))
    for handle in handles:
        handle.remove()
    return outs + [g(x)], log


def case_train_eval_toggled(compile):
    """The training flag of a nested module decides its output and its buffer updates."""
    norm = nn.BatchNorm1d(2)
    net = nn.Sequential(nn.Identity(), nn.Sequential(norm))

    def f(x):
        return net(x)

    g = compile(f)
    x = torch.tensor([[1.0, 8.0], [3.0, 2.0], [8.0, 5.0]])
    result = []
    for module, training in ((net, True), (net, False), (net, True), (norm, False)):
        module.train(training)
        result.append((g(x), [b.clone() for b in norm.buffers()]))
    return result


def case_instance_forward_patched(compile):
    """Patching forward on one module instance, and undoing the patch, are both noticed."""
    act = nn.ReLU()

    def f(x):
        return act(x) + 1

    g = compile(f)
    x = torch.tensor([-3.0, 4.0])
    outs = [g(x)]
    act.forward = lambda t: t.abs() * 2
    outs.append(g(x))
    del act.forward
    return outs + [g(x)]


def case_same_code_other_defaults(compile):
    """Callables that share code but differ in default values are told apart."""

    def f(x, step):
        return step(x + 1)

    steps = [lambda t, by=n, *, plus=-n: t * by + plus for n in (2, 3, 4)]
    g = compile(f)
    x = torch.arange(3.0)
    outs = [g(x, step) for step in steps]
    steps[0].__defaults__ = (9,)
    outs.append(g(x, steps[0]))
    steps[0].__kwdefaults__["plus"] = 100
    return outs + [g(x, steps[0])]


def case_default_dtype_changed(compile):
    """Factories and integer-to-float promotion follow the current default dtype."""

    def f(counts):
        return torch.full((2,), 0.5), counts / 4, counts * 1.5

    saved = torch.get_default_dtype()
    try:
        g = compile(f)
        outs = []
        for dtype in (torch.float32, torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            outs.append(g(torch.arange(3)))
    finally:
        torch.set_default_dtype(saved)
    return outs


def case_grad_mode_changed(compile):
    """Grad mode, inference mode and the input's requires_grad are checked on every call."""

    def f(x):
        return x * (3 if torch.is_grad_enabled() else 5)

    g = compile(f)
    x = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        outs = [g(x)]
    outs += [g(x.detach()), g(x)]
    with torch.inference_mode():
        outs.append(g(x))
    outs[2].sum().backward()
    return [(y.detach().clone(), y.requires_grad) for y in outs], x.grad


def case_inputs_start_to_overlap(compile):
    """Code first run on separate inputs stays right when later inputs overlap in memory."""

    def f(target, watched):
        before = watched.sum()
        target.sub_(10)
        return before, watched * 2

    g = compile(f)
    result = [g(torch.arange(3.0), torch.arange(3.0))]
    for start in (3, 1, 2, 0):
        pool = torch.arange(6.0)
        result.append((g(pool[:3], pool[start : start + 3]), pool))
    return result


def case_float_argument_keeps_changing(compile):
    """A float argument is never stale, whichever kind of operator consumes it."""

    def f(x, cap):
        return (x * cap).clamp(max=cap) + torch.nn.functional.leaky_relu(x, cap)

    g = compile(f)
    result = []
    for cap in (0.5, 1.5, 2.25, 0.125, 1.5):
        x = torch.tensor([-2.0, 0.25, 0.75, 4.0], requires_grad=True)
        y = g(x, cap)
        y.sum().backward()
        result.append((y, x.grad))
    return result


def case_equal_scalars_are_not_identical(compile):
    """Scalars that compare equal but differ in type or in the sign of zero are told apart."""

    def f(flags, s):
        return flags * s, torch.copysign(torch.ones(2), torch.full((2,), float(s)))

    g = compile(f)
    flags = torch.tensor([True, False])
    return [g(flags, s) for s in (0.0, -0.0, 1, True, 1.0)]
