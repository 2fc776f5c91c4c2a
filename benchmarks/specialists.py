"""Beside what a user would leave PyTorch for: ONNX Runtime and OpenVINO on float32 inference, JAX on a sampler's step.

They come with the `specialists` extra.
"""

import importlib.util
import os
import tempfile
import time
import warnings

import torch
import torch.nn.functional as F

import jitnb
from benchmarks import harness
from benchmarks.harness import header, row

_NEEDED = ("onnxruntime", "onnxscript", "openvino", "jax")
_CONTENDERS = ("eager", "ONNX Runtime", "OpenVINO", "JAX", "jitnb")


def _race(name, steps, calls):
    """Each time is the best of several rounds. A pause keeps one contender's spinning threads from slowing the next."""
    want, best = steps["eager"](), dict.fromkeys(steps, float("inf"))
    for label, step in steps.items():
        got = torch.tensor(step().tolist())
        assert (got - want).norm() <= 2e-3 * want.norm(), f"{name}: {label} differs from eager"
    for _ in range(7):
        for label, step in steps.items():
            time.sleep(0.3)
            step()
            best[label] = min(best[label], harness.seconds(step, calls))
    lead = min(seconds for label, seconds in best.items() if label not in ("eager", "jitnb")) / best["jitnb"]
    row(name, *(f"{best[label] * 1e3:.3f}" if label in best else "" for label in _CONTENDERS), f"{lead:.2f}x")


class _FirstResult(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


@torch.no_grad()
def _inference(name, model, x):
    import onnxruntime
    import openvino

    harness.reset()
    model, threads = _FirstResult(model).eval(), torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), path := f"{folder}/model.onnx", input_names=["x"], verbose=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        vino, compiled = openvino.compile_model(path, "CPU", settings), jitnb.compile(model)
        steps = {
            "eager": lambda: model(x),
            "ONNX Runtime": lambda: session.run(None, {"x": x.numpy()})[0],
            "OpenVINO": lambda: vino(x.numpy())[0],
            "jitnb": lambda: compiled(x),
        }
        _race(name, steps, calls=3)


@torch.enable_grad()
def _leapfrog():
    import jax

    features, targets, start = torch.randn(200, 12), torch.randint(2, (200,)).float(), torch.zeros(12)

    def force(w):
        w = w.detach().requires_grad_()
        energy = F.binary_cross_entropy_with_logits(features @ w, targets, reduction="sum") + w.square().sum() / 2
        return -torch.autograd.grad(energy, w)[0]

    def path(force, q):
        r = force(q) * 0.015
        for _ in range(10):
            q = q + 0.03 * r
            r = r + 0.03 * force(q)
        return q

    a, b, first = (jax.numpy.asarray(tensor.numpy()) for tensor in (features, targets, start))
    pull = jax.grad(lambda w: -(jax.nn.softplus(a @ w) - b * (a @ w)).sum() - (w * w).sum() / 2)
    theirs, ours = jax.jit(lambda q: path(pull, q)), jitnb.compile(lambda q: path(force, q))
    steps = {
        "eager": lambda: path(force, start),
        "JAX": lambda: theirs(first).block_until_ready(),
        "jitnb": lambda: ours(start),
    }
    _race("leapfrog", steps, calls=100)


def specialists(_):
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        print(f"\nNo specialists without {', '.join(missing)}. Install the extra: pip install '.[specialists]'")
        return
    from transformers import AutoModel, AutoModelForImageClassification

    os.environ["CI"] = "true"  # OpenVINO then sends no usage statistics
    header("Specialists", "Workload", *(f"{label}, ms" for label in _CONTENDERS), "jitnb against the best of them")
    torch.manual_seed(0)
    minilm = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for shape in ((16, 64), (1, 16)):
        _inference(f"MiniLM, {shape[0]} x {shape[1]}", minilm, torch.randint(1000, 9000, shape))
    resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    for images in (1, 8):
        _inference(f"ResNet-50, {images} x 224 x 224", resnet, torch.randn(images, 3, 224, 224))
    _leapfrog()
