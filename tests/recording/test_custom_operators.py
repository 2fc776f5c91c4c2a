"""Where a custom operator runs. What it then does is compared with eager among the conformance cases."""

import torch
from torch.utils.checkpoint import checkpoint

import jitnb
from tests.recording.compiling import assert_as_eager, facts, leaf


@torch.library.custom_op("jitnb_recording_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda ctx, gradient: gradient / 2)


def test_it_is_a_boundary_that_fullgraph_allows():
    def f(x):
        return checkpoint(lambda y: halve(y).cos(), halve(x.sin()) + 1, use_reentrant=False) * 3

    compiled = assert_as_eager(f, leaf(3), fullgraph=True)
    assert [each["kind"] for each in facts(compiled)["boundaries"]] == ["custom_operator"]


def test_an_export_holds_it():
    x = torch.ones(3)
    program = jitnb.export(lambda x: halve(x.sin()) + 1, (x,))
    assert torch.ops.jitnb_recording_test.halve.default in [node.target for node in program.graph.graph.nodes]
    torch.testing.assert_close(program(x * 2), (x * 2).sin() / 2 + 1)
