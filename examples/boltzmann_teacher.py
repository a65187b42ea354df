"""A classification restricted Boltzmann machine, pre-trained by contrastive divergence, teaches an MLP on a table.

The MLP never sees a label. The machine is Larochelle and Bengio's (ICML 2008).
"""

import torch
import torch.nn.functional as F
from digits import accuracy, batches, mlp, x_test, x_train
from torch import nn

import ktg_fast


class ClassificationRbm(nn.Module):
    def __init__(self, hidden=200):
        super().__init__()
        self.weight = nn.Parameter(0.05 * torch.randn(64 + 10, hidden))  # the visible units: pixels, then the class
        self.visible_bias, self.hidden_bias = nn.Parameter(torch.zeros(64 + 10)), nn.Parameter(torch.zeros(hidden))

    def forward(self, x):
        """Each class's negative free energy, which is log p(class | x) but for a constant."""
        drive = (x @ self.weight[:64] + self.hidden_bias)[:, None] + self.weight[64:]
        return self.visible_bias[64:] + F.softplus(drive.float()).sum(-1)

    @torch.no_grad()
    def contrastive_divergence(self, x, y, rate):
        seen = torch.cat([x, F.one_hot(y, 10)], 1)
        hidden = torch.sigmoid(seen @ self.weight + self.hidden_bias)
        drive = hidden.bernoulli() @ self.weight.T + self.visible_bias
        dreamt = torch.cat([drive[:, :64].sigmoid(), drive[:, 64:].softmax(1)], 1)
        dreamt_hidden = torch.sigmoid(dreamt @ self.weight + self.hidden_bias)
        self.weight += rate * (seen.T @ hidden - dreamt.T @ dreamt_hidden) / len(x)
        self.visible_bias += rate * (seen - dreamt).mean(0)
        self.hidden_bias += rate * (hidden - dreamt_hidden).mean(0)


teacher = ClassificationRbm()
for epoch in range(60):
    for x, y in batches:
        teacher.contrastive_divergence(x, y, rate=0.3 * (1 - epoch / 60))

graph = ktg_fast.Graph.from_dict(
    {"nodes": {"mlp": {}, "rbm": {}}, "edges": [{"from": "rbm", "to": "mlp", "temperature": 2}]}
)
with ktg_fast.Engine(graph, [mlp(), teacher], x_train[:64], {"optimizer": "adamw", "lr": 0.01}) as engine:
    for epoch in range(15):
        for x, y in batches:
            engine.step(x, y, lr_scale=1 - epoch / 15)
    student_logits, teacher_logits = engine.predict(x_test)

print(f"teacher {accuracy(teacher_logits):.3f}")
print(f"accuracy {accuracy(student_logits):.3f}")
