"""Graph files: what they mean, and how bad ones are refused."""

import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktg_fast import Graph, InputError, Settings, Space, preset
from ktg_fast.graph import PRESETS

from .generated import graphs
from .parts import graph_of

CLEAN = """\
nodes:
  student: {model: resnet32}
  peer: {model: wrn28_2}
  teacher: {model: resnet110, weights: my teacher.safetensors}
edges:
  - {from: label, to: student}
  - {from: label, to: peer, gate: through}
  - {from: teacher, to: student, temperature: 4, weight: 0.001}
  - {from: student, to: peer, gate: correct, prob: none, attention: apart}
attention: {windows: [3, 5]}
"""


def loaded(folder, content, name="graph.yaml", kind=Graph):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return kind.load(folder / name)


def test_defaults_and_roles(tmp_path):
    graph = loaded(tmp_path, CLEAN)
    assert (graph.target, graph.frozen, graph.members) == ("student", ("teacher",), ("student", "peer", "teacher"))
    assert graph.nodes["teacher"].weights == tmp_path / "my teacher.safetensors"
    assert (graph.edges[2].gate, graph.edges[2].prob, graph.edges[2].attention) == ("through", "closer", "none")
    assert graph_of("a b", "label a", ("label b", {"gate": "cutoff"}), "label ensemble").frozen == ("b",)


def test_a_graph_is_immutable_and_a_value(tmp_path):
    graph = loaded(tmp_path, CLEAN)
    with pytest.raises(ValueError, match="frozen"):
        graph.target = "peer"
    with pytest.raises(TypeError, match="immutable"):
        graph.nodes["other"] = graph.nodes["peer"]
    assert len({graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))}) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "  # why\r\n"),
        lambda text: text.replace("0.001", "1e-3"),
        lambda text: text.replace("temperature: 4", 'temperature: "4"').replace("[3, 5]", '["3", 5.0]'),
        lambda text: text.replace("through", "Through").replace("correct", "CorrectGate").replace("none", "None"),
        lambda text: text.replace("from: label", "from: Label").replace("none", "null"),
        lambda text: "---\nformat: 1\n" + text + "ensemble:\n",
    ],
)
def test_files_as_people_write_them(tmp_path, change):
    assert loaded(tmp_path, change(CLEAN)) == loaded(tmp_path, CLEAN)


