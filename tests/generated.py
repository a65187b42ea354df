"""Hypothesis strategies for graphs."""

import itertools

from hypothesis import assume
from hypothesis import strategies as st

from ktg_fast import Graph, InputError

GATES = st.sampled_from(["through", "cutoff", "linear", "correct", "falling"])
TERMS = [pair for pair in itertools.product(["closer", "apart", "none"], repeat=2) if pair != ("none", "none")]
WEIGHTS = st.sampled_from([1, 0.3, 2.5])


@st.composite
def documents(draw, most_nodes=5, names=None, windows=((), (1, 3), (3, 5))):
    """Well-formed, but not always valid: the target may be frozen."""
    count = draw(st.integers(1, most_nodes))
    names = (
        draw(st.lists(names, min_size=count, max_size=count, unique=True))
        if names is not None
        else [f"n{i}" for i in range(count)]
    )
    pairs = [("label", "ensemble"), *((s, d) for s in ["label", "ensemble", *names] for d in names if s != d)]
    edges = []
    for source, destination in draw(st.permutations(pairs)):
        if draw(st.integers(0, 3)) == 3:
            continue
        edge = {"from": source, "to": destination, "gate": draw(GATES), "weight": draw(WEIGHTS)}
        if source != "label":
            prob, attention = draw(st.sampled_from([t for t in TERMS if source != "ensemble" or t[1] == "none"]))
            edge |= {"prob": prob, "attention": attention, "attention_weight": draw(WEIGHTS)}
            edge["temperature"] = draw(st.sampled_from([1, 2, 4, 0.5]))
        edges.append(edge)
    return {
        "nodes": {name: {} for name in names},
        "target": draw(st.sampled_from([*names, "ensemble"])),
        "edges": edges,
        "attention": {"windows": draw(st.sampled_from(windows)), "metric": draw(st.sampled_from(["mse", "l2"]))},
        "ensemble": {
            "members": draw(st.lists(st.sampled_from(names), min_size=1, unique=True)),
            "combine": draw(st.sampled_from(["logits", "probabilities"])),
        },
    }


@st.composite
def graphs(draw, **options):
    try:
        return Graph.from_dict(draw(documents(**options)))
    except InputError:
        assume(False)
