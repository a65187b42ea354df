"""Search spaces, and which graphs count as the same."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ktg_fast import Graph, InputError, Space, Strategy
from ktg_fast.searching.canonical import graph_key
from ktg_fast.searching.draws import Draws, shuffled_params
from ktg_fast.searching.space import PAPER_MODELS

from .generated import graphs
from .parts import graph_of


def drawn(space, seed=0, most=None):
    draws, found = Draws(space, seed), {}
    while len(found) != most and (draw := draws.next(found)):
        found[draw.key] = draw.graph
    return found


def test_the_two_node_accv_space_has_299_graphs_of_768():
    space = Space.of_papers(2, "resnet32", PAPER_MODELS)
    assert len({tuple(params.values()) for params in shuffled_params(space, 0)}) == 768
    found = drawn(space)
    assert (
        len(found) == 299 and found.keys() == drawn(space, seed=1).keys() and list(found) != list(drawn(space, seed=1))
    )
    for graph in found.values():
        assert Graph.from_dict(graph.to_dict()) == graph and graph.is_informed()
        assert set(graph.nodes) <= graph.upstream("target")


def test_the_papers_spaces_have_their_sizes():
    def size(*arguments):
        return math.prod(map(len, Space.of_papers(*arguments).parameters.values()))

    assert size(3, "resnet32", PAPER_MODELS) == 2_359_296 and size(2, "ensemble", ["m"]) == 4**4 * 6**2


def renamed(graph, order):
    document, names = (
        graph.in_full(),
        dict(zip(graph.names, order, strict=True)) | {"label": "label", "ensemble": "ensemble"},
    )
    document["nodes"] = dict(sorted((names[name], node) for name, node in document["nodes"].items()))
    document["edges"] = [
        edge | {"from": names[edge["from"]], "to": names[edge["to"]]} for edge in reversed(document["edges"])
    ]
    document["ensemble"]["members"] = [names[name] for name in graph.members]
    return Graph.from_dict(document | {"target": names[graph.target]})


@given(graph=graphs(), data=st.data())
def test_node_numbers_do_not_change_the_key(graph, data):
    assert graph_key(renamed(graph, data.draw(st.permutations(graph.names)))) == graph_key(graph)


def test_the_key_agrees_with_trying_every_numbering():
    space = Space.from_dict(
        {
            "nodes": {name: {"model": "m"} for name in "abc"},
            "target": "ensemble",
            "gates": "through,cutoff",
            "losses": "prob-closer",
        }
    )
    pairs = set()
    for graph in filter(None, map(space.graph, shuffled_params(space, 0))):
        forms = (renamed(graph, order).edges for order in itertools.permutations("abc"))
        pairs.add((graph_key(graph), min(tuple(sorted(map(str, edges))) for edges in forms)))
    assert len(pairs) == len({key for key, _ in pairs}) == len({form for _, form in pairs}) > 90


def test_graphs_that_look_alike_from_every_node_are_told_apart():
    def rings(*cycles):
        edges = [f"{a} {b}" for cycle in cycles for a, b in itertools.pairwise(cycle + cycle[0])]
        return graph_key(graph_of(" ".join("abcdefg"), *edges, target="ensemble"))

    assert rings("abc", "defg") == rings("abcd", "efg") != rings("abcdefg")


def test_keep_my_teacher_and_search_the_rest(tmp_path):
    (tmp_path / "t.safetensors").write_bytes(b"weights")
    (tmp_path / "space.yaml").write_text("""
nodes:
  student: {model: resnet20}
  teacher: {model: resnet110, weights: t.safetensors}
  helper: {model: [resnet20, wrn16_1]}
gates: [Through, cutoff]
edges:
  - {from: teacher, to: student, gate: linear, loss: [prob closer, attention_closer], temperature: [2, 4]}
  - {from: label, to: student, gate: through}
""")
    found = drawn(Space.load(tmp_path / "space.yaml")).values()
    assert all(
        "teacher" in graph.frozen and graph.nodes["teacher"].weights == tmp_path / "t.safetensors" for graph in found
    )
    lessons = [edge for graph in found for edge in graph.edges if str(edge) == "teacher → student"]
    assert len(lessons) == len(found) == 3 * (1 + 2 * 8)
    assert {(e.gate, e.attention, e.temperature) for e in lessons} == {
        ("linear", "none", 2),
        ("linear", "none", 4),
        ("linear", "closer", 1),
    }


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"gates": ["trough"]}, 'did you mean "through"'),
        ({"gates": []}, "at least one choice"),
        ({"target": "c"}, 'no node "c"'),
        ({"target": "t"}, 'the target "t" is frozen'),
        ({"edges": [{"from": "a", "to": "t"}]}, "leads to a frozen node"),
        ({"edges": [{"from": "a", "to": "a"}]}, "cannot teach itself"),
        ({"edges": [{"from": "t", "to": "a"}] * 2}, "edge 2 .*listed twice"),
        ({"edges": [{"from": "label", "to": "a", "temperature": 2}]}, "cross-entropy"),
    ],
)
def test_a_bad_space_is_named(more, message):
    with pytest.raises(InputError, match=f"space: .*{message}"):
        Space.from_dict({"nodes": {"a": {"model": "m"}, "t": {"model": "m", "frozen": True}}, **more})


def test_rungs_double_and_stop_before_the_last_epoch():
    assert Strategy().rungs(200) == [1, 2, 4, 8, 16, 32, 64, 128] and Strategy(first_rung=5).rungs(20) == [5, 10]
    assert (
        Strategy().mean_epochs(200) == pytest.approx(4.8, abs=0.03) and Strategy(pruner="none").mean_epochs(200) == 200
    )


def space_file(folder, line):
    (folder / "space.yaml").write_text("nodes: {a: {model: resnet8}, b: {model: resnet8}}\n" + line)
    return folder / "space.yaml"


@pytest.mark.parametrize("typed", ["2,5", "0,5", "'2,5'", "1,5, 2,5", "0,5,1,5", "1,001,2", "1,5e-1"])
@pytest.mark.parametrize(
    "line",
    [
        "temperatures: TYPED",
        "edges:\n- from: b\n  to: a\n  temperature: TYPED",
        "edges:\n- from: b\n  to: a\n  weight: TYPED",
    ],
)
def test_a_decimal_comma_is_never_read_as_two_numbers(tmp_path, line, typed):
    with pytest.raises(InputError, match="may hold a decimal comma"):
        Space.load(space_file(tmp_path, line.replace("TYPED", typed)))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2, 5", (2, 5)),
        ("[2, 5]", (2, 5)),
        ("[2,5]", (2, 5)),
        ("\n- 2\n- 5", (2, 5)),
        ("[2,\n  5]", (2, 5)),
        ("[1,2,4]", (1, 2, 4)),
        ("8,4,1", (8, 4, 1)),
        ("[0.5,1]", (0.5, 1)),
        ("2.5", (2.5,)),
    ],
)
def test_lists_that_can_mean_only_one_thing(tmp_path, typed, meant):
    assert Space.load(space_file(tmp_path, f"temperatures: {typed}")).temperatures == meant
