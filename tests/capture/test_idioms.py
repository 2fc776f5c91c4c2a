"""What everyday programs do between their tensor operators: it costs no needless break, and no endless compiles."""

import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

import jitnb
from tests.comparing import assert_same

X = torch.tensor([1.0, 2.0, 3.0])


def observed(seed, function, *args):
    """The result or the exception of a seeded call, and where it leaves both generators."""
    torch.manual_seed(seed)
    random.seed(seed)
    try:
        result = function(*args)
    except Exception as error:
        result = type(error), str(error)
    return result, torch.rand(1), random.random()


def assert_calls_agree(compiled, function, calls):
    for seed, args in enumerate(calls):
        assert_same(observed(seed, compiled, *args), observed(seed, function, *args))


def test_sum_adds_each_item_before_the_next_is_made(capture):
    def f(x):
        buffer = torch.zeros(3)
        return sum(buffer.add_(x) for _ in range(3))

    assert_same(capture(f, fullgraph=True)(X), f(X))


def test_text_guards_neither_sizes_nor_numbers(capture):
    def f(x, step, loss):
        parts = [f"{x.shape}", "%d: %.2f" % (step, loss), f"{step}{len(x)}", str(step).zfill(3)]  # noqa: UP031
        return x * 2, " | ".join(parts) + "=" * step

    compiled = capture(f, fullgraph=True)
    assert_calls_agree(compiled, f, [(torch.ones(n), n, n / 7) for n in range(2, 9)])
    assert len(capture.graphs) == 2


def test_text_that_cannot_be_made_raises_in_its_place(capture):
    def f(x, loss):
        try:
            return x + 1, "%d" % loss  # noqa: UP031
        except ValueError:
            return x - 1, "none"

    assert_calls_agree(capture(f), f, [(X, 1.5), (X, 2.5), (X, float("nan"))])


def test_checks_of_tensors_join_the_graph_and_raise_the_users_exception():
    def f(probabilities, count):
        count.add_(1)
        choice, noise = Categorical(probabilities), Normal(probabilities, 2.0)
        if (probabilities > 5).any():
            raise OverflowError(f"{probabilities} is too large")
        draws = choice.sample(), Bernoulli(logits=probabilities).sample()
        return choice.log_prob(draws[0]), draws, kl_divergence(noise, Normal(0.0, 1.0))

    f(X, torch.zeros(1))  # `kl_divergence` fills a cache on its first call
    compiled, counts = jitnb.compile(f, fullgraph=True), (torch.zeros(1), torch.zeros(1))
    for seed, x in enumerate((X, X - 2, X * 2, X + 1)):
        assert_same(observed(seed, compiled, x, counts[0]), observed(seed, f, x, counts[1]))
    assert_same(*counts)
    assert len(jitnb.report(compiled).to_dict()["graphs"]) == 1


def test_a_loss_that_checks_its_arguments_is_one_graph(capture):
    loss = nn.GaussianNLLLoss()
    assert_calls_agree(capture(loss, fullgraph=True), loss, [(X, X * 2, X + 1), (X, X * 2, X - 2)])


def test_random_numbers_are_inputs_of_one_graph(capture):
    def f(x):
        return x * random.random() + random.uniform(0, random.randint(1, 5)) * random.gauss(0, 1)

    assert_calls_agree(capture(f, fullgraph=True), f, [(X,)] * 4)
    assert len(capture.graphs) == 1


@pytest.mark.breaks("native_call")
def test_the_spare_gaussian_of_a_generator_is_seen_by_draws_and_by_code(capture):
    def f(x, generator):
        first, spare = generator.gauss(0, 1), generator.gauss_next
        generator.gauss_next = None
        second = generator.gauss(0, 1)
        generator.seed(5)
        return x * first + second * generator.gauss(0, 1), spare

    compiled, ours, theirs = capture(f), random.Random(1), random.Random(1)
    for _ in range(3):
        assert_same(compiled(X, ours), f(X, theirs))
        assert ours.getstate() == theirs.getstate()


