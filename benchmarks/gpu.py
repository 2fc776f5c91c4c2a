"""Everything that needs a GPU: the Triton tests, random programs, and a race against eager and torch.compile.

    python -m benchmarks.gpu [--race-only] [--autotune] [--minutes 9] [NAME|GROUP ...]

It needs neither IPython nor a network, and ends within the time limit. Each workload has a process of its own, so a
crash costs only its row. Several compile at once, and are then timed one at a time.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import jitnb
from benchmarks import harness
from benchmarks.harness import PEER
from benchmarks.workloads import GPT, WORKLOADS, inference
from jitnb.backends.triton import obstacle_on

ROOT = Path(__file__).parent.parent
BATCH = 10  # calls that are queued before the host waits for the GPU
SHARE_FOR_TESTS = 0.35  # of the time limit
SECONDS_TO_TIME = 8  # are kept for each workload that is compiling
SECONDS_TO_EXIT = 2
GIB_PER_PROCESS = 4
GRAPHS = " + graphs"  # in a contender's name: with CUDA graphs
CONTENDERS = ("eager", PEER, PEER + GRAPHS, "jitnb", "jitnb" + GRAPHS)

# Workload -> for each argument, how many times it is repeated along each dimension. The laptop's sizes would fit in a
# GPU's cache and time only the launches.
REPEATS = {
    "bias_gelu": [(16, 4), (4,)],
    "masked_softmax": [(4, 4, 4), (4, 4)],
    "rmsnorm_train": [(64, 1), (64, 1)],
    "cross_entropy_train": [(8, 8), (8,)],
    "nbody_forces": [(4, 1), (4,)],
    "heat_stencil": [(8, 8)],
    "decoding": [(1, 1)],
    "gpt_train": [(32, 1), (32, 1)],
    "convnet_train": [(16, 1, 1, 1), (16,)],
    "mlp_train": [(64, 1), (64,)],
    "lstm_train": [(1, 1, 1)],
    "gpt_infer": [(32, 1)],
    "convnet_infer": [(16, 1, 1, 1)],
    "minilm_infer": [(8, 1), (8, 1)],
    "distilgpt2_infer": [(8, 1)],
    "tiny_affine": [(1,), (1,)],
    "tiny_mlp": [(1, 1)],
    "pendulum_rk4": [(1, 1)],
}


class Decoder(GPT):
    """Gives the logits after one more token, and keeps each layer's keys and values in a cache of fixed size."""

    def __init__(self, vocab=8192, width=768, depth=6, context=32):
        super().__init__(vocab, width, depth, context)
        for block in self.blocks:
            block.register_buffer("cache", torch.zeros(2, 1, block.heads, context, width // block.heads))

    def forward(self, token, place):
        x = self.tokens(token) + self.places(place)
        is_seen = torch.arange(self.places.num_embeddings, device=x.device)[None] <= place
        for block in self.blocks:
            parts = block.qkv(block.norm1(x)).view(3, 1, block.heads, 1, -1)
            block.cache.index_copy_(3, place, parts[1:])
            x = x + block.out(F.scaled_dot_product_attention(parts[0], *block.cache, is_seen).reshape(x.shape))
            x = x + block.mlp(block.norm2(x))
        return self.head(self.norm(x))


def decoding(**sizes):
    model = Decoder(**sizes)
    return inference(model, None, torch.randint(model.tokens.num_embeddings, (1, model.places.num_embeddings)))


def decoding_loop(model, tokens):
    """The tokens are given, so that rounding cannot send two contenders down different texts."""
    token, place = tokens[:, :1].clone(), tokens.new_zeros(1)

    def loop():
        for position in range(tokens.shape[1]):
            logits = model(token.copy_(tokens[:, position, None]), place.fill_(position))
        return [logits]

    return loop


def minilm_infer():
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6))
    ids, mask = torch.randint(20000, (8, 64)), torch.ones(8, 64, dtype=torch.long)
    mask[1::2, 48:] = 0
    return inference(model, lambda i, m: model(input_ids=i, attention_mask=m).last_hidden_state, ids, mask)


def distilgpt2_infer():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    return inference(model, lambda i: model(input_ids=i).logits, torch.randint(50000, (1, 64)))


