"""Every picture under a folder is in one split under its own class, or is counted as unused, or stops the job."""

import json
import os
import shutil
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktg_fast import InputError, open_data

from . import test_folders as published
from .parts import picture, splits
from .trees import Tree, under

FLAT = [f"{k}.png" for k in range(4)]


def flat(*folders):
    return [f"{folder}/{name}" for folder in folders for name in FLAT]


def by_folder(**roles):
    return {path: (role, path.split("/")[-2]) for role, folder in roles.items() for path in under(folder)}


@pytest.mark.parametrize(
    "roles",
    [
        {"train": "train", "test": "dev"},
        {"train": "train", "test": "hold-out"},
        {"train": "train2017", "test": "val2017"},
        {"train": "TrainSet", "test": "testset"},
        {"train": "train", "test": "test", "val": "val"},
        {"train": "train", "test": "holdout", "val": "dev"},
        {"train": "seg_train/seg_train", "test": "seg_test/seg_test"},
        {"train": "archive/birds/train/images", "test": "archive/birds/valid/images"},
        {"train": "PetImages"},
        {"train": "images/Images"},
    ],
    ids=lambda roles: " ".join(roles.values()),
)
def test_splits_are_found_under_their_usual_names(tmp_path, roles):
    assert Tree(tmp_path, *under(*roles.values())).landed() == by_folder(**roles)


@pytest.mark.parametrize("folder", ["test", "test/test", "test/unknown", "seg_pred/seg_pred", "unlabeled", "test1"])
def test_pictures_without_labels_are_counted(tmp_path, folder):
    tree = Tree(tmp_path, *under("train", "val"), *flat(folder), "train/oak/.ipynb_checkpoints/0.png")
    assert tree.landed() == by_folder(train="train", test="val")
    assert open_data(tmp_path).unused[f"{folder.split('/')[0]} (no labels)"] == 4


def test_a_test_split_of_one_class_keeps_it(tmp_path):
    tree = Tree(tmp_path, *under("train"), "test/oak/a/0.png", "test/oak/b/0.png")
    assert tree.landed()["test/oak/b/0.png"] == ("test", "oak")


@pytest.mark.parametrize("name", ["IMG_1", "a.jpg_large", "b.dat", "c.png.1", "d.txt", "e.jpg?w=100", "\udce9.png"])
def test_a_picture_is_known_by_its_content(tmp_path, name):
    tree = Tree(tmp_path, *under(""), f"oak/{name}").write("oak/notes", "BMW P1 notes").write("oak/empty", "")
    assert tree.landed()[f"oak/{name}"] == ("train", "oak")


@pytest.mark.parametrize("name", ["lists", "devkit", "images", "train", "bullet train", "test tube", "valid"])
def test_a_class_may_have_a_layouts_word_for_its_name(tmp_path, name):
    tree = Tree(tmp_path, *under("", classes=(name, "oak")))
    assert tree.landed() == {path: ("train", path.split("/")[0]) for path in tree.paths}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([*under(""), "stray.png"], r"1 of its pictures \(stray.png\)"),
        ([*under("train", "test"), "test/stray"], "test/stray"),
        ([*under("train", "test", "extra")], "extra/elm/0.png and 3 more"),
        ([*under("train", "test", "copy/train")], "copy/train/elm/0.png"),
        ([*under("train"), *flat("bus", "car")], "bus/0.png.*car/0.png"),
        (under("train", "test", "val", "dev"), "train, test, val, dev"),
        (flat("train", "test"), "does not look like a class"),
        (flat("cars_train", "cars_test"), "does not look like a class"),
        (flat("train", "test", "sample"), "does not look like a class"),
        (flat("images", "train"), "does not look like a class"),
        (flat("images", "masks"), '"images" does not look like a class'),
        (flat("images_001", "images_002"), "does not look like a class"),
        (flat("train/part1", "train/part2"), "does not look like a class"),
        ([*under(""), *flat("test")], '"test" does not look like a class'),
        (under("images", "segmentations"), "unclear which level"),
        ([*under("learn", "exam"), *flat("spare")], "unclear which level"),
        ([*under("", "flowers")], "elm is both beside flowers and inside it"),
        ([*under("birds/train"), *flat("other")], "unclear which level"),
        ([*under(""), "oak/a.HEIC"], "a.HEIC: HEIC pictures cannot be read"),
        ([*under(""), "oak/a.nef"], "a.nef: NEF pictures cannot be read"),
        (under("", classes=("oak", "caf\udce9")), r'"caf\\xe9" is not UTF-8'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_place_is_named(tmp_path, paths, message):
    with pytest.raises(InputError, match=message):
        Tree(tmp_path, *paths).landed()


def test_a_folder_whose_name_is_not_utf8_is_named(tmp_path):
    with pytest.raises(InputError, match=r"caf\\xe9.* is not UTF-8; rename it"):
        Tree(tmp_path / "caf\udce9", *under("")).landed()


def test_links(tmp_path):
    tree = Tree(tmp_path / "data", *under(""))
    for name, target in (("oak/self", "."), ("oak/up", ".."), ("elm/out", tmp_path), ("again", ".")):
        (tree.root / name).symlink_to(target)
    (tree.root / "elm").rename(tmp_path / "elsewhere")
    (tree.root / "elm").symlink_to(tmp_path / "elsewhere")
    assert tree.landed() == by_folder(train="")
    (tree.root / "oak/more").symlink_to(tree.root / "elm")
    (tree.root / "elm/more").symlink_to(tree.root / "oak")
    with pytest.raises(InputError, match=r"elm/more and .*oak are one folder"):
        tree.landed()
    (tree.root / "a class").symlink_to("unmounted")
    with pytest.raises(InputError, match="a class: is a link that leads nowhere"):
        tree.landed()


def test_splits_may_be_links_into_one_store(tmp_path):
    tree = Tree(tmp_path, *(f"store/{k}.png" for k in range(8)))
    for path, link in zip(tree.paths, under("train", "test"), strict=True):
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / path)
    assert list(tree.landed().values()) == list(by_folder(train="train", test="test").values())


