"""The statements that random programs are made of. Adding an operator is one line here.

Fields: {a} {b} {c} are variables, {d} {e} dimensions of {a}, {ds} several of them, {order} a permutation of them, {k} a
small number, {j} a small integer, {keep} a bool, {dtype} a type, {slices} a subscript, {other} a tensor or a number.

The kind of a statement says how it treats rounding errors, which differ between eager and compiled code:
    "exact"   on small multiples of 1/4 it makes none
    "smooth"  it makes some, and passes on those of its operands in proportion
    "sharp"   it or its gradient jumps, so it is only applied to values that have none
"""

ROWS = "ids % {a}.shape[{d}]"
PLACES = "torch.arange({a}.numel(), device=device).view({a}.shape) * 7 % {a}.shape[{d}]"

# Any statement but a write may be put under one of these. {body} is that statement, with `v` in place of {a}.
TRANSFORMS = [
    "torch.func.grad(lambda v: ({body}).square().sum())({a})",
    "torch.func.jvp(lambda v: {body}, ({a},), ({a} * 2,))[1]",
    "torch.func.vjp(lambda v: ({body}).sum(), {a})[1]({a}.new_ones(()))[0]",
    "torch.vmap(lambda v: {body})(torch.stack([{a}, {a} * 2]))",
    "torch.vmap(lambda v: {body}, -1, -1)(torch.stack([{a}, {a}], -1))",
    "torch.vmap(torch.func.grad(lambda v: ({body}).square().sum()))({a}.expand(2, *{a}.shape))",
    "torch.func.jvp(torch.func.grad(lambda v: ({body}).square().sum()), ({a},), ({a} * 2,))[1]",
]