# The pretrained models are built from their configurations, with random weights.
FROM_CONFIGS = {each.__name__: ("inference", each) for each in (minilm_infer, distilgpt2_infer)}
BUILDERS = WORKLOADS | FROM_CONFIGS | {"decoding": ("decoding", decoding)}


def build(name, device):
    torch.manual_seed(0)
    with torch.device(device):
        work = BUILDERS[name][1]()
    if device == "cpu":
        return work
    grown = {
        arg: arg.detach().repeat(times).requires_grad_(arg.requires_grad)
        for arg, times in zip(work.args, REPEATS[name], strict=True)
    }
    return replace(work, args=tuple(grown.values()), trainable=[grown.get(t, t) for t in work.trainable])


def stepper(contender, work, options):
    fn, graphs = work.fn, contender.endswith(GRAPHS)
    if contender.startswith(PEER):
        fn = torch.compile(fn, mode="reduce-overhead" if graphs else None)
    elif contender != "eager":
        fn = jitnb.compile(fn, fullgraph=True, cuda_graphs=graphs, **options)
    if isinstance(work.fn, Decoder):
        return decoding_loop(fn, *work.args)
    return harness.stepper("eager", replace(work, fn=fn))


def checked_steps(work, contenders, options):
    """The step of each contender that gives eager's results, and what went wrong with each of the others."""
    steps, faults, want = {}, {}, stepper("eager", work, options)()
    for contender in contenders:
        try:
            step = stepper(contender, work, options)
            for _ in range(4):  # a CUDA graph is replayed from the second or third call on
                harness.require_eagers_results(step(), want)
            fallbacks = harness.facts()["fallbacks"] if contender.startswith("jitnb") else ()
            assert not fallbacks, fallbacks[0]["reason"]
            steps[contender] = step
        except Exception as error:
            faults[contender] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return steps, faults


def seconds_per_call(steps, synchronize, calls=BATCH):
    def batch(step):
        for _ in range(calls):
            step()
        synchronize()

    seconds = harness.race({name: partial(batch, step) for name, step in steps.items()}, rounds=5)
    return {name: total / calls for name, total in seconds.items()}


def race_in_child(name, device, options, parent):
    torch.backends.cudnn.allow_tf32 = False  # its rounding would hide a wrong result
    work = build(name, device)
    torch.set_grad_enabled(bool(work.trainable))
    steps, faults = checked_steps(work, CONTENDERS, options)
    parent.send(faults)
    parent.recv()  # the GPU is free
    calls = 1 if isinstance(work.fn, Decoder) else BATCH  # its step is a whole loop
    parent.send(seconds_per_call(steps, torch.get_device_module(device).synchronize, calls))


def answer(pipe, deadline):
    """None if the child has died, or time is up."""
    try:
        return pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else None
    except EOFError:
        return None


def race_together(names, device, options, deadline):
    """Yields each name, with the faults and the seconds of its contenders. Both are None if it did not finish."""
    context, children = multiprocessing.get_context("spawn"), {}
    try:
        for name in names:
            ours, theirs = context.Pipe()
            children[name] = context.Process(target=race_in_child, args=(name, device, options, theirs)), ours
            children[name][0].start()
            theirs.close()
        ready_by = max(deadline - SECONDS_TO_TIME * len(names), (time.monotonic() + deadline) / 2)
        faults = {name: answer(pipe, ready_by) for name, (_, pipe) in children.items()}
        for name in sorted(names, key=lambda name: faults[name] is not None):  # stragglers are stopped first
            child, pipe = children[name]
            if faults[name] is not None:
                pipe.send(None)
            seconds = None if faults[name] is None else answer(pipe, deadline)
            child.join(SECONDS_TO_EXIT if seconds else 0)
            child.kill()
            yield name, faults[name], seconds
    finally:
        for child, _ in children.values():
            child.kill()


