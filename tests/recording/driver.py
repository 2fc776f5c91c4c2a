"""A stand-in for the bytecode interpreter: it runs a function under a torch function mode that feeds a `Recorder`."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from jitnb.journal.origin import Origin
from jitnb.recording import InputHistory, Recorder, is_handled
from jitnb.recording.guards import failures

ORIGIN = Origin("cell", 1)


class _Feed(TorchFunctionMode):
    def __init__(self, recorder):
        self.recorder = recorder

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "__get__":
            return self.recorder.get_attribute(args[0], function.__self__.__name__, ORIGIN)
        if not is_handled(function):
            function = getattr(torch.Tensor, function.__name__, function)
        return self.recorder.call(function, args, kwargs or {}, ORIGIN)


class Variant:
    """One trace of `body(recorder, *inputs)`, with its guards compiled as a segment would compile them."""

    def __init__(self, body, args, history=None, dynamic=None):
        recorder = Recorder(InputHistory() if history is None else history, dynamic)
        inputs = [self._add(recorder, index, arg) for index, arg in enumerate(args)]
        leaves, self.structure = pytree.tree_flatten(body(recorder, *inputs))
        made = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and recorder.key_of(leaf) is None]
        self.recording = recorder.finish(made)
        self.namespace = {"graph": self.recording.graph or (lambda: ())}
        spell = lambda key: f"arg{key}"
        self.guards = recorder.guards(spell, self._bind)

        def rebuild(leaf):
            if not isinstance(leaf, torch.Tensor):
                return recorder.source(leaf, spell, self._bind)
            key = recorder.key_of(leaf)
            return f"outs[{[id(x) for x in made].index(id(leaf))}]" if key is None else spell(key)

        lines = [
            f"def segment({', '.join(map(spell, range(len(args))))}):",
            f"try: assert {' and '.join(self.guards.conditions) or True}",
            "except Exception: return None",
            f"outs = graph({', '.join(self.guards.arguments)})",
            *self.guards.epilogue,
            f"return [{', '.join(map(rebuild, leaves))}]",
        ]
        exec("\n    ".join(lines), self.namespace)

    @staticmethod
    def _add(recorder, index, arg):
        name = "xyzuvw"[index] if index < 6 else f"arg{index}"
        if isinstance(arg, torch.Tensor):
            return recorder.add_tensor(arg, index, name, "user", ORIGIN)
        return recorder.add_number(arg, index, name, ORIGIN)

    def _bind(self, value, hint):
        name = f"{hint}_{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def changes(self, *args):
        scope = self.namespace | {f"arg{index}": arg for index, arg in enumerate(args)}
        failed = failures(self.guards.checks, lambda source: source.template, scope)
        return [(guard.name, guard.old, guard.show(found)) for guard, found in failed]


class Traced:
    """`function`, traced again whenever no variant's guards hold. With `direct`, it takes the recorder first."""

    def __init__(self, function, dynamic=None, direct=False):
        self.function, self.dynamic, self.direct = function, dynamic, direct
        self.history, self.variants = InputHistory(), []

    def _body(self, recorder, *inputs):
        if self.direct:
            return self.function(recorder, *inputs)
        with _Feed(recorder):
            return self.function(*inputs)

    def __call__(self, *args):
        for variant in self.variants:
            if (leaves := variant.namespace["segment"](*args)) is not None:
                return pytree.tree_unflatten(leaves, variant.structure)
        variant = Variant(self._body, args, self.history, self.dynamic)
        self.variants.append(variant)
        leaves = variant.namespace["segment"](*args)
        assert leaves is not None, f"a new variant's guards fail: {variant.changes(*args)}"
        return pytree.tree_unflatten(leaves, variant.structure)