def test_the_spare_gaussian_is_seen_through_the_generators_dictionary(capture):
    def f(x, generator, attributes):
        first, spare = generator.gauss(0, 1), attributes["gauss_next"]
        vars(generator)["gauss_next"] = 0.25
        return x * first + generator.gauss(0, 2) * generator.gauss(0, 1), spare

    compiled, ours, theirs = capture(f, fullgraph=True), random.Random(1), random.Random(1)
    for _ in range(4):
        assert_same(compiled(X, ours, vars(ours)), f(X, theirs, vars(theirs)))
        assert ours.getstate() == theirs.getstate()
    assert len(capture.graphs) == 1


@pytest.mark.breaks("native_call")
def test_a_random_number_that_decides_a_branch_is_a_break(capture):
    def f(x):
        for _ in range(3):
            x = x * 2 if random.random() < 0.5 else x + 1
        return x

    assert_calls_agree(capture(f), f, [(X,)] * 12)
    assert capture.kinds == ["native_call"] and len(capture.graphs) == 2


def test_a_pure_cached_function_is_no_break_and_keeps_its_cache(capture):
    @functools.lru_cache
    def mask(size):
        return torch.ones(size, size).tril()

    compiled = capture(lambda x: mask(len(x)) @ x, fullgraph=True)
    assert_same(compiled(X), X.cumsum(0))
    mask(3).mul_(2)
    assert_same(compiled(X), X.cumsum(0) * 2)
    mask.cache_clear()
    assert_same(compiled(X), X.cumsum(0))
    assert len(capture.graphs) == 1


@pytest.mark.parametrize("body", ["log.append(1) or 2", "torch.rand(3)", "state['scale']"])
@pytest.mark.breaks("native_call")
def test_a_cached_function_that_sees_or_changes_anything_runs_in_its_place(capture, body):
    def run(compile):
        log, state = [], {"scale": 1}
        cached = functools.cache(eval(f"lambda: {body}", {"log": log, "state": state, "torch": torch}))

        def f(x):
            log.append(0)
            state["scale"] += 1
            return torch.rand(3) + x * cached()

        return [observed(0, compile(f), X) for _ in range(2)], log

    assert_same(run(capture), run(lambda f: f))
    assert capture.kinds == ["native_call"]


def test_an_implementation_that_is_registered_later_is_used(capture):
    scale = functools.singledispatch(lambda x: x * 2)
    compiled = capture(lambda x: scale(x), fullgraph=True)
    assert_same(compiled(X), X * 2)
    scale.register(torch.Tensor, lambda x: x * 3)
    assert_same(compiled(X), X * 3)


def test_a_dropout_rate_that_changes_is_an_input():
    def f(x, p):
        return F.dropout(x.sin().transpose(0, 1), p).sum(0) + F.dropout1d(x, p=p).sum(1)

    def with_gradient(function):
        return lambda x, p: (y := function(x, p), torch.autograd.grad(y.sum(), x))

    compiled, x = jitnb.compile(f, fullgraph=True, backend="aot_eager"), torch.rand(2, 3, 4, requires_grad=True)
    assert_calls_agree(with_gradient(compiled), with_gradient(f), [(x, p) for p in (0.1, 0.2, 0.3, 1.0)])
    assert len(jitnb.report(compiled).to_dict()["graphs"]) == 2


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: torch.linspace(0, 1, n).sum() * x,
        lambda x, n: F.layer_norm(x, (3,), eps=1 / n) * x,
        lambda x, n: {n: x * 2}.popitem()[1] + 1,
    ],
)
@pytest.mark.breaks("varying")
def test_an_operation_that_needs_each_exact_value_becomes_a_break(capture, f):
    assert_calls_agree(capture(f, recompile_limit=5), f, [(X, n) for n in range(2, 12)])
    assert set(capture.kinds) == {"varying"} and not capture.fallbacks


def test_a_training_step_has_only_boundaries(capture):
    def step(model, x):
        x = (x * 2).requires_grad_()
        model(x).sum().backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1), x.grad, model.weight.grad

    def run(function):
        torch.manual_seed(0)
        return function(nn.Linear(3, 2), X)

    assert_same(run(capture(step, fullgraph=True)), run(step))
    assert capture.kinds == ["new_leaf", "backward", "optimizer"]


