"""What `compile` returns, and what a `%%compile` cell defines, serves wherever the original did."""

import abc
import contextlib
import copy
import functools
import gc
import inspect
import io
import pickle

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from IPython.core.interactiveshell import InteractiveShell
from torch import fx, nn
from traitlets.config import Config

import jitnb


def _halve(x, shift=1.0, *, scale=0.5):
    """Half of x, shifted."""
    return x * scale + shift


class _Steps:
    def __init__(self):
        self.steps, self.factor = [torch.sin, torch.exp], 2.0

    def __len__(self):
        return len(self.steps)

    def __call__(self, x, shift=0):
        return functools.reduce(lambda y, step: step(y), self.steps, x) * self.factor + shift


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x, *, gain=2.0):
        return F.relu(self.layer(x)) * gain


def _in_notebook(compile, compiled_cell, later_cell):
    """The value of a cell that follows a `%%compile` cell."""
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}), user_ns={"x": torch.ones(2)})
    shell.restore_sys_module_state()
    magic = "%%compile -q\n" * (compile is jitnb.compile)
    with contextlib.redirect_stdout(io.StringIO()):
        shell.run_cell("import torch, inspect, torch.nn.functional as F\n%load_ext jitnb").raise_error()
        shell.run_cell(magic + inspect.cleandoc(compiled_cell)).raise_error()
        shell.run_cell(f"result = {later_cell}").raise_error()
    return shell.user_ns["result"]


def case_functions_pickle_and_copy(compile):
    """A compiled callable pickles if the original does, before and after its first call."""
    x, seen = torch.ones(2), []
    for original in (F.silu, _halve, torch.tanh, functools.partial(_halve, scale=3), _Steps(), _Block().forward):
        f = compile(original)
        for _ in range(2):
            copies = [pickle.loads(module.dumps(f)) for module in (pickle, cloudpickle)]
            seen += [each(x) for each in (f, copy.copy(f), copy.deepcopy(f), *copies)]
    return seen


def case_model_with_compiled_parts_is_saved_whole(compile):
    block, file = _Block(), io.BytesIO()
    block.act = compile(F.gelu)
    model = compile(nn.Sequential(compile(block), nn.Tanh()))
    before = model(torch.ones(2))
    torch.save([model, block], file)
    loaded, part = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return before, loaded(torch.ones(2)), part.act(before), loaded[0] is part, b"jitnb" in file.getvalue()


def case_function_is_seen_as_the_original(compile):
    f = compile(_halve)
    facts = inspect.getfullargspec(f), inspect.signature(f), inspect.getsource(f), inspect.getfile(f), repr(f)
    return f(torch.ones(2)), str(facts), inspect.isfunction(f), f.__defaults__, f.__doc__, list(vars(f))


def case_changing_a_functions_defaults_changes_its_calls(compile):
    f = compile(lambda x, k=2: x * k)
    before = f(torch.ones(2))
    f.__defaults__ = (5,)
    return before, f(torch.ones(2))


def case_callable_object_keeps_its_attributes_and_methods(compile):
    f = compile(_Steps())
    before = f(torch.ones(2))
    f.factor = 5.0
    return before, f(torch.ones(2)), len(f), isinstance(f, _Steps), str(inspect.signature(f))


def case_only_what_was_a_method_is_given_self(compile):
    class Holder:
        gain = 3
        builtin = compile(torch.tanh)
        instance = compile(_Steps())
        static = compile(staticmethod(_halve))
        of_class = compile(classmethod(lambda cls, x: x * cls.gain))
        method = compile(lambda self, x: x + self.gain)

    names = "builtin", "instance", "static", "of_class", "method"
    return [getattr(Holder(), name)(torch.ones(2)) for name in names]


def case_dropping_a_compiled_object_finalises_nothing(compile):
    closed = []

    class Owner:
        def __call__(self, x):
            return x * 2

        def __del__(self):
            closed.append(True)

    owner = Owner()
    result = compile(owner)(torch.ones(2))
    gc.collect(0)
    return result, len(closed)


@pytest.mark.breaks("native_call")
@pytest.mark.no_kernels
def case_scripted_module_can_be_compiled(compile):
    return compile(torch.jit.trace(nn.Tanh(), torch.ones(2)))(torch.ones(2))


def case_compiled_things_can_be_scripted(compile):
    act = F.relu

    def closure(x):
        return act(x) * 3

    x, model = torch.ones(2), compile(nn.Sequential(compile(nn.Linear(2, 2)), nn.Tanh()))
    return model(x), torch.jit.script(model)(x), torch.jit.script(compile(closure))(x)


