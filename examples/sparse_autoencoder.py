"""A penalty on one node: a sparse autoencoder head on its hidden layer."""

import torch.nn.functional as F
from digits import accuracy, batches, mlp, x_test, x_train
from torch import nn

import ktg_fast


class WithAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.classifier = nn.Sequential(nn.Linear(64, 48), nn.ReLU()), nn.Linear(48, 10)
        self.encoder, self.decoder = nn.Linear(48, 96), nn.Linear(96, 48)  # only the penalty uses these

    def forward(self, x):
        return self.classifier(self.hidden(x))


def sparse_reconstruction(node, labels):
    code = node.module.encoder(node.features).relu()
    return F.mse_loss(node.module.decoder(code), node.features) + 0.3 * code.mean()


ktg_fast.register_penalty("sparse", sparse_reconstruction)
graph = ktg_fast.Graph.from_dict(
    {
        "nodes": {"student": {"layer": "hidden", "penalty": "sparse"}, "peer": {}},
        "edges": [
            {"from": "label", "to": "student"},
            {"from": "label", "to": "peer"},
            {"from": "peer", "to": "student"},
        ],
    }
)
student = WithAutoencoder()
with ktg_fast.Engine(graph, [student, mlp()], x_train[:64], {"optimizer": "adamw", "lr": 0.01}) as engine:
    for _ in range(15):
        for x, y in batches:
            engine.step(x, y)
    logits = engine.predict(x_test)

student.cpu()
print(f"code units in use {(student.encoder(student.hidden(x_test)) > 0).float().mean():.3f}")
print(f"accuracy {accuracy(logits[0]):.3f}")
