"""Programs that notebook users write, at the sizes they run them on a laptop.

Each builder returns a Workload. Nothing here knows any compiler.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Workload:
    fn: Callable
    args: tuple
    trainable: list[torch.Tensor] = field(default_factory=list)  # empty: runs under no_grad
    model: nn.Module | None = None  # where an inference workload keeps its weights


WORKLOADS: dict[str, tuple[str, Callable[[], Workload]]] = {}


def workload(group):
    def register(build):
        WORKLOADS[build.__name__] = (group, build)
        return build

    return register


def inference(model, fn, *args):
    return Workload(fn or model, args, model=model.eval())


def training(model, loss, *args):
    return Workload(loss, args, list(model.parameters()))


# --- overhead: the call costs more than the arithmetic


@workload("overhead")
def tiny_affine():
    return Workload(lambda x, y: (x * 2 + y).relu(), (torch.randn(8), torch.randn(8)))


@workload("overhead")
def tiny_mlp():
    layers = [m for _ in range(8) for m in (nn.Linear(32, 32), nn.Tanh())]
    return inference(nn.Sequential(*layers), None, torch.randn(1, 32))


@workload("overhead")
def pendulum_rk4():
    def slope(s):
        return torch.stack([s[1], -9.81 * torch.sin(s[0]) - 0.1 * s[1]])

    def integrate(s, dt=0.01):
        for _ in range(5):
            a = slope(s)
            b = slope(s + dt / 2 * a)
            c = slope(s + dt / 2 * b)
            d = slope(s + dt * c)
            s = s + dt / 6 * (a + 2 * b + 2 * c + d)
        return s

    return Workload(integrate, (torch.randn(2, 64),))


# --- fusion: bound by memory traffic


@workload("fusion")
def bias_gelu():
    def f(x, b):
        x = x + b
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    return Workload(f, (torch.randn(1024, 1024), torch.randn(1024)))


@workload("fusion")
def masked_softmax():
    def f(scores, mask):
        scores = (scores * 0.125).masked_fill(mask, float("-inf"))
        e = (scores - scores.amax(-1, keepdim=True)).exp()
        return e / e.sum(-1, keepdim=True)

    return Workload(f, (torch.randn(16, 256, 256), torch.ones(256, 256).triu(1).bool()))


@workload("fusion")
def rmsnorm_train():
    w = torch.ones(768, requires_grad=True)
    x = torch.randn(1024, 768, requires_grad=True)

    def f(x, residual):
        h = x + residual
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * w).sin().mean()

    return Workload(f, (x, torch.randn(1024, 768)), [x, w])


@workload("fusion")
def cross_entropy_train():
    logits = torch.randn(512, 4000, requires_grad=True)
    return Workload(lambda z, y: F.cross_entropy(z / 0.7, y), (logits, torch.randint(4000, (512,))), [logits])


@workload("fusion")
def nbody_forces():
    def f(p, m):
        d = p[None] - p[:, None]
        inverse = ((d * d).sum(-1) + 1e-2) ** -1.5
        return (d * (inverse * m)[..., None]).sum(1)

    return Workload(f, (torch.randn(768, 3), torch.rand(768)))


@workload("fusion")
def heat_stencil():
    def f(u):
        for _ in range(4):
            u = u + 0.2 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
        return u

    return Workload(f, (torch.rand(512, 512),))


# --- models


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        b, t, c = x.shape
        q, k, v = (z.view(b, t, self.heads, -1).transpose(1, 2) for z in self.qkv(self.norm1(x)).split(c, 2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(b, t, c))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocab=512, width=256, depth=4, context=128):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, 4) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Residual(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.a, self.b = (nn.Conv2d(c, c, 3, padding=1, bias=False) for _ in range(2))
        self.na, self.nb = nn.BatchNorm2d(c), nn.BatchNorm2d(c)

    def forward(self, x):
        y = self.nb(self.b(F.relu(self.na(self.a(x)), inplace=True)))
        y += x
        return F.relu(y)


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1), Residual(32), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), Residual(64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10),
    )  # fmt: skip


@workload("training")
def mlp_train():
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))
    return training(model, lambda x, y: F.cross_entropy(model(x), y), torch.randn(128, 784), torch.randint(10, (128,)))


@workload("training")
def gpt_train():
    model, ids = GPT(), torch.randint(512, (4, 128))
    return training(model, lambda x, y: F.cross_entropy(model(x).flatten(0, 1), y.flatten()), ids, ids.roll(-1, 1))


@workload("training")
def lstm_train():
    cell = nn.Linear(256, 512)

    def f(xs):
        h = c = xs.new_zeros(32, 128)
        for x in xs:
            i, f, g, o = cell(torch.cat([x, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h.pow(2).mean()

    return training(cell, f, torch.randn(12, 32, 128))


@workload("training")
def convnet_train():
    model = convnet()
    return training(
        model, lambda x, y: F.cross_entropy(model(x), y), torch.randn(16, 3, 32, 32), torch.randint(10, (16,))
    )


@workload("inference")
def gpt_infer():
    return inference(GPT(), None, torch.randint(512, (4, 128)))


@workload("inference")
def convnet_infer():
    return inference(convnet(), None, torch.randn(16, 3, 32, 32))


@workload("inference")
def minilm_infer():
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    ids, mask = torch.randint(1000, 20000, (8, 64)), torch.ones(8, 64, dtype=torch.long)
    mask[1::2, 48:] = 0
    return inference(model, lambda i, m: model(input_ids=i, attention_mask=m).last_hidden_state, ids, mask)


@workload("inference")
def distilgpt2_infer():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    return inference(model, lambda i: model(input_ids=i).logits, torch.randint(50000, (1, 64)))