def test_emptying_a_list_guards_no_length(capture):
    def f(x, seen):
        del seen[:]
        seen.append(x * 2)
        return seen

    compiled = capture(f)
    for length in range(3):
        assert_same(compiled(X, [0] * length), [X * 2])
    assert not capture.recompiles


@pytest.mark.breaks("data_dependent_shape", "requested")
def test_changes_are_told_in_the_users_names(capture):
    def f(x, rows):
        for row in rows:
            x = x + row.sum()
            jitnb.graph_break()
        return x[x > 4][:99].sum()

    compiled = capture(f)
    compiled(X, [X[:1], X[:1].double()])
    compiled(X + 9, (X[:1],))
    line = f.__code__.co_firstlineno
    names = {name for name, _, _ in capture.changes}
    assert {f"the items of the loop at line {line + 1}", f"the shape of the value at line {line + 4}"} <= names
    assert not any(word in name for name in names for word in ("index", "sequence", "inner"))


def test_a_change_in_what_inputs_share_is_no_change_of_mode(capture):
    compiled, x = capture(lambda a, b: a.add_(1) + b), X.clone()
    compiled(x, X)
    compiled(x, x[:])
    assert [each.cause for each in capture.recompiles] == ["input"]


@pytest.mark.breaks("varying")
def test_a_loop_over_a_list_whose_length_keeps_changing_is_compiled_pass_by_pass(capture):
    def f(x, gains):
        for gain in gains:
            x = (x * gain).sin()
        return x

    assert_calls_agree(capture(f), f, [(X, [X] * length) for length in range(2, 16)])
    assert capture.kinds == ["varying"] and len(capture.graphs) <= 5 and not capture.fallbacks


@pytest.mark.breaks("limit", "varying")
@pytest.mark.falls_back("limit")
def test_a_function_in_which_every_length_varies_is_left_to_python(capture):
    def f(rewards, log_probabilities):
        total, returns = 0, []
        for reward in rewards[::-1]:
            total = reward + 0.9 * total
            returns.insert(0, total)
        return torch.stack([-a * b for a, b in zip(log_probabilities, torch.tensor(returns))]).sum()

    assert_calls_agree(capture(f), f, [([1.0] * n, [X[0]] * n) for n in range(2, 20)])
    assert len(capture.graphs) < 8 and [each.kind for each in capture.fallbacks] == ["limit"]


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_joins_the_graph(capture, reverse):
    from torch._higher_order_ops.associative_scan import associative_scan

    def f(x):
        combine = lambda left, right: (left[0] + right[0], left[1] * right[1])
        return associative_scan(combine, (x, x + 1), 0, reverse=reverse, combine_mode="generic")

    turn = lambda x: x.flip(0) if reverse else x
    assert_same(capture(f, fullgraph=True)(X), (turn(turn(X).cumsum(0)), turn(turn(X + 1).cumprod(0))))


def test_an_update_written_by_hand_has_no_break():
    def step(parameters, x):
        for each in parameters:
            each.grad = None
        assert parameters[0].grad is None
        (x * parameters[0] + parameters[1]).square().sum().backward()
        for each in parameters:
            each.data -= 0.1 * each.grad

    def run(function):
        parameters = [X.clone().requires_grad_(), X.flip(0).requires_grad_()]
        for _ in range(3):
            function(parameters, X)
        return parameters, [each._version for each in parameters]

    assert_same(run(jitnb.compile(step, fullgraph=True, backend="aot_eager")), run(step))


def test_an_assignment_of_many_values_under_a_mask_is_no_break(capture):
    def f(x):
        y = torch.zeros(3)
        y[x > 1] = x[:2]
        return y

    assert_same(capture(f)(X), f(X))
    assert not capture.kinds and len(capture.graphs) == 1


@pytest.mark.breaks("tensor_identity")
def test_an_assignment_of_data_does_not_rely_on_inputs_that_happen_to_share_memory(capture):
    def f(target, source):
        target.data = source.data
        return target * 2

    compiled = capture(f)
    compiled(X, X[:])
    assert_same(compiled(torch.zeros(3), X), X * 2)
    assert capture.kinds == ["tensor_identity"]


