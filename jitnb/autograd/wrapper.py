"""Generates the Python function that calls the forward graph and makes its results behave as eager's would.

It writes new values to inputs, takes the views that the program returned, and gives each stage its autograd node.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitnb.autograd import nodes
from jitnb.autograd.passes import keep_history
from jitnb.autograd.plan import (
    Detached,
    InputBefore,
    InputNow,
    Joint,
    Literal,
    Result,
    RetakenView,
    Spent,
    Stage,
    StandIn,
    Value,
    Write,
)
from jitnb.autograd.runtime import GraphRuntime, StageRunner, attach_function
from jitnb.autograd.spent import PendingBackward, add_function, spend_function
from jitnb.autograd.split import Backward, Split
from jitnb.autograd.views import ViewCall
from jitnb.autograd.writes import undoing_writes
from jitnb.graphs.notes import role_of
from jitnb.torch_private import DisableAutocast, increment_versions, set_grad_enabled, use_count
from jitnb.writing import FunctionWriter, tuple_text


def build_wrapper(
    joint: Joint,
    split: Split,
    forward: Callable[..., object],
    runners: Sequence[StageRunner],
    runtime: GraphRuntime | None,
) -> tuple[Callable[..., Any], str]:
    """The function and its source. Where there is nothing to do, that is `forward` itself and no source."""
    writer = _Writer(joint, split)
    if writer.is_needless():
        return forward, ""
    source = writer.write(forward, runners, runtime)
    return writer.define("run", source, "<jitnb autograd wrapper>"), source


class _Writer(FunctionWriter):
    def __init__(self, joint: Joint, split: Split) -> None:
        super().__init__(["run", *(node.name for node in (*split.inputs, *split.outputs))])
        self.joint, self.split = joint, split
        self.results = nodes.outputs(joint.graph)
        self.names: dict[Value, str] = {}
        self.calls: dict[tuple[str, ViewCall], str] = {}
        self.grad_enabled = joint.grad_enabled
        self.switches_grad = False
        self.differentiable = any(nodes.is_tensor(node) and nodes.value(node).requires_grad for node in split.inputs)

    def is_needless(self) -> bool:
        joint = self.joint
        in_order = joint.outputs == [Result(position) for position in range(len(self.split.outputs))]
        pauses_a_mode = joint.autocast or joint.grad_enabled and self.differentiable
        return in_order and not (pauses_a_mode or joint.stages or joint.writes or joint.constants)

    def write(
        self, forward: Callable[..., object], runners: Sequence[StageRunner], runtime: GraphRuntime | None
    ) -> str:
        joint, inputs = self.joint, self.split.inputs
        self.globals.update({inputs[position].name: tensor for position, tensor in joint.constants.items()})
        parameters = [node.name for position, node in enumerate(inputs) if position not in joint.constants]
        if self.is_direct():
            runtime = None  # no other pass can be asked for
        if runtime and (captured := joint.captured) and not joint.decompositions:  # those may draw other numbers
            shared = self.share("setbacks", runtime.setbacks)
            as_captured = undoing_writes(lambda *args: captured.forward(*args), [write.index for write in joint.writes])
            self.lines += [
                f"if {shared}.debt > 0 and {shared}.skips_kernels():",
                f"    return {self.share('captured', as_captured)}({', '.join(parameters)})",
            ]
        if runtime:
            remember = self.share("remember", runtime.replay.remember)
            self.past = self.assign("past", f"{remember}({', '.join(parameters)})")
        self.call_forward(forward)
        for write in joint.writes:
            if write.tracked:
                self.set_grad(True)
                self.name(InputBefore(write.index))
            elif write not in self.split.kept_writes:
                self.write_back(write)
        if counted := [inputs[write.index].name for write in self.split.kept_writes if write.counted]:
            self.lines.append(f"{self.share('increment_versions', increment_versions)}({tuple_text(counted)})")
        if self.is_direct():
            self.leave_pending(joint.stages[0], self.split.backwards[0], runners[0])
        for index, stage in enumerate(joint.stages if runtime else ()):
            self.attach(stage, self.split.backwards[index], runners[index], later=joint.stages[index + 1 :])
            for write in joint.writes:
                if write.new in stage.outputs:
                    self.write_back(write)
        returned = tuple_text([self.name(value) for value in joint.outputs])

        self.line(f"return {returned}")
        if self.switches_grad:
            restore = f"    {self.share('set_grad_enabled', set_grad_enabled)}({joint.grad_enabled})"
            self.lines = ["try:", *(f"    {line}" for line in self.lines), "finally:", restore]
        return self.source("run", parameters)

    def is_direct(self) -> bool:
        """Whether `backward()` follows at once, and has only one stage to run, from the loss to the inputs."""
        joint = self.joint
        if not joint.is_backward_next or len(joint.stages) != 1 or any(write.tracked for write in joint.writes):
            return False
        (stage,) = joint.stages
        is_from_loss = len(stage.outputs) == 1 and stage.outputs[0] in joint.outputs
        is_to_inputs = bool(stage.inputs) and all(type(each) is InputNow for each in stage.inputs)
        return is_from_loss and is_to_inputs and not any(type(each) is RetakenView for each in joint.outputs)

    def leave_pending(self, stage: Stage, backward: Backward, runner: StageRunner) -> None:
        operands = [self.split.new_values.get(node, node).name for node in (*backward.numbers, *backward.saved)]
        targets, (loss,) = [self.name(value) for value in stage.inputs], stage.outputs
        graph = backward.graph.graph
        tangent, gradients = nodes.placeholders(graph)[-1], list(filter(None, nodes.outputs(graph)))
        fake = nodes.value(tangent)
        with torch.inference_mode(False):
            one = self.share("one", torch.ones([1] * fake.ndim, dtype=fake.dtype, device=fake.device))
        if tangent in map(nodes.storage_owner, gradients):  # every step starts from the same tensor
            one += ".clone()"
        are_dense = all(nodes.is_dense(node) for node in self.split.inputs if node.name in targets)
        held = self.assign("targets", tuple_text(targets))
        parts = [
            self.share("backward", runner.compiled),
            f"[{', '.join(operands)}]",
            one,
            held,
            f"max(map({self.share('use_count', use_count)}, {held}))",
            str(are_dense and len(set(gradients)) == len(gradients)),
        ]
        source = self.name(loss)
        source += ".detach()" * (source in operands or type(loss) is not Result)
        pending = f"{self.share('pending', PendingBackward)}({', '.join(parts)})"
        self.names[loss] = self.spend(source, stage.name, pending, targets)

    def spend(self, source: str, name: str, pending: str, inputs: Sequence[str]) -> str:
        links = ", ".join(inputs) or self.share("unread_leaf", torch.empty((), requires_grad=True))
        self.set_grad(True)
        return self.assign("spent", f"{self.share('spend', spend_function(name))}(({source}, {pending}), {links})")

    def call_forward(self, forward: Callable[..., object]) -> None:
        if self.differentiable:
            self.set_grad(False)
        call = f"{self.share('forward', forward)}({', '.join(node.name for node in self.split.inputs)})"
        line = f"{tuple_text([node.name for node in self.split.outputs])} = {call}" if self.split.outputs else call
        if self.joint.autocast:  # the graph holds its casts
            self.lines += [f"with {self.share('autocast_off', DisableAutocast)}():", f"    {line}"]
        else:
            self.lines.append(line)

    def write_back(self, write: Write) -> None:
        target, new = self.name(InputNow(write.index)), self.name(write.new)
        if self.differentiable:
            self.set_grad(write.tracked)
        self.lines.append(f"{target}{'' if write.counted else '.data'}.copy_({new})")

    def attach(self, stage: Stage, backward: Backward, runner: StageRunner, later: Sequence[Stage]) -> None:
        inputs = [self.name(value) for value in stage.inputs]
        outputs = [self.name(value) for value in stage.outputs]
        # A tensor that will have this stage in its history must not be kept alive by it.
        downstream = {self.results[v.position] for other in later for v in other.outputs if isinstance(v, Result)}
        detached = downstream | backward.indirect | self.split.new_values.keys()
        detached |= {backward.saved[i] for i in backward.unchecked if backward.saved[i].op != "placeholder"}
        saved = [self.split.new_values.get(n, n).name + ".detach()" * (n in detached) for n in backward.saved]
        keep = self.share("keep_history", keep_history)
        histories = [name if self.is_steady(value) else f"{keep}({name})" for name, value in zip(inputs, stage.inputs)]
        shapes = [f"{name}.shape" for name in outputs] if len(outputs) > 1 else []
        numbers = [node.name for node in backward.numbers]
        call = [
            self.share("stage", runner),
            *map(tuple_text, (outputs, saved, numbers, shapes)),
            self.past,
            tuple_text(histories),
        ]
        if not inputs:  # its results require a gradient, though none of it goes anywhere
            inputs = [self.share("unread_leaf", torch.empty((), requires_grad=True))]
        self.set_grad(True)
        attach = self.share("attach", attach_function(stage.name))
        self.lines.append(f"{attach}({tuple_text(call)}, {', '.join(inputs)})")

    def is_steady(self, value: Value) -> bool:
        """Whether no later in-place write can change this value's `grad_fn`."""
        is_parameter = isinstance(value, InputNow) and role_of(self.split.inputs[value.index]).kind == "parameter"
        return is_parameter or isinstance(value, (StandIn, InputBefore))

    # --- names

    def name(self, value: Value) -> str:
        """The variable that holds `value`, which is computed here if it has not been."""
        if isinstance(value, InputNow):
            return self.split.inputs[value.index].name
        if isinstance(value, Result) and value not in self.names:
            return self.results[value.position].name
        if value not in self.names:
            self.names[value] = self.compute(value)
        return self.names[value]

    def compute(self, value: Value) -> str:
        if isinstance(value, Literal):
            return self.text(value.value)
        if isinstance(value, InputBefore):
            now = self.name(InputNow(value.index))
            return self.assign(f"{now}_before", f"{self.share('keep_history', keep_history)}({now})")
        if isinstance(value, Detached):
            suffix = ".requires_grad_()" if value.requires_grad else ""
            return self.assign("detached", f"{self.name(value.source)}.detach(){suffix}")
        if isinstance(value, Spent):
            inputs = [self.name(InputNow(index)) for index in value.inputs]
            spent = self.spend(f"{self.name(value.source)}.detach()", value.name, "None", inputs)
            if not value.addends:
                return spent
            terms = ", ".join([spent, *(self.name(InputNow(index)) for index in value.addends)])
            return self.assign("sum", f"{self.share('add', add_function(value.name))}(({spent}.detach(),), {terms})")
        if isinstance(value, StandIn):
            blank = self.share("blank", torch.zeros((), dtype=value.dtype, device=value.device))
            return self.assign("stand_in", f"{blank}.expand({self.text(list(value.shape))}).detach()")
        assert isinstance(value, RetakenView)
        parent, call = self.name(value.parent), value.call
        if (parent, call) not in self.calls:
            if self.differentiable or self.joint.stages:
                self.set_grad(call.grad_enabled)
            args = [parent, *map(self.text, call.args), *(f"{k}={self.text(v)}" for k, v in call.kwargs.items())]
            op = self.share(call.op.overloadpacket.__name__, call.op)
            self.calls[parent, call] = self.assign("alias", f"{op}({', '.join(args)})")
        return self.calls[parent, call] + ("" if value.piece is None else f"[{value.piece}]")

    def text(self, item: object) -> str:
        if isinstance(item, Result):
            return self.name(item)
        if isinstance(item, list) or type(item) is tuple:
            return f"[{', '.join(map(self.text, item))}]"
        return repr(item) if item is None or type(item) in (int, bool) else self.share("literal", item)

    def set_grad(self, enabled: bool) -> None:
        if enabled != self.grad_enabled:
            self.lines.append(f"{self.share('set_grad_enabled', set_grad_enabled)}({enabled})")
            self.grad_enabled, self.switches_grad = enabled, True