def test_names_may_be_numbers_yaml_words_or_any_script(tmp_path):
    graph = loaded(
        tmp_path, "nodes: {1: , no: , 生徒: , e\u0301: }\nedges: [{from: no, to: 1}, {from: \u00e9, to: 生徒}]"
    )
    assert graph.names == ("1", "no", "生徒", "\u00e9") and graph.frozen == ("no", "\u00e9")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "teacher, to: student",
            "teacher, to: studnet",
            r'edge 3 \(teacher → studnet\): no node "studnet"; did you mean "student"\?',
        ),
        (
            "gate: correct",
            "gate: corect",
            r'edge 4 \(student → peer\): gate: no gate "corect"; did you mean "correct"\?',
        ),
        ("temperature", "temprature", 'edge 3 .*no key "temprature"; did you mean "temperature"'),
        ("{model: wrn28_2}", "{modle: x}", 'node "peer": no key "modle"; did you mean "model"'),
        ("{model: wrn28_2}", "wrn28_2", r'node "peer": expected keys such as \{model: …\}'),
        ("attention: apart", "attention: appart", 'did you mean "apart"'),
        ("weight: 0.001", "weight: 1, weight: 2", 'line 8: found duplicate key "weight"'),
        ("  peer:", "  student: {}\n  peer:", 'line 3: found duplicate key "student"'),
        ("  peer:", "  Student: {}\n  peer:", "only in case"),
        ("temperature: 4", "temperature: 0", "temperature: should be greater"),
        ("temperature: 4", "temperature: .nan", "temperature: should be a finite"),
        ("weight: 0.001", "weight: 1e999", "weight: should be a finite"),
        ("weight: 0.001", "weight: -1", "weight: should be greater"),
        ("weight: 0.001", "weight: 0,001", 'no key "1"'),
        ("from: teacher", "from: student", "cannot teach itself"),
        ("label, to: peer", "label, to: student", "edge 2 .*repeats edge 1"),
        ("label, to: peer", "peer, to: label", "only ever a source"),
        ("student, to: peer", "student, to: ensemble", "only the label"),
        ("student, to: peer", "ensemble, to: peer", "no attention map"),
        ("gate: through", "temperature: 2", "a label edge is cross-entropy"),
        (", attention: apart", "", "has no loss"),
        ("{from: label, to: student}", "{from: label}", "edge 1 .*to: is missing"),
        ("[3, 5]", "[4]", "odd"),
        ("attention: {", "target: teacher\nattention: {", 'the target "teacher" is frozen'),
        ("attention: {", "ensemble: {members: [peer, pear]}\nattention: {", 'no node "pear"'),
        ("attention: {", "target: ensemble\nensemble: {members: [teacher]}\nattention: {", "every member"),
        ("attention: {", "format: 3\nattention: {", "has format 3"),
        ("  peer:", "\tpeer:", "line 3: .*tab"),
        ("  peer:", "  ../../peer: {}\n  peer:", "without /"),
        ("  peer:", "  label: {}\n  peer:", "reserved"),
        ("{model: wrn28_2}", "!!python/object/apply:os.getpid []", "line 3: could not determine a constructor"),
    ],
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, old, new, message):
    assert old in CLEAN
    with pytest.raises(InputError, match=f"graph.yaml: .*{message}"):
        loaded(tmp_path, CLEAN.replace(old, new, 1))


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{k + 1}: &a{k + 1} [{f'*a{k}, ' * 8}]\n" for k in range(30))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.yaml", BOMB, "behind aliases"),
        ("g.yaml", "nodes: &a {b: *a}", "contains itself"),
        ("g.yaml", "[" * 5000, "nested deeper"),
        ("g.json", "[" * 200_000, "nested deeper"),
        ("g.yaml", "#" * (2 << 20), "larger than the limit"),
        ("g.yaml", "edges: []\nnodes:" + "".join(f"\n n{k}:" for k in range(61)), "at most 60"),
        ("g.json", '{"nodes": {}, "nodes": {}}', 'duplicate key "nodes"'),
        ("g.yaml", "nodes: {é: }".encode("cp1252"), "UTF-8"),
        ("g.yaml", "# nothing", "is empty"),
        ("g.yaml", "edges: []", "nodes: is missing"),
        ("g.yaml", "nodes:\xa0{}\nedges: []", "no-break spaces"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_limits(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, content, name)


@settings(max_examples=40)
@given(
    graph=graphs(
        names=st.text(min_size=1, max_size=6) | st.sampled_from(["no", "1e3", "~", "a: b", "#", "0x1"]), most_nodes=3
    ),
    suffix=st.sampled_from([".yaml", ".json"]),
)
def test_a_saved_graph_loads_equal(tmp_path, graph, suffix):
    graph.save(tmp_path / f"graph{suffix}")
    again = Graph.load(tmp_path / f"graph{suffix}")
    assert again == graph and again.names == graph.names


def test_saved_weights_paths_still_lead_to_the_file(tmp_path):
    graph = loaded(tmp_path, CLEAN)
    graph.save(tmp_path / "deep" / "copy.yaml")
    assert "../my teacher.safetensors" in (tmp_path / "deep" / "copy.yaml").read_text()
    assert Graph.load(tmp_path / "deep" / "copy.yaml") == graph


PIECES = st.sampled_from(
    [
        *"[]{}:,-?&*!|>'\"%@\n\t\0 ",
        "<<: ",
        "!!set ",
        "!!omap ",
        "!!binary ",
        "!!int ",
        "2001-13-45",
        "\\U99999999",
        "9" * 5000,
        "null",
        "true",
    ]
)


@settings(max_examples=300)
@given(
    edits=st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), PIECES), max_size=4),
    kind=st.sampled_from([Graph, Space, Settings]),
)
def test_a_damaged_file_loads_or_is_refused(tmp_path, edits, kind):
    text = CLEAN
    for at, length, piece in edits:
        text = text[:at] + piece + text[at + length :]
    try:
        assert isinstance(loaded(tmp_path, text, kind=kind), kind)
    except InputError as error:
        assert str(error).startswith(str(tmp_path / "graph.yaml")) and len(str(error)) < 1000


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("nodes", [2, 5])
def test_a_preset_is_an_ordinary_file_of_any_size(tmp_path, name, nodes):
    graph = preset(name, ["small", "large"], nodes)
    assert loaded(tmp_path, graph.to_yaml()) == graph
    models = [
        g.nodes[n].model for g in (graph, *graph.stages.values()) for n, node in g.nodes.items() if not node.stage
    ]
    assert models == ["small"] + ["large"] * (nodes - 1)


def test_a_teacher_assistant_chain_runs_from_the_largest():
    graph = preset("teacher-assistant", ["s", "m", "l"])
    lessons = [[node.model for node in stage.nodes.values()] for stage in (*graph.stages.values(), graph)]
    assert lessons == [["l"], ["m", "l"], ["s", "m"]]


def test_commas_in_the_lists_of_a_graph_and_of_settings(tmp_path):
    def node(text, name="graph.yaml"):
        (tmp_path / name).write_text(f'{{"nodes": {{"a": {text}}}, "edges": [{{"from": "label", "to": "a"}}]}}')
        return Graph.load(tmp_path / name).nodes["a"]

    for text in ("{normalize: {mean: '0,5', std: 1}}", "{training: {optimizer_options: {betas: '0,9, 0,99'}}}"):
        with pytest.raises(InputError, match=r'node "a": .*(mean|betas): "0,\d.*" may hold a decimal comma'):
            node(text)
    assert node("{normalize: {mean: [0,0,0], std: [0.2,0.3,0.1]}}").normalize.std == (0.2, 0.3, 0.1)
    assert node('{"training":{"optimizer_options":{"betas":[0,1]}}}', "graph.json").training.optimizer_options
    for typed in ("[13,18]", "'13,18'"):
        assert node(f"{{training: {{milestones: {typed}}}}}").training.milestones == (13, 18)
