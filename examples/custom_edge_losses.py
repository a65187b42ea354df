"""Two edge losses of our own, behind ordinary gates: parameter tying, and a triplet loss on features."""

import tempfile

import torch
import torch.nn.functional as F
from digits import mlp

import ktg_fast


def tying(source, destination, labels):
    """One number: how far the destination's first layer is from the source's."""
    return (destination.parameters["1.weight"] - source.parameters["1.weight"]).square().sum()


def triplet(source, destination, labels):
    """For each sample: be nearer to the source's view of it than to the source's view of any other class."""
    distances = torch.cdist(F.normalize(destination.features), F.normalize(source.features))
    nearest_other = distances.masked_fill(labels[:, None] == labels, 2.0).amin(1)
    return F.relu(distances.diagonal() - nearest_other + 0.2)


ktg_fast.register_edge_loss("tying", tying)
ktg_fast.register_edge_loss("triplet", triplet)
ktg_fast.register_gate("late", lambda progress: progress**3)
ktg_fast.register_model("mlp", mlp)

graph = {
    "nodes": {name: {"model": "mlp", "layer": "2"} for name in ("a", "b")},  # features: the ReLU's output
    "edges": [
        {"from": "label", "to": "a"},
        {"from": "label", "to": "b"},
        {"from": "b", "to": "a", "temperature": 2},
        {"from": "b", "to": "a", "loss": "triplet", "gate": "correct"},
        {"from": "a", "to": "b", "loss": "tying", "gate": "late", "weight": 0.01},
    ],
}
with tempfile.TemporaryDirectory() as out:
    result = ktg_fast.train(graph, "digits", out, epochs=15, schedule="cosine", augment="none")
print(f"accuracy {result.accuracy:.3f}")
