"""Write ten CIFAR-100 classes, with 100 training and 20 test images each, to an .npz file.

python subset.py cifar100 cifar-10x100.npz
"""

import sys

import numpy as np

from ktg_fast import open_data

source, out = sys.argv[1:]
data = open_data(source)
arrays = {"classes": np.array(data.classes[:10])}
for name, split, count in zip(("train", "test"), data.train_and_test(data.size), (100, 20), strict=True):
    rows = np.concatenate([split.rows[split.labels[split.rows] == label][:count] for label in range(10)])
    arrays |= {f"x_{name}": split.images[rows], f"y_{name}": split.labels[rows]}
np.savez(out, **arrays)
