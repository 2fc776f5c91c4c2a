"""Libraries' own drivers, called as their users call them, give eager's results with the model compiled."""

import re

import pytest

LANGUAGE_MODELS = """\
import transformers
transformers.logging.set_verbosity_error()
special = dict(vocab_size=40, bos_token_id=0, eos_token_id=0, pad_token_id=0)
gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, **special)).eval()
sizes = dict(num_layers=1, d_model=16, d_kv=8, d_ff=16, num_heads=2, decoder_start_token_id=0)
t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **special)).eval()
ids, length = torch.randint(1, 40, (1, 5)), dict(min_new_tokens=5, max_new_tokens=5)
"""
CLASSIFIER = """\
import transformers
transformers.logging.set_verbosity_error()
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "comes", "late"]
tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
sizes = dict(vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
bert = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
"""
TRAINER = """\
data = [dict(input_ids=torch.randint(5, 8, (6,)), labels=index % 2) for index in range(12)]
settings = transformers.TrainingArguments(
    folder, per_device_train_batch_size=4, num_train_epochs=1, learning_rate=0.01, adam_epsilon=1e-3,
    optim="adamw_torch", save_strategy="no", disable_tqdm=True, use_cpu=True, report_to=[],
)
transformers.Trainer(bert, settings, train_dataset=data).train()
result = bert.classifier.weight
"""
LIGHTNING = """\
import lightning
class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
    def training_step(self, batch, index):
        return F.mse_loss(self.net(batch), batch[:, :1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
model, loader = Regression(), torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True)
lightning.Trainer(max_epochs=2, barebones=True, accelerator="cpu").fit(model, loader)
result = model.net[0].weight
"""
SOLVER = "from torchdiffeq import odeint\ny0, times = torch.ones(3).double(), torch.linspace(0, 1, 3).double()\n"
GPT = {"GPT2LMHeadModel"}
# name -> set-up, the cell, and what must have run generated kernels
JOBS = {
    "greedy": (LANGUAGE_MODELS, "result = gpt.generate(ids, **length)", GPT),
    "sampled": (LANGUAGE_MODELS, "result = gpt.generate(ids, do_sample=True, top_p=0.9, **length)", GPT),
    "beams": (LANGUAGE_MODELS, "result = gpt.generate(ids, num_beams=3, **length)", GPT),
    "encoder-decoder": (
        LANGUAGE_MODELS,
        "result = t5.generate(ids, **length)",
        {"T5Stack", "T5ForConditionalGeneration"},
    ),
    "pipeline": (
        CLASSIFIER + "classify = transformers.pipeline('text-classification', bert.eval(), tokenizer=tokenizer)",
        "result = [each['score'] for each in classify(['rain comes late', 'late rain comes'])]",
        {"BertForSequenceClassification"},
    ),
    "Trainer": (CLASSIFIER, TRAINER, {"BertForSequenceClassification", "AdamW.step"}),
    "fit": ("", LIGHTNING, {"Regression.training_step", "Adam.step"}),
    "odeint": (SOLVER, "result = odeint(lambda t, y: t - y.sin() * y, y0, times)", {"_PerturbFunc"}),
}


@pytest.mark.parametrize(("setup", "cell", "compiled"), JOBS.values(), ids=JOBS)
def test_a_librarys_driver_runs_the_model_compiled(kernel, tmp_path, setup, cell, compiled):
    results = []
    for magic in ("", "%%compile\n"):
        kernel.ok(f"torch.manual_seed(0)\nfolder = {str(tmp_path)!r}\n{setup}")
        outcome = kernel.ok(magic + cell)
        results.append(kernel.value("torch.as_tensor(result).flatten().tolist()"))
    assert results[1] == pytest.approx(results[0], rel=1e-4, abs=1e-6)
    kernels = kernel.facts("kernels", "function", "kind", "calls")
    assert {name for name, kind, calls in kernels if kind == "generated" and calls} == compiled
    assert not kernel.facts("breaks", "reason") and not kernel.facts("fallbacks", "reason")
    assert re.search(r"\d+% of this cell's .* ran compiled", outcome.shown)
    assert kernel.value("nn.Module._compiled_call_impl") is None


