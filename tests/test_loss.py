"""Both back ends against the authors' values, and against an edge-by-edge reference in float64."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ktg_fast import Graph, GraphLoss, InputError
from ktg_fast.loss.backend import LossInputs
from ktg_fast.loss.reference import reference_losses

from .generated import graphs
from .parts import graph_of, relative_error

GOLDEN = Path(__file__).parent / "golden"
CASES = json.loads((GOLDEN / "losses.json").read_text())
BOTH = {"attention": "closer"}


def run(backend, graph, logits, labels, maps=None, **options):
    """The output, and the gradients of its total with respect to the logits and maps."""
    name, device = backend
    leaves = [x.detach().to(device).requires_grad_() for x in (logits, maps) if x is not None]
    out = GraphLoss(graph, name)(leaves[0], labels.to(device), *leaves[1:], **options)
    return out, *torch.autograd.grad(out.total, leaves, materialize_grads=True)


def reference(graph, logits, labels, maps=None, progress=1.0):
    leaves = [x.detach().double().requires_grad_() for x in (logits, maps) if x is not None]
    per_node, per_edge = reference_losses(graph, leaves[0], labels, leaves[-1], progress)
    return torch.tensor(per_edge, dtype=torch.float64), *torch.autograd.grad(
        sum(per_node), leaves, materialize_grads=True
    )


def inputs(nodes, batch, classes, seed=0):
    torch.manual_seed(seed)
    return 2 * torch.randn(nodes, batch, classes), torch.randint(classes, (batch,)), torch.rand(nodes, batch, 5, 5)


@pytest.mark.parametrize("case", CASES)
def test_matches_the_authors_code(backend, case):
    with np.load(GOLDEN / "losses.npz") as file:
        stored = {key.partition("/")[2]: torch.from_numpy(file[key]) for key in file if key.startswith(f"{case}/")}
    graph = Graph.from_dict(CASES[case]["graph"])
    out, *gradients = run(
        backend, graph, stored["logits"], stored["labels"], stored.get("maps"), progress=CASES[case]["progress"]
    )
    assert relative_error(out.per_edge, stored["per_edge"]) < 1e-4
    assert relative_error(out.total, stored["per_edge"].sum()) < 1e-4
    for found, key in zip(gradients, ("grad_logits", "grad_maps"), strict=False):
        assert relative_error(found, stored[key]) < 1e-4


@settings(max_examples=30)
@given(
    graph=graphs(most_nodes=4),
    batch=st.integers(1, 3),
    classes=st.sampled_from([2, 7, 131]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    smoothing=st.sampled_from([0, 0.1]),
    as_list=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_generated_graphs_match_the_reference(backend, graph, batch, classes, dtype, smoothing, as_list, seed):
    name, device = backend
    torch.manual_seed(seed)
    count = len(graph.nodes)
    logits = (2 * torch.randn(classes, batch, count)).to(dtype).permute(2, 1, 0)  # no stride is the usual one
    sizes = [(5 + 4 * (n % 2), 7 + 10 * (n % 3 == 0)) if as_list else (6, 23) for n in range(count)]
    maps = [torch.rand(batch, w, h).add(0.1).to(dtype).transpose(1, 2) for h, w in sizes]
    aux = [torch.randn(batch, classes).to(dtype) if (n + seed) % 3 == 0 else None for n in range(count)]
    labels = logits[seed % count].argmax(1)
    labels[1:] = torch.tensor([-100, 1])[: batch - 1]
    upstream = torch.randn(count)

    def gradients(per_node_of, cast):
        own_logits, own_maps = cast(logits).requires_grad_(), [cast(m).requires_grad_() for m in maps]
        own_aux = [None if head is None else cast(head).requires_grad_() for head in aux]
        per_node, per_edge = per_node_of(own_logits, own_maps, own_aux)
        leaves = [own_logits, *own_maps, *(head for head in own_aux if head is not None)]
        found = torch.autograd.grad((per_node * upstream.to(per_node)).sum(), leaves, materialize_grads=True)
        return per_node, per_edge, found[0], torch.cat([gradient.flatten() for gradient in found[1:]])

    def ours(z, m, a):
        loss = GraphLoss(graph, name, smoothing)
        out = loss(list(z) if as_list else z, labels.to(device), m if as_list else torch.stack(m), torch.tensor(0.3), a)
        assert not out.per_edge.requires_grad
        return out.per_node, out.per_edge

    def plain(z, m, a):
        per_node, per_edge = reference_losses(graph, z, labels, m, 0.3, a, smoothing)
        return torch.stack(per_node), torch.tensor(per_edge)

    found, expected = gradients(ours, lambda x: x.detach().to(device)), gradients(plain, lambda x: x.double())
    rounding = 1e-4 if dtype == torch.float32 else torch.finfo(dtype).eps
    for a, b, tolerance in zip(found, expected, (1e-4, 1e-4, rounding, rounding), strict=True):
        assert (a.cpu().double() - b).norm() <= tolerance * b.norm() + 2e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("metric", ["mse", "l2"])
@pytest.mark.parametrize("combine", ["logits", "probabilities"])
def test_huge_logits_and_empty_maps_stay_finite(backend, dtype, metric, combine):
    edges = (
        "label a",
        "label ensemble",
        "ensemble b",
        ("a b", BOTH),
        ("b a", {"prob": "apart", "attention": "apart"}),
        ("c a", BOTH),
    )
    graph = graph_of("a b c", *edges, attention={"windows": [3], "metric": metric}, ensemble={"combine": combine})
    logits, labels, maps = inputs(3, 3, 6)
    maps[:2] = 0
    out, *gradients = run(backend, graph, (logits.sign() * 6e4).to(dtype), labels, maps.to(dtype))
    assert out.per_edge.isfinite().all() and out.total > 1e3
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("temperature", [1, 2, 4])
@pytest.mark.parametrize("classes", [10, 100])
def test_the_formula_with_both_terms_and_any_batch(backend, temperature, classes):
    graph = graph_of("a b", ("b a", {"temperature": temperature, "attention_weight": 3, **BOTH}))
    logits, labels, maps = inputs(2, 3, classes)
    q, p = (logits.double() / temperature).softmax(-1)
    v, u = F.normalize(maps.double().flatten(2), dim=-1)
    expected = (temperature**2 * (p * (p / q).log()).sum(1) + 3 * (u - v).square().mean(1)).mean()
    assert relative_error(run(backend, graph, logits, labels, maps)[0].total, expected) < 1e-5
    doubled = run(backend, graph, logits.repeat(1, 2, 1), labels.repeat(2), maps.repeat(1, 2, 1, 1))
    assert relative_error(doubled[0].total, expected) < 1e-5


@pytest.mark.parametrize(("dtype", "apart", "tolerance"), [(torch.bfloat16, 2e-3, 8e-3), (torch.float32, 1e-3, 1e-3)])
def test_nearly_identical_peers_match_float64(backend, dtype, apart, tolerance):
    graph = graph_of("a b", "a b", "b a")
    logits, labels, _ = inputs(2, 4, 100)
    logits = (logits[:1] + apart * torch.randn_like(logits)).to(dtype)
    (out, gradient), (losses, expected) = run(backend, graph, logits, labels), reference(graph, logits, labels)
    assert 0 < losses.max() < 1e-4
    assert relative_error(out.per_edge, losses) < 1e-3
    assert relative_error(gradient, expected) < tolerance


def test_identical_maps_have_no_l2_gradient(backend):
    graph = graph_of("a b", ("b a", {"prob": "none", **BOTH}), attention={"metric": "l2", "windows": [3, 5]})
    logits, labels, maps = inputs(2, 3, 4)
    out, _, gradient = run(backend, graph, logits, labels, torch.stack([maps[0], 3 * maps[0]]))
    assert out.total == 0 and not gradient.any()


def test_inputs_are_left_alone(backend):
    name, device = backend
    given_inputs = [x.to(device) for x in inputs(2, 3, 5)]
    before = [x.clone() for x in given_inputs]
    logits, labels, maps = given_inputs
    GraphLoss(graph_of("a b", "label a", ("b a", BOTH)), name)(logits.requires_grad_(), labels, maps).total.backward()
    assert all(map(torch.equal, given_inputs, before))


def test_offsets_past_32_bits(backend):
    """Only the pages that are touched are ever allocated."""
    name, device = backend
    logits, labels, _ = inputs(3, 2, 5)
    logits, stride = logits.half(), 2**30 + 16
    spread = torch.empty(2 * stride + 10, dtype=torch.float16, device=device).as_strided((3, 2, 5), (stride, 5, 1))
    graph = graph_of("a b c", "label a", "c a", "a c")
    out = GraphLoss(graph, name)(spread.copy_(logits), labels.to(device))
    assert relative_error(out.per_edge, reference(graph, logits, labels)[0]) < 1e-4


@pytest.mark.parametrize("feeds_another", [False, True])
def test_a_cut_edge_passes_no_nan(backend, feeds_another):
    apart = {"prob": "apart", "attention": "apart"}
    edges = ["label a", ("b a", BOTH), ("c a", {"gate": "cutoff", **BOTH}), ("a b", apart), "label d"]
    graph = graph_of("a b c d", *edges, *([("c d", apart), ("a d", BOTH)] if feeds_another else []))
    logits, labels, maps = inputs(4, 2, 5)
    clean = run(backend, graph, logits, labels, maps)
    logits[2], maps[2] = torch.nan, torch.nan
    out, *gradients = run(backend, graph, logits, labels, maps)
    assert torch.equal(out.per_edge[:5], clean[0].per_edge[:5]) and torch.equal(out.per_node[:3], clean[0].per_node[:3])
    assert all(torch.equal(found[:3], expected[:3]) for found, expected in zip(gradients, clean[1:], strict=True))
    assert bool(out.per_node[3].isnan()) == feeds_another


def test_32_nodes_and_32768_classes(backend):
    names = [f"n{i}" for i in range(32)]
    ring = [f"{source} {names[k - 1]}" for k, source in enumerate(names)]
    many = graph_of(" ".join(names), "label n31", *ring, *(f"{source} n0" for source in names[2:]))
    for graph, classes in ((many, 45), (graph_of("a b", "label a", "b a", ("a b", {"prob": "apart"})), 32_768)):
        logits, labels, _ = inputs(len(graph.nodes), 1, classes)
        (out, gradient), (losses, expected) = run(backend, graph, logits, labels), reference(graph, logits, labels)
        assert relative_error(out.per_edge, losses) < 1e-4 and relative_error(gradient, expected) < 1e-4


def test_the_first_of_equal_maxima_counts(backend):
    graph = graph_of("a b", ("b a", {"gate": "correct", **BOTH}), attention={"windows": [3]})
    logits, _, _ = inputs(2, 2, 200)
    logits[1, :, [3, 150]] = 20
    maps = torch.rand(2, 2, 13, 13)
    maps[1, :, 1, 1] = maps[1, :, 12, 4] = 2
    labels = torch.tensor([3, 150])
    out, *gradients = run(backend, graph, logits, labels, maps)
    assert out.accuracy[1] == 0.5 and not gradients[0][0, 1].any()
    assert gradients[1][0, 0, :3, :3].all() and not gradients[1][0, 0, 3:].any()


@pytest.mark.parametrize("label", [-1, 5, 2**40, -(2**62)])
def test_a_label_out_of_range_is_never_used_as_an_index(backend, label):
    name, device = backend
    loss, logits = GraphLoss(graph_of("a", "label a"), name), torch.zeros(1, 2, 5, device=device)
    labels = torch.tensor([0, label], device=device)
    if device == "cpu":
        with pytest.raises(InputError, match=f"{label} is out of range"):
            loss(logits, labels)
    computed = loss.on(logits.device).compute(LossInputs(logits, None, None, labels, torch.ones((), device=device)))
    assert computed.per_node.isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(3, 2, 4)}, "2 nodes, but 3"),
        ({"logits": [torch.zeros(2, 4), torch.zeros(2, 5)]}, r'node "b" has shape \[2, 5\]'),
        ({"labels": torch.zeros(3, dtype=torch.long)}, "must be 2 integers"),
        ({"maps": None}, "pass `maps=`"),
        ({"maps": [torch.ones(2, 5, 5), None]}, 'node "b" needs'),
        ({"maps": torch.ones(2, 2, 2, 2)}, "window 3 is larger than the 2×2 maps"),
        ({"maps": torch.ones(2, 1, 5, 5)}, "a batch of 2"),
        ({"aux": [torch.zeros(2, 3), None]}, "aux: must match"),
        ({"progress": 1.5}, "progress runs from 0 to 1"),
    ],
)
def test_ill_fitting_tensors_are_refused(change, message):
    loss = GraphLoss(graph_of("a b", ("b a", BOTH), attention={"windows": [3]}))
    with pytest.raises(InputError, match=message):
        loss(**dict(zip(("logits", "labels", "maps"), inputs(2, 2, 4), strict=True)) | change)
