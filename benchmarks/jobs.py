"""Whole cells, as notebook users write them with no thought of a compiler. `sittings.py` times them."""

from dataclasses import dataclass
from textwrap import dedent


@dataclass
class Job:
    setup: str
    data: str  # runs before each run of the cell, untimed
    cell: str  # leaves its answer in `result`
    peer: str = "model.forward = torch.compile(model.forward)"  # what a user of torch.compile would add
    tolerance: float = 1e-3

    def __post_init__(self):
        self.setup, self.data, self.cell = dedent(self.setup), dedent(self.data), dedent(self.cell).strip()


def pretrained(kind, name):
    """Set-up for a Hugging Face model, and for random sentences to give it."""
    return dedent(f"""
        import transformers
        tokenizer = transformers.AutoTokenizer.from_pretrained({name!r})
        model = transformers.{kind}.from_pretrained({name!r})
        words = 'the a small river town keeps old maps of every road while new people ask why rain comes late'.split()
        def sentence(low, high):
            return ' '.join(words[i] for i in torch.randint(len(words), (int(torch.randint(low, high, ())),)))
        """)


JOBS = {
    "generate": Job(
        pretrained("AutoModelForCausalLM", "openai-community/gpt2"),
        "prompt = tokenizer(sentence(8, 30), return_tensors='pt')",
        "result = model.generate(**prompt, max_new_tokens=100, min_new_tokens=100, do_sample=False)",
    ),
    # This model loads in bfloat16, whose rounding may change a token. So the first logits are compared.
    "chat_bfloat16": Job(
        pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        """
        chat = [{'role': 'user', 'content': sentence(8, 30)}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors='pt', return_dict=True)
        """,
        """
        out = model.generate(**prompt, max_new_tokens=100, min_new_tokens=100, do_sample=True, top_p=0.9,
                             output_logits=True, return_dict_in_generate=True)
        result = out.logits[0]
        """,
        tolerance=0.1,
    ),
    "embed": Job(
        pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        "texts = [sentence(5, 60) for _ in range(1000)]",
        """
        vectors = []
        with torch.no_grad():
            for start in range(0, len(texts), 32):
                batch = tokenizer(texts[start : start + 32], padding=True, return_tensors='pt')
                hidden, mask = model(**batch).last_hidden_state, batch['attention_mask'][..., None]
                vectors.append(F.normalize((hidden * mask).sum(1) / mask.sum(1), dim=1))
        result = torch.cat(vectors)
        """,
    ),
    "fine_tune": Job(
        pretrained("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased")
        + "optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)",
        """
        encode = lambda: tokenizer([sentence(5, 40) for _ in range(8)], padding=True, return_tensors='pt')
        loader = [dict(encode(), labels=torch.randint(2, (8,))) for _ in range(12)]
        """,
        """
        result = []
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            result.append(loss.item())
        """,
        tolerance=0.05,
    ),
    "first_convnet": Job(
        """
        model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(),
                              nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.25), nn.Linear(800, 10))
        optimizer = torch.optim.Adam(model.parameters())
        dataset = lambda n: torch.utils.data.TensorDataset(torch.randn(n, 1, 28, 28), torch.randint(10, (n,)))
        """,
        "train, test = (torch.utils.data.DataLoader(dataset(n), 64, shuffle=True) for n in (10_000, 1000))",
        """
        result = []
        for epoch in range(2):
            model.train()
            for x, y in train:
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
            model.eval()
            total = correct = 0
            with torch.no_grad():
                for x, y in test:
                    out = model(x)
                    total += F.cross_entropy(out, y, reduction='sum').item()
                    correct += (out.argmax(1) == y).sum().item()
            print(f'epoch {epoch}: loss {total / 1000:.3f}, accuracy {correct / 1000:.1%}')
            result.append(total)
        """,
        tolerance=0.02,
    ),
    "autocast_training": Job(
        """
        layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, 'gelu', batch_first=True, norm_first=True)
        encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        model = nn.Sequential(nn.Embedding(1000, 256), encoder, nn.Linear(256, 1000))
        optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
        """,
        "batches = torch.randint(1000, (40, 16, 65))",
        """
        result = []
        for tokens in batches:
            with torch.autocast('cpu', torch.bfloat16):
                loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            result.append(loss.item())
        """,
        tolerance=0.02,
    ),
    "per_sample_gradients": Job(
        """
        from torch.func import functional_call, grad, vmap
        model = nn.Sequential(nn.Linear(40, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 5))
        def loss_of(weights, x, y):
            return F.cross_entropy(functional_call(model, weights, (x[None],)), y[None])
        def private_step(weights, x, y):
            each = vmap(grad(loss_of), (None, 0, 0))(weights, x, y)
            scale = (1 / sum(g.flatten(1).square().sum(1) for g in each.values()).sqrt()).clamp(max=1)
            return {k: w - 0.1 * torch.einsum('b,b...->...', scale, each[k]) / len(x) for k, w in weights.items()}
        """,
        """
        weights = {k: p.detach() for k, p in model.named_parameters()}
        batches = [(torch.randn(128, 40), torch.randint(5, (128,))) for _ in range(500)]
        """,
        """
        for x, y in batches:
            weights = private_step(weights, x, y)
        result = weights['4.weight']
        """,
        peer="private_step = torch.compile(private_step)",
    ),
    "fourier_operator": Job(
        """
        class Spectral(nn.Module):
            def __init__(self, width, modes):
                super().__init__()
                self.modes, self.skip = modes, nn.Conv1d(width, width, 1)
                self.weight = nn.Parameter(torch.randn(width, width, modes, dtype=torch.cfloat) / width)
            def forward(self, x):
                low = torch.einsum('bim,iom->bom', torch.fft.rfft(x)[..., : self.modes], self.weight)
                return F.gelu(torch.fft.irfft(low, x.shape[-1]) + self.skip(x))
        model = nn.Sequential(nn.Conv1d(2, 32, 1), *(Spectral(32, 16) for _ in range(4)), nn.Conv1d(32, 1, 1))
        optimizer = torch.optim.Adam(model.parameters(), 3e-5)
        """,
        "fields = torch.randn(250, 20, 2, 256)",
        """
        result = []
        for x in fields:
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x[:, :1].roll(3, -1))
            loss.backward()
            optimizer.step()
            result.append(loss.item())
        """,
        tolerance=0.05,
    ),
    "sampler": Job(
        """
        features, targets = torch.randn(200, 12), torch.randint(2, (200,)).float()
        def energy(w):
            return F.binary_cross_entropy_with_logits(features @ w, targets, reduction='sum') + w.square().sum() / 2
        def force(w):
            w = w.detach().requires_grad_()
            return -torch.autograd.grad(energy(w), w)[0]
        """,
        "w = torch.zeros(12)",
        """
        samples = []
        for draw in range(2500):
            p = torch.randn(12)
            q, r = w, p + 0.015 * force(w)
            for leap in range(10):
                q = q + 0.03 * r
                r = r + (0.03 if leap < 9 else 0.015) * force(q)
            if torch.rand(()).log() < energy(w) + p @ p / 2 - energy(q) - r @ r / 2:
                w = q
            samples.append(w)
        result = torch.stack(samples).std(0)
        """,
        peer="energy = torch.compile(energy)",
        tolerance=0.05,
    ),
    "graph_network": Job(
        """
        class Layer(nn.Module):
            def __init__(self, n):
                super().__init__()
                self.message, self.score = nn.Linear(n, n), nn.Linear(2 * n, 1)
            def forward(self, h, source, target):
                m = self.message(h)
                a = F.leaky_relu(self.score(torch.cat([m[source], m[target]], 1))).exp()
                total = torch.zeros(len(h), 1).index_add_(0, target, a)
                return h + F.elu(torch.zeros_like(m).index_add_(0, target, m[source] * a / total[target]))
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers, self.out = nn.ModuleList(Layer(48) for _ in range(3)), nn.Linear(48, 7)
            def forward(self, h, edges):
                for layer in self.layers:
                    h = layer(h, *edges)
                return self.out(h)
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        """,
        """
        graph = lambda n, m: (torch.randn(n, 48), torch.randint(n, (2, m)), torch.randint(7, (n,)), torch.rand(n) < 0.5)
        graphs = [graph(n, 6 * n + i) for i, n in enumerate(torch.randint(1000, 3000, (150,)).tolist())]
        """,
        """
        result = []
        for h, edges, labels, known in graphs:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(h, edges)[known], labels[known])
            loss.backward()
            optimizer.step()
            result.append(loss.item())
        """,
        tolerance=0.02,
    ),
}