def nest(folder):
    folder.rename(folder.with_name("inner"))
    folder.mkdir()
    folder.with_name("inner").rename(folder / folder.name)


@pytest.mark.parametrize("name", ["cub", "dogs", "cars", "cars_in_one_folder", "tiny_imagenet"])
def test_a_published_layout_may_lie_deeper_and_has_no_strays(tmp_path, name):
    home = tmp_path / "data" / "unpacked"
    getattr(published, name)(home)
    expected = [split.fingerprint for split in splits(home)]
    if name == "cub":
        shutil.copytree(home / "images", tmp_path / "data/segmentations")
    for inner in {"cars": ["cars_train", "cars_test", "devkit"], "dogs": ["Images"]}.get(name, []):
        nest(home / inner)
    assert [split.fingerprint for split in splits(home.parent)] == expected
    unused = {"cub": {"segmentations (masks)": 20}, "tiny_imagenet": {"test (no labels)": 1}}
    assert open_data(home.parent).unused == unused.get(name, {})
    listed = next(path for path in home.rglob("red_7.jpg"))
    picture(home / "mine.png")
    with pytest.raises(InputError, match=r"unpacked/mine\.png"):
        open_data(home.parent)
    if name != "tiny_imagenet":
        listed.unlink()
        with pytest.raises(InputError, match=r"red_7\.jpg: is listed, but is missing"):
            open_data(home.parent)


@st.composite
def trees(draw):
    """{path: (split, class), or None if it has no label}, tables, and whether anything is out of place."""
    names = st.sampled_from(["oak", "elm", "lists", "devkit", "10", "2", "ねこ", "sea gull", "test tube"])
    classes = draw(st.lists(names, min_size=2, max_size=3, unique=True))
    top = draw(st.sampled_from(["", "", "archive/", "a/b/"]))
    folders = {"train": draw(st.sampled_from(["", "train", "Training_set", "train2017", "seg_train/seg_train"]))}
    if folders["train"] and draw(st.booleans()):
        folders["test"] = draw(st.sampled_from(["test", "holdout", "test_images", "seg_test/seg_test"]))
        if draw(st.booleans()):
            folders["val"] = draw(st.sampled_from(["val", "dev", "val2017", "Validation"]))
    style = draw(st.sampled_from(["folders", "folders", "csv", "jsonl"]))
    truth, tables = {}, {}
    for split, folder in folders.items():
        rows = []
        for label in classes * draw(st.integers(1, 2)):
            name = f"{len(rows)}{draw(st.sampled_from(['.png', '.JPG', '', '.download']))}"
            inner = f"{label}/{draw(st.sampled_from(['', '', 'more/']))}" if style == "folders" else ""
            truth[os.path.normpath(f"./{top}{folder}/{inner}{name}")] = split, label
            rows.append((name, label))
        if style == "csv":
            tables[f"{top}{split}.csv"] = "id,label\n" + "".join(f"{name},{label}\n" for name, label in rows)
            if split == "test" and folder == "holdout":
                tables[f"{top}holdout.csv"] = tables.pop(f"{top}test.csv")
            if split == "val" and folder == "dev":
                tables[f"{top}dev.csv"] = tables.pop(f"{top}val.csv")
        elif style == "jsonl":
            lines = (json.dumps({"file_name": name, "label": label}) for name, label in rows)
            tables[f"./{top}{folder}/metadata.jsonl"] = "\n".join(lines)
    if folders["train"] and draw(st.booleans()):
        truth[f"{top}seg_pred/0.png"] = None
    places = ["stray.png", f"{top}stray", *(f"{top}{folder}/stray.gif" for folder in folders.values() if folder)]
    places += [f"{top}spare/{classes[0]}/stray.png"]
    return truth, tables, draw(st.none() | st.sampled_from(places))


def test_each_picture_lands_once_under_its_own_class_or_is_named(tmp_path_factory):
    outcomes = Counter()

    @settings(max_examples=200)
    @given(trees())
    def check(drawn):
        truth, tables, stray = drawn
        tree = Tree(tmp_path_factory.mktemp("tree"), *truth, *filter(None, [stray]))
        for path, text in tables.items():
            tree.write(path, text)
        if stray:
            with pytest.raises(InputError, match=r"stray|spare|unclear which level|does not look like a class"):
                tree.landed()
        else:
            assert tree.landed() == {path: place for path, place in truth.items() if place}
        outcomes["refused" if stray else "opened"] += 1

    check()
    assert outcomes["opened"] > 80 and outcomes["refused"] > 20
