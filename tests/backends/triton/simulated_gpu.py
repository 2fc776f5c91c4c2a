"""A stand-in for a GPU, so that the code which drives one is run on every machine.

Triton really compiles each kernel to a cubin, and its own `CompiledKernel` launches it. Only the driver underneath is
replaced: it runs the same text in the interpreter, on CPU memory. So this checks the calls that are made, their order
and their arguments. It says nothing of what the hardware does.
"""

import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from jitnb.backends.triton import devices, interpreter, target
from jitnb.backends.triton.compiling import compile_request
from jitnb.errors import KernelError
from jitnb.torch_private import TorchDispatchMode, pytree


class SimulatedGpu:
    def __init__(self, monkeypatch):
        self.waits = 0  # how often the host waited for an event
        self.launches = 0
        self.failed_assertions = 0  # on a GPU the first would be fatal, and the launch would not say so
        self.done_until = 0.0  # nothing finishes until the host waits for it
        self.capturing = None  # the actions of the CUDA graph that is being captured
        self._requests = {}
        utils = SimpleNamespace(
            load_binary=lambda *_: (None, None, 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": 2**17},
        )
        driver = SimpleNamespace(
            utils=utils,
            launcher_cls=self._launcher,
            get_current_target=lambda: GPUTarget("cuda", 80, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
        cuda = {
            "get_device_properties": lambda _: SimpleNamespace(
                name="simulated", multi_processor_count=4, major=8, minor=0
            ),
            "device": lambda _: nullcontext(),
            "stream": lambda _: nullcontext(),
            "Stream": type("Stream", (), {}),
            "current_stream": lambda: SimpleNamespace(cuda_stream=0),
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "Event": lambda enable_timing: _Event(self),
            "CUDAGraph": _Graph,
            "graph": self._capture,
        }
        for name, value in cuda.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(target, "Interpreter", devices.Gpu)
        monkeypatch.setattr(devices, "compile_request", self._compile)

    def _compile(self, request):
        compiled = compile_request(request)
        self._requests[compiled.src] = request
        return compiled

    def _launcher(self, source, metadata):
        request = self._requests[source]
        interpreted = interpreter.load(request)

        def execute(programs, arguments):
            try:
                interpreted(programs, arguments)
            except KernelError:
                self.failed_assertions += 1

        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *arguments):
            assert 0 < x < 2**31 and y == z == 1 and len(arguments) == len(source.signature)
            for (name, kind), value in zip(request.types, arguments):
                assert type(value) is (float if kind == "fp64" else int)
                assert name not in request.multiples_of_16 or value % 16 == 0, f"{name} is not aligned as promised"
            self.launches += 1
            if self.capturing is None:
                execute(x, arguments)
            else:
                self.capturing.append(lambda: execute(x, arguments))

        return launch

    @contextmanager
    def _capture(self, graph, stream, capture_error_mode):
        self.capturing = graph.actions
        try:
            with _Capture(graph.actions):
                yield
        finally:
            self.capturing = None


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self):
        assert self._gpu.capturing is None
        self._time = time.perf_counter()

    def query(self):
        return self._time <= self._gpu.done_until

    def synchronize(self):
        self._gpu.waits += 1
        self._gpu.done_until = max(self._gpu.done_until, self._time)

    def elapsed_time(self, end):
        assert end.query()
        return 1000 * (end._time - self._time)


class _Graph:
    def __init__(self):
        self.actions = []

    def replay(self):
        for action in self.actions:
            action()


class _Capture(TorchDispatchMode):
    """Keeps each ATen call, to be done again on the same memory."""

    def __init__(self, actions):
        super().__init__()
        self._actions = actions

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in function.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        results = function(*args, **(kwargs or {}))

        def again():
            if not function.is_view and "empty" not in function.name():
                for old, new in zip(pytree.tree_leaves(results), pytree.tree_leaves(function(*args, **(kwargs or {})))):
                    old.copy_(new)

        self._actions.append(again)
        return results
