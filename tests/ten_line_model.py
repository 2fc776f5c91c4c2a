"""The cell that tests of reports use. Called with k = 1, 2, 3, it has breaks on lines 8 and 9, and one recompile."""

TEN_LINE_MODEL = """\
%%compile
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
    def forward(self, x, k):
        h = self.a(x).sigmoid()
        print("shape", h.shape)
        if h.sum().item() > 0:
            h = h * k
        return h.tanh()
"""