# group -> (how often it is drawn, {kind: templates}). Those at 0 are drawn only in some programs, and then often.
GROUPS = {
    "arithmetic": (5, {
        "exact": [
            "{a} + {other}", "{a} - {other}", "{a} * {other}", "{k} - {a}", "-{a}", "{a} ** 2", "{a}.clone()",
            "torch.add({a}, {b}, alpha={j})", "torch.addcmul({a}, {b}, {c})", "{a} + {b}.unsqueeze(-1)",
            "{a} * {a}.shape[{d}]",
            "{a} + torch.arange({a}.shape[-1], device=device)", "torch.ones_like({a})",
            "{a}.new_full({a}.shape, {j})", "{a} * torch.tensor({j})", "{a} & {b}", "{a} | {b}", "{a} ^ {b}", "~{a}",
            "({a} + 1) << 2", "({a} + 1) >> 1", "{a}.tril({j})", "{a}.triu()",
        ],
        "smooth": [
            "{a}.sin()", "{a}.cos()", "{a}.tanh()", "{a}.sigmoid()", "{a}.erf()", "{a}.atan()", "({a} / 4).exp()",
            "({a} / 4).expm1()", "({a} * {a} + 1).log()", "({a} * {a}).log1p()", "({a} * {a} + 1).sqrt()",
            "({a} * {a} + 1).rsqrt()", "({a} * {a} + 1) ** {k}", "{a} / ({b} * {b} + 1)", "{a} / 3", "F.gelu({a})",
            "F.gelu({a}, approximate='tanh')", "F.silu({a})", "F.softplus({a})", "F.logsigmoid({a})",
            "torch.lerp({a}, {b}, 0.3)",
        ],
        "sharp": [
            "{a}.relu()", "{a}.abs()", "{a}.sign()", "{a}.floor()", "{a}.round()", "{a}.trunc()", "{a}.isnan()",
            "{a} > {other}", "{a} == {other}", "{a} <= {other}", "torch.maximum({a}, {b})", "torch.minimum({a}, {b})",
            "{a}.clamp({j}, 1)", "{a}.clamp(min={b})", "torch.where({c} > 0, {a}, {other})",
            "{a}.masked_fill({b} < 0, {j})", "{a} // 3", "{a} % 3", "{a} // ({b} | 1)", "{a} % ({b} | 1)",
            "{a}.fmod(-2)", "torch.div({a}, -2, rounding_mode='trunc')", "torch.logical_and({a}, {b})",
            "F.leaky_relu({a}, 0.25)", "F.hardtanh({a})", "{a}.nan_to_num(0.5, 2, -2)", "{a}.to({dtype}, copy=True)",
        ],
    }),
    "view": (4, {
        "exact": [
            "{a}[{slices}]", "{a}[{slices}]", "{a}.transpose({d}, {e})", "{a}.permute({order})", "{a}.unsqueeze({d})",
            "{a}.squeeze()", "{a}.flatten()", "{a}.flatten({d})", "{a}.view(-1)", "{a}.reshape(2, -1)",
            "{a}.reshape({a}.shape[::-1])", "{a}.contiguous()", "{a}.expand(2, *{a}.shape)", "{a}.expand_as({b})",
            "{a}.select({d}, {j})", "{a}.narrow({d}, 1, 2)", "{a}.diagonal({j}, {d}, {e})", "{a}.unfold({d}, 2, 1)",
            "{a}.chunk(2, {d})[-1]", "{a}.split(2, {d})[0]", "{a}.unbind({d})[{j}]", "{a}.detach()",
            "{a}.movedim({d}, {e})",
        ],
    }),
    "movement": (2, {
        "exact": [
            "torch.cat([{a}, {b}], {d})", "torch.cat([{a}, {a} * 2, {a}], {d})", "torch.stack([{a}, {b}], {d})",
            "{a}.flip({ds})", "{a}.roll({j}, {d})", "{a}.repeat_interleave(2, {d})", "{a}.tile(2)",
            "F.pad({a}, ({j}, 2), value=1)", "F.pad({a}, (1, 1), mode='reflect')", "{a}.diff(dim={d})",
            "{a} @ {b}", "{a} @ {a}.mT",
        ],
    }),
    "reduction": (3, {
        "exact": [
            "{a}.sum()", "{a}.sum({ds}, keepdim={keep})", "{a}.sum({d})", "{a} - {a}.sum({d}, keepdim=True)",
            "{a}.cumsum({d})",
        ],
        "smooth": [
            "{a}.mean()", "{a}.mean({ds}, keepdim={keep})", "{a}.var({d}, correction=0)", "{a}.softmax({d})",
            "{a}.log_softmax({d})", "{a}.logsumexp({d})", "F.layer_norm({a}, {a}.shape[-1:], eps=0.5)",
            "F.rms_norm({a}, {a}.shape[-1:], eps=0.5)", "F.mse_loss({a}, {a} * {b})", "F.avg_pool2d({a}, 2)",
            "F.batch_norm({a}, None, None, training=True, eps=0.5)",
            "F.cross_entropy({a}, torch.arange(len({a}), device=device) % {a}.shape[1])",
        ],
        "sharp": [
            "{a}.amax({ds}, keepdim={keep})", "{a}.amin({d})", "{a}.max()", "{a}.max({d}).values", "{a}.argmax({d})",
            "{a}.argmin()", "{a}.any({d})", "{a}.all()", "{a}.prod({d})", "{a} == {a}.amax({d}, keepdim=True)",
            "{a}.norm(dim={d})", "F.max_pool2d({a}, 2)",
        ],
    }),
    "indexing": (2, {
        "exact": [
            f"{{a}}.index_select({{d}}, {ROWS})", f"{{a}}.gather({{d}}, {PLACES})", "{a}[ids % len({a}) - 1]",
            "{a}[..., ids % {a}.shape[-1]]", "{a}[ids % len({a}), ..., ids % {a}.shape[-1]]",
            "F.embedding(ids % len({a}), {a})", f"{{a}}.scatter_add({{d}}, {PLACES}, {{a}})",
            f"{{a}}.scatter({{d}}, {PLACES}, {{j}})", f"{{a}}.index_fill({{d}}, {ROWS}, {{j}})",
            f"{{a}}.index_add({{d}}, {ROWS}, {{a}}.index_select({{d}}, ({ROWS}).flip(0)))",
        ],
    }),
    "complex": (0, {
        "exact": [
            "{a}.conj()", "{a}.conj()", "{a}.real", "{a}.imag", "{a}.conj().imag", "{a}.mH", "{a}.resolve_conj()",
            "{a}.conj_physical()", "torch.view_as_real({a})", "torch.view_as_complex(torch.stack([{a}, {b}], -1))",
            "torch.view_as_complex({a}.unflatten(-1, (-1, 2)))", "torch.complex({a}, {b})", "{a} * 1j",
            "{a} + ({k} - 2j)", "{a} * {b}.conj()", "{a} @ {a}.mH", "{a}.mH @ {b}", "{a}.to(c64)", "{a} ** 3",
            "torch.vdot({a}.flatten(), {b}.flatten())", "torch.einsum('i...k,j...k->ij...', {a}, {b})",
        ],
        "smooth": [
            "({a} * 0.25j).exp()", "torch.polar({a}, {b})", "{a} / ({b} + 0.1j)", "({a} + 9).log()",
            "({a} + 9).sqrt()", "torch.fft.fft({a}, dim={d})", "torch.fft.ifft({a}, dim={d}, norm='ortho').real",
            "torch.fft.rfft({a}, dim={d})", "torch.fft.irfft({a}, dim={d})", "torch.fft.rfftn({a}, dim={ds})",
            "torch.fft.fftn({a}, dim={ds}).real",
        ],
        "sharp": ["{a}.abs()", "({a} + 0.125j).angle()", "{a}.sgn()", "{a}.norm()"],
    }),
    "mask": (0, {
        "sharp": [
            "{a}[{a}.real > {k}]", "{a}[{b}.real > 0]", "{a}[..., {b}.real < {k}]", "{a}.masked_select({b} != {j})",
            "{a}[{a}.flatten(1).real.sum(1) > 0]", "{a}[{b} != 0] * {c}[{b} != 0]", "{a}[{a} != {j}].sum()",
            "{a}.nonzero()", "({a} > {k}).nonzero(as_tuple=True)[-1]", "{a}[torch.where({b} > 0)]",
            "{a}.index_put(({b} > 0,), {a}[{b} > 0] * 2)", "{a}.detach().unique()",
            "{a}.detach().unique(return_inverse=True)[1]", "{a}.detach().unique(return_counts=True)[1]",
            "{a}.detach().flatten().unique_consecutive()", "{a}.repeat_interleave(ids[0] % 3 + 1, {d})",
            "{a} * {b}.sum().item()", "{a} + ({b}.max().item() * 2 - 1)", "{a} - ({b} > 0).sum().item()",
            "{a} * float({b}.flatten()[0])", "{a} * len({b}[{b} > 0])",
        ],
    }),
    "mutation": (3, {
        "exact": [
            "{a}.add_({other})", "{a}.mul_({other})", "{a} -= {other}", "{a}.copy_({b})", "{a}.zero_()",
            "{a}.fill_({j})", "{a}.neg_()", "{a}[{slices}] = {other}", "{a}[{slices}] += {other}",
            "{a}[{slices}].mul_({j})", "{a}.transpose({d}, {e}).add_({other})", "{a}.view(-1)[::2] = {j}",
            "{a}.diagonal().add_(1)", "{a}[ids % len({a})] = {j}", "{a}.copy_({a}.flip({d}))",
            "{a}.index_put_((ids % len({a}),), {a}[ids.flip(0) % len({a})], accumulate=True)",
            f"{{a}}.scatter_add_({{d}}, {PLACES}, {{a}} * 2)", "{a}.addcmul_({b}, {c})", "{a}.detach().add_(1)",
            "{a}.imag.mul_({j})",
        ],
        "smooth": ["{a}.sin_()", "{a}.sigmoid_()", "{a}.div_(3)"],
        "sharp": ["{a}.relu_()", "{a}.clamp_(max=1)", "{a}.masked_fill_({b} > 0, {j})",
                  "{a}[None][{a}[None] < 0] = {j}", "{a}[{b} > 0] *= 2"],
    }),
}  # fmt: skip