@pytest.mark.breaks("tensor_identity", "unsupported_tensor")
def test_an_assignment_of_conjugated_data_is_made(capture):
    def f(z):
        z.data = z.data.conj()
        return z * 2

    assert_same(capture(f)(X * 1j), f(X * 1j))
    assert "tensor_identity" in capture.kinds


def test_a_dropout_rate_out_of_range_reaches_the_users_handler(capture):
    def f(x, p):
        try:
            return F.dropout(x, p)
        except ValueError:
            return -x

    assert_calls_agree(capture(f), f, [(X, p) for p in (0.1, 0.2, 1.5, 0.3)])
    assert capture.graphs and not capture.fallbacks


@pytest.mark.parametrize(
    "text", ["'%c' % n", "f'{n:c}'", "'{:c}'.format(n)", "'{0[1]}'.format(s)", "'{:{}}'.format(n, s)"]
)
def test_text_that_fails_for_some_values_raises_in_its_place(capture, text):
    make = eval(f"lambda n, s: {text}")

    def f(x, n, s):
        try:
            return x + 1, make(n, s)
        except (OverflowError, IndexError, ValueError):
            return x - 1, "none"

    assert_calls_agree(capture(f), f, [(X, 65, "10"), (X, 66, "11"), (X, -1, "q")])
    assert capture.graphs and not capture.fallbacks


@pytest.mark.breaks("native_call")
def test_a_cache_evicts_in_the_middle_of_a_call(capture):
    zeros = functools.lru_cache(maxsize=1)(lambda size: torch.zeros(size))

    def f(x):
        zeros(3).add_(x)
        return zeros(2) + 1, zeros(3) + 1

    assert_same(capture(f)(X), (torch.ones(2), torch.ones(3)))
    assert capture.graphs


@pytest.mark.breaks("assertion")
def test_a_check_that_keeps_failing_becomes_a_break():
    def f(x):
        try:
            if x.sum() > 0:
                raise ValueError
        except ValueError:
            return x.sin()
        return x.cos()

    compiled = jitnb.compile(f)
    assert_calls_agree(compiled, f, [(X,)] * 6 + [(-X,)])
    assert [(each["kind"], each["count"]) for each in jitnb.report(compiled).to_dict()["breaks"]] == [("assertion", 4)]


@pytest.mark.breaks("outside_iterator")
def test_a_loop_over_a_data_loader_is_one_break_and_no_recompile(capture):
    def f(loader):
        total = torch.zeros(())
        for _, batch in enumerate(itertools.islice(loader, 9)):
            total = total + batch.sum()
        return total * 2

    assert_calls_agree(capture(f), f, [(torch.utils.data.DataLoader(X, shuffle=True),)])
    assert capture.kinds == ["outside_iterator"] and not capture.recompiles


@pytest.mark.breaks("requested")
def test_leaving_a_loop_that_holds_a_break_is_no_recompile(capture):
    def f(x):
        for _ in range(4):
            x = x.sin()
            jitnb.graph_break()
        return x * 2

    assert_same(capture(f)(X), f(X))
    assert capture.graphs and not capture.recompiles


@pytest.mark.parametrize(
    ("calls", "outcome"),
    [
        ([(X, 1), (X, 2)], "k is now an input, so other values reuse this."),
        ([(X, None), (X, X)], ""),
        ([(X, 1), (X[:2], 1), (X[:1], 1)], "Sizes 0 and 1 get code of their own."),
    ],
)
def test_a_recompile_says_truly_what_comes_of_it(capture, calls, outcome):
    f = lambda x, k: x.sin() if k is None else x * (k / 2)
    assert_calls_agree(capture(f), f, calls)
    assert capture.recompiles[-1].outcome == outcome


@pytest.mark.parametrize("make_rows", [lambda n: torch.ones(n, 3), lambda n: [X] * n])
@pytest.mark.breaks
def test_a_length_that_changes_along_with_other_things_is_to_blame(capture, make_rows):
    def f(rows, gain):
        total = X * gain
        for row in rows:
            total = total * gain + row
        return total

    assert_calls_agree(capture(f), f, [(make_rows(n), gain) for n, gain in ((2, 1), (3, 1), (4, 1), (5, 0.5))])
    assert "varying" in capture.kinds


