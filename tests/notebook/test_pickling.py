"""What a `%%compile` cell defines goes to other processes, which need not have jitnb."""

CELL = """%%compile -q
def act(v): return torch.relu(v) * gain
class Net(torch.nn.Module):
    def forward(self, v): return act(v) + 1
"""


def test_definitions_are_pickled_by_name_and_by_value(kernel):
    kernel.ok("import cloudpickle, joblib, pickle, torch\ngain, x = 3, torch.ones(2)")
    kernel.ok(CELL)
    in_workers = "[y.tolist() for y in joblib.Parallel(2)(joblib.delayed(f)(x) for f in (act, Net()))]"
    for _ in range(2):  # before and after the first call
        assert kernel.value(in_workers) == [[3, 3], [4, 4]]
        assert kernel.value("b'jitnb' in cloudpickle.dumps([act, Net()])") is False
        assert kernel.value("pickle.loads(pickle.dumps(act)) is act")
        assert kernel.value("[act(x).tolist(), pickle.loads(pickle.dumps(Net()))(x).tolist()]") == [[3, 3], [4, 4]]
    assert len(kernel.facts("graphs", "name")) == 2
    kernel.ok("joblib.externals.loky.get_reusable_executor().shutdown()")
