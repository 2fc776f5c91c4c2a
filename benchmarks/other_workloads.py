"""More programs of the same four kinds, at odd sizes: a check that the gains are not those of one set of programs."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import Workload, inference, training, workload


@workload("other overhead")
def quaternion_rotation():
    def f(q, v):
        w, axis = q[:, :1], q[:, 1:]
        t = 2 * torch.linalg.cross(axis, v)
        return v + w * t + torch.linalg.cross(axis, t)

    return Workload(f, (F.normalize(torch.randn(17, 4)), torch.randn(17, 3)))


@workload("other overhead")
def policy_step():
    model = nn.Sequential(nn.Linear(11, 50), nn.ReLU(), nn.LayerNorm(50), nn.Linear(50, 7), nn.Softmax(-1))
    return inference(model, None, torch.randn(3, 11))


@workload("other fusion")
def swiglu_rotary():
    def f(x, gate, cos, sin):
        x = F.silu(gate) * x
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    angles = torch.randn(333, 94)
    return Workload(f, (torch.randn(29, 333, 94), torch.randn(29, 333, 94), angles.cos(), angles.sin()))


@workload("other fusion")
def kmeans_assign():
    return Workload(
        lambda x, centres: ((x[:, None] - centres[None]) ** 2).sum(-1).min(1).values,
        (torch.randn(5003, 13), torch.randn(37, 13)),
    )


@workload("other fusion")
def standardise_columns():
    return Workload(lambda x: ((x - x.mean(0)) / (x.std(0) + 1e-5)).clamp(-3, 3), (torch.randn(4099, 211),))


@workload("other fusion")
def focal_loss_train():
    logits = torch.randn(997, 803, requires_grad=True)

    def f(z, y):
        chance = z.sigmoid() * y + (1 - z.sigmoid()) * (1 - y)
        return ((1 - chance) ** 2 * F.binary_cross_entropy_with_logits(z, y, reduction="none")).mean()

    return Workload(f, (logits, (torch.rand(997, 803) < 0.1).float()), [logits])


@workload("other fusion")
def laplacian_by_slices():
    def f(u):
        inner = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return u + 0.1 * F.pad(inner, (1, 1, 1, 1)) + u * (1 - u * u) * 0.01

    return Workload(f, (torch.rand(777, 901),))


@workload("other fusion")
def box_overlaps():
    def f(a, b):
        shared = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0).prod(2)
        return shared / ((a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared)

    return Workload(f, tuple(torch.rand(n, 4) + torch.tensor([0, 0, 1, 1]) for n in (901, 703)))


@workload("other fusion")
def gradient_magnitude():
    def f(image, taps):
        return F.conv2d(F.avg_pool2d(image, 5, 1, 2), taps, padding=1).square().sum(1).sqrt()

    return Workload(f, (torch.rand(3, 1, 401, 403), torch.randn(2, 1, 3, 3)))


@workload("other fusion")
def upsampled_loss_train():
    logits = torch.randn(3, 11, 47, 45, requires_grad=True)
    f = lambda z, y: F.cross_entropy(F.interpolate(z, y.shape[1:], mode="bilinear"), y)
    return Workload(f, (logits, torch.randint(11, (3, 150, 141))), [logits])


@workload("other fusion")
def few_classes_softmax():
    return Workload(lambda x, prior: (x * 1.7 + prior).softmax(-1), (torch.randn(70001, 7), torch.randn(7)))


@workload("other fusion")
def embedding_layer_norm():
    f = lambda table, places, ids: F.layer_norm(table[ids] + places, places.shape[1:])
    return Workload(f, (torch.randn(5003, 190), torch.randn(97, 190), torch.randint(5003, (41, 97))))


@workload("other fusion")
def batch_norm_train():
    layer, x = nn.BatchNorm2d(37, track_running_stats=False), torch.randn(17, 37, 29, 31, requires_grad=True)
    return Workload(lambda x: F.max_pool2d(layer(x).relu(), 2).square().mean(), (x,), [x, *layer.parameters()])


@workload("other training")
def autoencoder_train():
    widths = [301, 190, 45, 190, 301]
    layers = [m for a, b in zip(widths, widths[1:]) for m in (nn.Linear(a, b), nn.LayerNorm(b), nn.SiLU())]
    model = nn.Sequential(*layers)
    return training(model, lambda x: F.mse_loss(model(x), x), torch.randn(203, 301))


@workload("other training")
def encoder_train():
    layer = nn.TransformerEncoderLayer(120, 4, 360, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return training(model, lambda x, y: F.mse_loss(model(x), y), torch.randn(7, 61, 120), torch.randn(7, 61, 120))


def strided_convnet():
    def stage(a, b):
        return [nn.Conv2d(a, b, 3, 2, 1), nn.GroupNorm(4, b), nn.SiLU(), nn.Conv2d(b, b, 1), nn.ReLU()]

    return nn.Sequential(*stage(3, 24), *stage(24, 40), *stage(40, 72), nn.Flatten(), nn.Linear(72 * 36, 13))


@workload("other training")
def strided_convnet_train():
    model, images = strided_convnet(), torch.randn(19, 3, 45, 45)
    return training(model, lambda x, y: F.cross_entropy(model(x), y), images, torch.randint(13, (19,)))


@workload("other inference")
def separable_convnet_infer():
    def block(a, b):
        depthwise = nn.Conv2d(a, a, 3, padding=1, groups=a, bias=False)
        return [depthwise, nn.BatchNorm2d(a), nn.ReLU6(), nn.Conv2d(a, b, 1), nn.BatchNorm2d(b), nn.ReLU6()]

    model = nn.Sequential(nn.Conv2d(3, 24, 3, 2), *block(24, 48), *block(48, 88), nn.AvgPool2d(2), *block(88, 120))
    return inference(model, None, torch.randn(5, 3, 75, 75))


@workload("other inference")
def handwritten_attention_infer():
    model = nn.ModuleList([nn.Linear(180, 540), nn.Linear(180, 180)])

    def f(x):
        q, k, v = model[0](x).view(3, 149, 3, 6, 30).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(-1, -2) / 30**0.5).softmax(-1) @ v
        return x + model[1](mixed.transpose(1, 2).flatten(2))

    return inference(model, f, torch.randn(3, 149, 180))
