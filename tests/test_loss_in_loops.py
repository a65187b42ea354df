"""GraphLoss inside other people's training loops, and with their own gates and losses."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

from ktg_fast import GraphLoss, InputError, register_edge_loss, register_gate, register_penalty

from .parts import graph_of, relative_error
from .test_loss import BOTH, inputs, reference, run

EDGES = (
    "label a",
    ("label b", {"gate": "linear"}),
    ("a b", {"gate": "correct", **BOTH}),
    ("b a", {"prob": "apart"}),
    "label ensemble",
)
GRAPH = graph_of("a b", *EDGES, attention={"windows": [3]})


def test_compiles_as_one_graph_from_the_first_call_and_for_any_progress(backend):
    name, device = backend
    torch.compiler.reset()
    logits, labels, maps = (x.to(device) for x in inputs(2, 3, 5))
    compiled = torch.compile(
        GraphLoss(GRAPH, name), fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for step in range(1, 12):  # more values than Dynamo would recompile for
        out = compiled(list(logits.requires_grad_()), labels, maps=maps, progress=step / 11)
        losses, expected, _ = reference(GRAPH, logits.cpu(), labels.cpu(), maps.cpu(), step / 11)
        assert relative_error(out.per_edge, losses) < 1e-4
        assert relative_error(torch.autograd.grad(out.total, logits)[0], expected) < 1e-4


def test_autocast_a_grad_scaler_and_accumulation_change_nothing(backend):
    name, device = backend
    logits, labels, maps = (x.to(device) for x in inputs(2, 4, 5))
    _, expected, _ = run(backend, GRAPH, logits, labels, maps)
    weights, loss = torch.nn.Parameter(logits), GraphLoss(GRAPH, name).half()
    optimizer, scaler = torch.optim.SGD([weights], 0.1), torch.amp.GradScaler(device)
    for half in (slice(0, 2), slice(2, 4)):
        with torch.autocast(device, torch.float16):
            total = loss(weights[:, half], labels[half], maps[:, half]).total
        scaler.scale(total / 2).backward()
    scaler.unscale_(optimizer)
    assert relative_error(weights.grad, expected) < 1e-5


@pytest.mark.parametrize("as_list", [False, True])
def test_a_half_precision_map_overflows_so_that_a_grad_scaler_backs_off(backend, as_list):
    name, device = backend
    logits, labels, maps = (x.to(device) for x in inputs(2, 4, 5))
    maps, graph = (1e-4 * maps).half().float(), graph_of("a b", ("b a", BOTH))
    expected = run(backend, graph, logits, labels, maps)[2]
    weights, scaler = torch.nn.Parameter(maps), torch.amp.GradScaler(device, backoff_factor=1 / 8)
    optimizer = torch.optim.SGD([weights], 0)
    for _ in range(6):
        optimizer.zero_grad()
        halves = list(weights.half()) if as_list else weights.half()
        scaler.scale(GraphLoss(graph, name)(logits, labels, halves).total).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**16 and relative_error(weights.grad, expected) < 1e-3


def test_it_copies_pickles_and_trains_after_inference_mode():
    logits, labels, maps = inputs(2, 3, 5)
    loss = GraphLoss(GRAPH)
    with torch.inference_mode():
        expected = loss(logits, labels, maps).total.item()
    for other in (loss, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        total = other(logits.requires_grad_(), labels, maps).total
        total.backward()
        assert total.item() == expected


def test_an_own_gate_schedule(backend):
    register_gate("squared", lambda progress: progress**2, needs_correct=True)
    logits, labels, _ = inputs(2, 4, 2)

    def graph(gate, weight):
        return graph_of("a b", *((ends, {"gate": gate, "weight": weight}) for ends in ("label a", "b a")))

    own, plain = (
        run(backend, graph(*form), logits, labels, progress=0.5) for form in (("Squared", 2), ("correct", 0.5))
    )
    assert own[0].per_edge.all() and relative_error(own[0].per_edge, plain[0].per_edge) < 1e-6
    assert relative_error(own[1], plain[1]) < 1e-6


def test_own_losses_are_gated_and_never_train_their_source(backend):
    register_edge_loss("gap", lambda source, destination, labels: (source.logits - destination.logits).square().sum(1))
    register_penalty("size", lambda node, labels: node.logits.abs().mean())
    graph = graph_of(
        {"a": {"penalty": "size"}, "b": {}}, "b a", ("b a", {"loss": "gap", "gate": "correct", "weight": 2}), "label b"
    )
    logits, labels, _ = inputs(2, 6, 2)
    out, gradient = run(backend, graph, logits, labels)
    built_in, built_in_gradient = reference(graph_of("a b", "b a", "label b"), logits, labels)
    gap = 2 * ((logits[0] - logits[1]).square().sum(1) * (logits[1].argmax(1) == labels)).mean()
    assert relative_error(out.per_edge, [built_in[0], gap, built_in[1]]) < 1e-5
    assert relative_error(out.per_node[0], built_in[0] + gap + logits[0].abs().mean()) < 1e-5
    assert relative_error(gradient[1], built_in_gradient[1]) < 1e-5


def test_an_unregistered_loss_is_named():
    with pytest.raises(InputError, match=r'edge 1 \(b → a\): no registered loss "nothing"'):
        GraphLoss(graph_of("a b", ("b a", {"loss": "nothing"})))


def test_the_package_works_without_triton(tmp_path):
    script = f"""
import sys
sys.modules["triton"] = None
import ktg_fast
graph = ktg_fast.preset("attention-transfer", ["resnet8"])
print(ktg_fast.train(graph, out={str(tmp_path)!r}, epochs=1, milestones=[9]).accuracy)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr == "", done.stderr
    assert float(done.stdout) > 0.2