def test_a_string_whose_class_alone_is_asked_for_is_not_guarded(capture):
    def f(batch):
        moved = {key: each.double() if torch.is_tensor(each) else each for key, each in batch.items()}
        return moved, [
            (hasattr(each, "to"), type(each), isinstance(each, str | nn.Parameter)) for each in batch.values()
        ]

    compiled = capture(f, fullgraph=True)
    assert_calls_agree(compiled, f, [({"x": X, "file": f"{n}.png"},) for n in range(4)])
    assert len(capture.graphs) == 1
    assert_calls_agree(compiled, f, [({"x": X, "file": X},)])


@pytest.mark.breaks("native_call")
def test_a_hook_that_is_registered_for_each_call_compiles_once(capture):
    def run(call, **options):
        seen = []
        with model.register_forward_hook(lambda *args: seen.append((len(args), args[-1])), **options):
            return call(X), seen

    model = nn.Linear(3, 2)
    compiled = capture(model, fullgraph=True)
    for _ in range(3):
        assert_same(run(compiled), run(model))
    assert len(capture.graphs) == 1
    assert_same(run(compiled, with_kwargs=True), run(model, with_kwargs=True))

    registering_inside = capture(run)
    for _ in range(3):
        assert_same(registering_inside(model), run(model))
    assert len(capture.graphs) == 3


def test_a_dictionary_with_numbers_as_keys_is_read_as_it_is_now(capture):
    def f(scales, other, key):
        other[1] = 7
        return [X * scale + index for index, scale in [*scales.items()]], key in scales, sum(scales.values())

    compiled = capture(f, fullgraph=True)
    for scales, is_shared, key in [({1: 2}, False, 1), ({3: 2}, False, 1), ({3: 2}, True, 1), ({3: 2, 4: 5}, False, 4)]:
        copies = dict(scales), dict(scales)
        assert_same(*(g(each, each if is_shared else {}, key) for g, each in zip((compiled, f), copies)))


@pytest.mark.parametrize("key_of", [int, str])
def test_a_key_that_keeps_changing_is_looked_up_on_each_call(capture, key_of):
    table = {key_of(n): X * n for n in range(6)}

    def f(key):
        return table[key] + 1 if key in table else table.get(key, X) - 1

    compiled = capture(f, fullgraph=True)
    assert_calls_agree(compiled, f, [(key_of(n),) for n in range(9)])
    assert len(capture.graphs) == 3
    table[key_of(8)] = table[key_of(2)] = -X
    assert_calls_agree(compiled, f, [(key_of(8),), (key_of(2),), (None,)])


def test_a_changing_key_finds_what_has_just_been_written(capture):
    def f(table, other, key):
        before = table[key]
        other["b"] = X * 9
        return before + table[key]

    compiled = capture(f, fullgraph=True)
    for key, is_shared in [("a", False), ("b", False), ("b", True), ("a", True), ("b", True)]:
        tables = [{"a": X, "b": -X} for _ in range(2)]
        assert_same(*(g(each, each if is_shared else {}, key) for g, each in zip((compiled, f), tables)))


@pytest.mark.breaks("backward_hook")
def test_a_backward_hook_that_is_registered_for_each_call_compiles_once(capture):
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), []
    compiled = capture(model)
    for _ in range(3):
        with model[1].register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0])):
            compiled(X).sum().backward()
    assert_same(seen, [model[1].weight.detach()[0]] * 3)
    assert len(capture.graphs) == 1


def test_a_descriptor_that_only_sets_is_read_from_the_instance(capture):
    class Doubling:
        def __set__(self, owner, value):
            vars(owner)["scale"] = 2 * value

    class Settings:
        scale = Doubling()

    settings = Settings()
    settings.scale = 3
    assert capture(lambda x: x * settings.scale)(torch.ones(1)).item() == 6
    assert len(capture.graphs) == 1 and not capture.breaks
