"""Labels in a table beside or inside flat folders."""

import pytest

from ktg_fast import InputError, open_data

from .trees import Tree, under

LABELS = ["oak", "elm", "oak", "elm"]


def flat(*folders, start=0):
    return [f"{folder}/{k}.png".lstrip("/") for folder in folders for k in range(start, start + 4)]


def table(header="id,label", row="{k}.png,{label}", labels=LABELS, start=0):
    rows = (
        row.format(k=k, back=3 - k, label=label, oak=int(label == "oak"), elm=int(label == "elm"))
        for k, label in enumerate(labels, start)
    )
    return "\n".join([header, *rows, ""])


def placed(split, folder, labels=LABELS, start=0):
    return {path: (split, label) for path, label in zip(flat(folder, start=start), labels, strict=True)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", table()),
        ("labels.csv", table("id,breed", "{k},{label}")),
        ("trainLabels.CSV", table("Image ID,Class", "000{k}.JPG,{label}")),
        ("train.csv", "\ufeff" + table().replace("\n", "\r\n")),
        ("train.csv", "sep=;\n" + table(" ID ; LABEL ;weight", ' {k}.png ; "{label}" ;0,5')),
        ("train.tsv", table("label\tpath", "{label}\tC:\\my data\\train\\{k}.png")),
        ("train.csv", "My trees,\n,\n" + table(row="./train/{k}.png,{label}\n") + ",\n"),
        ("train.csv", table(",id,image,label", "{back},{back},{k}.png,{label}")),
        ("train.csv", table("id,image_id,label", "{back},{k}.0,{label}")),
        ("train.csv", table("")),
        ("train.csv", table("Picture set,Trees,Trees\nid,oak,elm", "{k},{oak},{elm}") + "Total,2,2"),
        ("train.csv", table("name,tree", "{k},{label}")),
        ("train.csv", table("image_id,oak,elm", "{k},{oak}.0,{elm}.0")),
        ("train.csv", table("id,class_id,class_name,note", '{k},{oak},{label},"a, b; c"')),
        ("annotations/train.csv", table(row="../train/{k}.png,{label}") + "0.png,oak\n"),
        ("train/metadata.csv", table("file_name,label")),
        ("train/metadata.jsonl", table("", '{{"file_name": "{k}.png", "label": ["{label}"], "box": [1, 2]}}')),
    ],
    ids=range(17),
)
def test_a_table_as_people_save_it(tmp_path, name, text):
    tree = Tree(tmp_path, *flat("train", "test")).write(name, text).write("sample_submission.csv", table())
    assert tree.landed() == placed("train", "train") and open_data(tmp_path).unused == {"test (no labels)": 4}


def test_splits_that_number_their_pictures_alike_keep_their_own_labels(tmp_path):
    tree = Tree(tmp_path, *flat("train_images", "test_images")).write("train.csv", table())
    tree.write("test.csv", table(labels=LABELS[::-1]))
    assert tree.landed() == placed("train", "train_images") | placed("test", "test_images", LABELS[::-1])


@pytest.mark.parametrize("folder", ["", "images"])
@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": table(), "val.csv": table(start=4)},
        {"all.csv": table("id,label,split", "{k},{label},Training") + table("", "{k},{label},test", start=4)},
        {"labels.csv": table(labels=LABELS * 2), "test.csv": table("id", "{k}", start=4)},
    ],
)
def test_tables_may_split_one_folder(tmp_path, folder, tables):
    tree = Tree(tmp_path, *flat(folder), *flat(folder, start=4))
    for name, text in tables.items():
        tree.write(name, text)
    assert tree.landed() == placed("train", folder) | placed("test", folder, start=4)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.csv", table("id", "{k}", start=4)),
        ("test.csv", table("id,sex", "{k},{oak}", start=4)),
        ("test.csv", table(row="{k},", start=4)),
        ("test.csv", table(row="{k},oak", start=4)),
        ("SampleSubmission.csv", table(start=4)),
    ],
)
def test_placeholders_are_never_labels(tmp_path, name, text):
    tree = Tree(tmp_path, *flat("images"), *flat("images", start=4)).write("train.csv", table()).write(name, text)
    assert tree.landed() == placed("train", "images")


def test_shards_are_not_classes(tmp_path):
    tree = Tree(tmp_path, *flat("HAM_images_part_1"), *flat("HAM_images_part_2", start=4))
    tree.write("HAM_metadata.csv", table("lesion_id,image_id,dx,age", "x{k},{k},{label},5{k}", LABELS * 2))
    assert tree.landed() == placed("train", "HAM_images_part_1") | placed("train", "HAM_images_part_2", start=4)


def test_a_table_beside_class_folders(tmp_path):
    tree = Tree(tmp_path, *under("train"), *flat("test")).write("notes.csv", b"caf\xe9,1")
    tree.write("Test.csv", table("Width,ClassId,Path", "9,{label},Test/{k}.png"))
    assert placed("test", "test").items() < tree.landed().items()
    tree.write("train.csv", "path,label\ntrain/oak/0.png,oak\ntrain/oak/1.png,elm\n")
    with pytest.raises(InputError, match=r'train.csv: labels 1.png "elm", against its folder oak'):
        tree.landed()


def test_rows_without_a_picture_are_counted(tmp_path, caplog):
    assert Tree(tmp_path, *flat("")).write("a.csv", table(labels=LABELS * 2)).landed() == placed("train", "")
    assert "4 rows name no picture here, such as '4.png'" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table(labels=LABELS[:3]), r"\(train/3.png\); give each a label in train.csv"),
        (table(labels=["oak", "elm", "", "NaN"]), "train/2.png and 1 more"),
        (table() + "1.png,oak\n", '1.png is "oak" here, and "elm"'),
        (table(labels=["oak", "elm", "Oak", "elm"]), 'both "oak" and "Oak"'),
        (table(labels=["0.5", "1", "2", "3"]), "'0.5' of 0.png is not one class"),
        (table(labels=["1", "2 7", "2", "1"]), "'2 7' of 1.png is not one class"),
        (table("id,oak,tall", "{k},{oak},1"), '0 is both "oak" and "tall"'),
        (table("id,target,diagnosis", "{k},{oak},d{k}"), 'both "target" and "diagnosis"'),
        (table("id,text", "{k},a tree {k}"), "no column is plainly their class"),
        (table("id,kind,site", "{k},{label},x"), "no column is plainly their class"),
        (table("id,label,split", "{k},{label},train") + "3,elm,extra", '"extra" under "split" is no split'),
        (table().encode("utf-16"), "train.csv: is not UTF-8"),
        (table(labels=["é", "a"] * 2).encode("cp1252"), "train.csv: is not UTF-8"),
        (table(row="x{k},{label}"), "nothing labels its pictures"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_table_that_leaves_doubt_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        Tree(tmp_path, *flat("train", "test")).write("train.csv", text).landed()