def race_all(names, device, options, jobs, deadline):
    """Prints two tables, and returns the names of the workloads that failed or did not finish."""
    failed, notes, rows = [], [], {}
    harness.header("Microseconds for a call", "Workload", *CONTENDERS)
    for start in range(0, len(names), jobs):
        if time.monotonic() > deadline - 2 * SECONDS_TO_TIME:
            notes.append(f"Not started, for lack of time: {', '.join(names[start:])}")
            failed += names[start:]
            break
        for name, faults, seconds in race_together(names[start : start + jobs], device, options, deadline):
            notes += [f"{name}, {contender}: {fault}" for contender, fault in (faults or {}).items()]
            if seconds is None or any(contender.startswith("jitnb") for contender in faults):
                failed.append(name)
            if seconds is None:
                notes.append(f"{name} crashed, or ran out of time")
                continue
            harness.row(name, *(f"{1e6 * seconds[each]:.1f}" if each in seconds else "failed" for each in CONTENDERS))
            rows.setdefault(BUILDERS[name][0], []).append(seconds)
    pairs = [(ours, theirs) for end in ("", GRAPHS) for ours in ["jitnb" + end] for theirs in ("eager", PEER + end)]
    harness.header("Speed-ups, as geometric means", "Group", *(f"{ours} over {theirs}" for ours, theirs in pairs))
    for group, members in rows.items():
        ratios = ([row[theirs] / row[ours] for row in members if {ours, theirs} <= set(row)] for ours, theirs in pairs)
        harness.row(group, *(f"{statistics.geometric_mean(each):.2f}x" if each else "" for each in ratios))
    print("", *notes, sep="\n")
    return failed


def run_tests(device, jobs, deadline):
    """Returns the names of the commands that failed or did not finish."""
    # The workloads' cubins are the same on every machine, and slow to make.
    files = sorted(path for path in ROOT.glob("tests/backends/triton/test_*.py") if path.stem != "test_workloads")
    commands = {"random programs": ["tests.programs", "--backend=triton", f"--device={device}", "--shown=1"]}
    commands |= {path.stem: ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", path] for path in files}

    def passes(name):
        command, limit = [sys.executable, "-m", *commands[name]], max(0, deadline - time.monotonic())
        try:
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            print(f"{name}: out of time", flush=True)
            return False
        shown = (done.stdout + done.stderr)[-3000:] if done.returncode else done.stdout.splitlines()[-1]
        print(f"{name}: {shown}", flush=True)
        return not done.returncode

    with ThreadPoolExecutor(jobs) as pool:
        return [name for name, has_passed in zip(commands, pool.map(passes, commands)) if not has_passed]


def why_no_gpu():
    if torch.cuda.is_available():
        return obstacle_on(torch.device("cuda", 0))
    return f"torch {torch.__version__} {'finds no GPU' if torch.backends.cuda.is_built() else 'was built without CUDA'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME|GROUP", help=f"workloads to race: {', '.join(REPEATS)}")
    parser.add_argument("--race-only", action="store_true")
    parser.add_argument("--autotune", action="store_true")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit")
    parser.add_argument("--jobs", type=int, help="processes at once; by default, as many as cores and memory allow")
    parser.add_argument("--rehearse", action="store_true", help="go through it all on the CPU, to try the script")
    args = parser.parse_args()
    start, words = time.monotonic(), {name: {name, BUILDERS[name][0]} for name in REPEATS}
    if unknown := set(args.names).difference(*words.values()):
        parser.error(f"no such workload or group: {min(unknown)}")
    if not args.rehearse and (reason := why_no_gpu()):
        print(f"Skipped: {reason}.")
        return

    names = [name for name in REPEATS if not args.names or words[name] & set(args.names)]
    if not importlib.util.find_spec("transformers"):
        print(f"Left out, since transformers is not installed: {', '.join(FROM_CONFIGS)}")
        names = [name for name in names if name not in FROM_CONFIGS]
    device, machine, jobs = "cpu", "A rehearsal on the CPU", args.jobs or 1
    if not args.rehearse:
        gpu = torch.cuda.get_device_properties(0)
        room = min(3 * os.cpu_count() // 2, gpu.total_memory // (GIB_PER_PROCESS << 30))
        device, machine, jobs = "cuda", gpu.name, args.jobs or max(room, 1)
    print(f"{machine}, torch {torch.__version__}, {jobs} at once", flush=True)
    os.environ.update(JITNB_STRICT="1", HF_HUB_OFFLINE="1", TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    failed = [] if args.race_only else run_tests(device, jobs, start + 60 * args.minutes * SHARE_FOR_TESTS)
    failed += race_all(names, device, {"autotune": args.autotune}, jobs, start + 60 * args.minutes)
    if failed:
        sys.exit(f"Failed or unfinished: {', '.join(failed)}")


if __name__ == "__main__":
    main()