def test_the_card_names_the_largest_part_that_was_not_compiled(kernel):
    kernel.ok("import time\nmodel, x = nn.Linear(4, 4), torch.ones(4)")
    outcome = kernel.ok("%%compile\ny = model(x).tanh()\ntime.sleep(0.5)")
    assert outcome.shown.endswith(f"was at In[{outcome.count}]:3: time.sleep(0.5)")
    outcome = kernel.ok("%%compile\ndef f(t):\n    time.sleep(0.5)\n    return t.sin()\ny = f(x)")
    assert outcome.shown.endswith(f"was time.sleep() at In[{outcome.count}]:3: time.sleep(0.5)")


def test_the_card_names_the_magics_own_time(kernel):
    kernel.ok("import time, unittest.mock\nx, transform = torch.ones(4), get_ipython().transform_ast")
    kernel.ok("slowed = lambda tree: time.sleep(0.2) or transform(tree)")
    kernel.ok("patch = unittest.mock.patch.object(get_ipython(), 'transform_ast', slowed)\npatch.start()")
    try:
        assert "was the magic's own work" in kernel.ok("%%compile\ny = x.tanh() + 1").shown
    finally:
        kernel.ok("patch.stop()")


def test_a_checkpoint_at_the_top_level_is_traced(kernel):
    kernel.ok("from torch.utils.checkpoint import checkpoint\nblock, x = nn.Linear(4, 4), torch.ones(4)")
    kernel.ok("%%compile\nh = checkpoint(block, x, use_reentrant=False)")
    assert kernel.facts("functions", "name", "graphs", "breaks") == [("<h>", 1, 0)]


@pytest.fixture
def always(kernel):
    kernel.ok("model, x = nn.Linear(4, 4), torch.ones(4)\n%jitnb on")
    yield kernel
    kernel.ok("%jitnb off")


def test_on_compiles_every_cell_until_off(always):
    outcome = always.ok("y = model(x).tanh()\ny.shape")
    assert outcome.value == "torch.Size([4])" and outcome.shown.startswith("<y>   1 graph | 0 breaks")
    assert f"at In[{outcome.count}]:1" in outcome.shown and always.value("In[-2]") == "y = model(x).tanh()\ny.shape"
    assert len(always.ok("%%compile\nz = x.exp()").displays) == 1
    assert always.ok("import asyncio\nawait asyncio.sleep(0)\n(x * 2).sum().item()").value == "8.0"
    always.ok("%jitnb off")
    assert not always.ok("y = model(x).sin()").displays


def test_on_shows_nothing_for_a_cell_with_no_tensor_work_and_leaves_its_functions_alone(always):
    cell = (
        "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nfor i in range(9):\n    last = fib(i)\nlast"
    )
    outcome = always.ok(cell)
    assert (outcome.value, outcome.displays) == ("21", []) and not always.facts("functions", "name")
    assert not always.ok("def act(t):\n    return F.gelu(t)").displays
    assert always.ok("act(x);").shown.startswith("act   1 graph")


def test_on_gives_an_error_its_own_line(always):
    outcome = always.run("y = x * 2\n\nz = y @ torch.ones(3)")
    assert f"Cell In[{outcome.count}], line 3" in outcome.traceback and "File " not in outcome.traceback


def test_on_shows_a_cells_own_hooks_what_eager_saves(always):
    hooks = "torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)"
    cell = f"w, saved = torch.ones(3, requires_grad=True), []\nwith {hooks}:\n    y = w.sin().cos().sin()\nlen(saved)"
    assert always.ok(cell).value == "3"


def test_a_cell_that_walks_autograds_nodes_sees_eagers_and_says_so(kernel):
    kernel.ok("x = torch.ones(2, requires_grad=True)\ndef second(t): return t.grad_fn.next_functions[0][0].name()")
    outcome = kernel.ok("%%compile\ny = (x * 2).sin()\nprint(second(y))")
    assert outcome.printed == "MulBackward0\n" and "walks autograd's nodes" in outcome.shown


def test_a_branch_whose_test_calls_a_function_of_tensors_is_compiled(kernel):
    kernel.ok("x = torch.ones(2)\ndef energy(t): return t.square().sum()")
    kernel.ok("%%compile\nif energy(x) > 1:\n    best = x")
    assert kernel.facts("functions", "name", "graphs") == [("<best>", 1)] and kernel.value("best is x")


def test_a_graph_that_falls_back_is_no_part_of_the_compiled_share(kernel):
    kernel.ok("model, x = nn.Linear(2000, 2000), torch.ones(2000, 2000)")
    outcome = kernel.ok("%%compile\ny = model(x).sum()\nx.mul_(2);")
    assert "ran eagerly" in outcome.shown and f"was <y> at In[{outcome.count}]:2" in outcome.shown
