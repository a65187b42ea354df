"""The small data set that these examples share: scikit-learn's digits, as a table of 64 numbers a row."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

_x, _y = load_digits(return_X_y=True)
_parts = train_test_split(_x.astype("float32") / 16, _y, test_size=0.2, random_state=0, stratify=_y)
x_train, x_test, y_train, y_test = map(torch.from_numpy, _parts)
batches = DataLoader(TensorDataset(x_train, y_train), batch_size=64, shuffle=True, drop_last=True)
torch.manual_seed(0)


def mlp(num_classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, num_classes))


def accuracy(logits):
    return (logits.argmax(1).cpu() == y_test).float().mean().item()
