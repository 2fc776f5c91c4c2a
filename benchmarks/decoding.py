"""Tokens a second of `generate`, beside eager and beside the limit that reading the weights from memory sets.

Run it alone with `python -m benchmarks --only decoding`. It needs transformers, and downloads two small models.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import jitnb
from benchmarks.harness import header, row, seconds
from jitnb.backends.cpu.builder import I32, I64, PTR, IrBuilder
from jitnb.backends.cpu.machine import host_machine
from jitnb.backends.cpu.native import Compilation

MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": torch.bfloat16, "openai-community/gpt2": torch.float32}
PROMPT, TOKENS, ROUNDS = 20, 64, 3


def seconds_to_read(size):
    """The best time that PyTorch's number of threads take to read so many bytes, as one to eight streams each."""
    b, memory = IrBuilder(host_machine()), torch.ones(torch.get_num_threads(), size // 4 // torch.get_num_threads())
    line, counts = I32.vector(16), (1, 2, 4, 8)
    for streams in counts:
        with b.function(f"read{streams}", [PTR, I64], exported=True) as (start, length):
            total, part = b.variable(0, line), length // (streams * line.lanes) * line.lanes
            with b.loop(0, part, line.lanes) as index:
                for stream in range(streams):
                    total.value |= b.load(line, start, index + stream * part)
            b.store(total.value, start)
    with Compilation(b.machine) as compilation:
        library = compilation.load([compilation.add(b.text())])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    with ThreadPoolExecutor(len(memory)) as pool:

        def read(streams):
            function = signature(library.address(f"read{streams}"))
            list(pool.map(lambda share: function(share.data_ptr(), len(share)), memory))

        return min(seconds(partial(read, streams)) for streams in counts * 8)


def bytes_a_token(model):
    """Every weight but the tables of embeddings, of which a step reads one row, unless the last layer shares one."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    return sum(weight.nbytes for weight in set(model.parameters()) - tables | {model.get_output_embeddings().weight})


def tokens_a_second(model, prompt):
    """Of the tokens after the first, whose time is the prompt's."""
    generate = lambda count: model.generate(prompt, max_new_tokens=count)
    return TOKENS / (seconds(partial(generate, TOKENS + 1)) - seconds(partial(generate, 1)))


def decoding(_):
    import transformers

    transformers.logging.set_verbosity_error()
    header("Decoding, in tokens a second", "Model", "Eager", "jitnb", "Limit", "Memory, GB/s", "Share of the limit")
    for name, dtype in MODELS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        model.generation_config.eos_token_id = None  # so that no text ends early
        prompt, size, compiled = torch.arange(100, 100 + PROMPT)[None], bytes_a_token(model), jitnb.compile(model)
        tokens_a_second(compiled, prompt)  # compiles it
        rounds = [
            (tokens_a_second(model, prompt), tokens_a_second(compiled, prompt), 1 / seconds_to_read(size))
            for _ in range(ROUNDS)
        ]
        eager, ours, limit = map(max, zip(*rounds))
        figures = (f"{figure:.0f}" for figure in (eager, ours, limit, limit * size / 1e9))
        row(f"{name}, {str(dtype).removeprefix('torch.')}", *figures, f"{ours / limit:.0%}")