@pytest.mark.falls_back("unsupported")
def case_fx_traces_compiled_parts(compile):
    """Feature extractors trace with a subclass of `Tracer` that notes the path of each module that is called."""

    class Paths(fx.Tracer):
        def call_module(self, module, *rest):
            paths.append(self.path_of_module(module))
            return super().call_module(module, *rest)

    paths, x = [], torch.ones(2)
    model = compile(nn.Sequential(compile(_Block()), compile(nn.Linear(2, 2)), nn.Tanh()))
    before = model(x)
    graph = Paths().trace(model)
    roots = [fx.symbolic_trace(each) for each in (model[0], compile(_halve))]
    return before, fx.GraphModule(model, graph)(x), paths, [each.code for each in roots], str(graph)


def case_compiled_graph_module_can_be_edited(compile):
    traced = compile(fx.symbolic_trace(lambda x: torch.sin(x) + 1))
    before = traced(torch.ones(2))
    traced.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.cos
    traced.recompile()
    return before, traced(torch.ones(2))


def case_compiled_modules_stack(compile):
    models = [compile(_Block()) for _ in range(2)]
    return models[0](torch.ones(2)), torch.func.stack_module_state(models)[0]


def case_class_registries_are_untouched(compile):
    """Neither `__init_subclass__` nor a metaclass hears of a compile."""
    registered = []

    class Registering(abc.ABCMeta):
        def __init__(cls, name, *rest, **keywords):
            registered.append(name)

    class Base(nn.Module, metaclass=Registering):
        def __init_subclass__(cls, *, key):
            registered.append(key)

    class Small(Base, key="small"):
        def forward(self, x):
            return x * 2

    return compile(Small())(torch.ones(2)), registered


def case_parametrized_weight_is_assigned(compile):
    model = nn.utils.parametrizations.weight_norm(compile(nn.Linear(2, 2, bias=False)))
    model.weight = torch.eye(2)
    return model(torch.ones(2)).tanh(), compile(lambda x: model(x).tanh())(torch.ones(2))


def case_copies_keep_load_hooks(compile):
    model = compile(_Block())
    model.register_load_state_dict_pre_hook(lambda *args: None)
    copies = copy.deepcopy(model), pickle.loads(cloudpickle.dumps(model))
    return model(torch.ones(2)), [str(each.load_state_dict(model.state_dict())) for each in copies]


def case_hook_is_given_the_module_that_it_was_set_on(compile):
    first, second, seen = _Block(), compile(_Block()), []
    names = {first: "first", second: "second"}
    first.register_forward_hook(lambda module, args, y: seen.append(names[module]))
    second.register_forward_pre_hook(lambda module, args: seen.append(names[module]))
    second.register_forward_hook(lambda module, args, y: y + (module is second))
    x = torch.ones(2)
    return compile(first)(x), second(x), compile(lambda x: second(x) * 2)(x), seen


@pytest.mark.breaks("backward_hook")
def case_backward_hook_is_given_the_module_that_it_was_set_on(compile):
    model, seen = compile(_Block()), []
    model.register_full_backward_hook(lambda module, *gradients: seen.append(module is model))
    model(torch.ones(2, requires_grad=True)).sum().backward()
    return seen, model.layer.weight.grad


@pytest.mark.breaks("unsupported_code")
@pytest.mark.no_kernels
def case_magics_see_a_functions_locals(compile):
    cell = """
    def f(v, size):
        w = v * 2
        timed = %time w.sum()
        lines = !echo {size}
        return timed, list(lines)
    """
    return _in_notebook(compile, cell, "f(x, 7)")


_DEFINITIONS = """
def act(v, gain: float = 2.0):
    return F.relu(v) * gain

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, v, shift: int = 1):
        return act(F.silu(self.layer(v))) + shift
"""


def case_cells_definitions_can_be_scripted(compile):
    return _in_notebook(
        compile, _DEFINITIONS, "[f(x) for f in (Net(), torch.jit.script(act), torch.jit.script(Net()))]"
    )


@pytest.mark.falls_back("unsupported")
def case_cells_definitions_can_be_traced(compile):
    tracers = "(lambda f: f, lambda f: torch.jit.trace(f, x), torch.fx.symbolic_trace)"
    return _in_notebook(compile, _DEFINITIONS, f"[trace(f)(x) for f in (act, Net()) for trace in {tracers}]")


def case_traced_code_reads_a_compiled_functions_signature(compile):
    cell = _DEFINITIONS + "def count(model, v): return model(v) * len(inspect.signature(model.forward).parameters)"
    return _in_notebook(compile, cell, "count(Net(), x)")
