"""Folders of pictures that all differ, and a way to tell where each one landed."""

import io

from PIL import Image

from ktg_fast import open_data


class Tree:
    """Each picture's colour is its number in `paths`."""

    def __init__(self, root, *paths):
        self.root, self.paths = root, []
        self.add(*paths)

    def add(self, *paths):
        for path in paths:
            content = io.BytesIO()
            Image.new("RGB", (4, 4), (*divmod(len(self.paths), 256), 7)).save(content, "PNG")
            self.write(path, content.getvalue())
            self.paths.append(path)
        return self

    def write(self, path, content):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(content.encode() if isinstance(content, str) else content)
        return self

    def landed(self):
        """{path: (split, class)}, once it is checked that every other picture is counted as unused."""
        data, found = open_data(self.root), {}
        for name, read in (("train", data.read_train), ("test", data.read_test), ("val", data.read_validation)):
            if read:
                split = read((4, 4))
                for (high, low, _), label in zip(split.images[:, 0, 0].tolist(), split.labels, strict=True):
                    assert self.paths[256 * high + low] not in found
                    found[self.paths[256 * high + low]] = name, data.classes[label]
        assert sum(split != "val" for split, _ in found.values()) + sum(data.unused.values()) == len(self.paths)
        return found


def under(*folders, classes=("elm", "oak"), count=2):
    return [f"{folder}/{c}/{k}.png".lstrip("/") for folder in folders for c in classes for k in range(count)]
