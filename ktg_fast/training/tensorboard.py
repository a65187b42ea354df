"""A callback that sends each epoch to TensorBoard."""

from pathlib import Path
from typing import Any

from ..errors import import_extra
from ..files import PathLike
from .events import Ended, Epoch


class TensorBoard:
    def __init__(self, folder: PathLike) -> None:
        import_extra("tensorboard", "tensorboard")
        self._folder, self._writers = Path(folder), dict[str, Any]()

    def __call__(self, event: object) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if isinstance(event, Ended) and event.run in self._writers:
            self._writers.pop(event.run).close()
        if not isinstance(event, Epoch):
            return
        if event.run not in self._writers:  # purge_step drops what a killed run wrote after its checkpoint
            self._writers[event.run] = SummaryWriter(
                str(self._folder / event.run.replace("/", "_")), purge_step=event.epoch
            )
        groups = {"accuracy": event.nodes, "train accuracy": event.train_accuracy, "lr": event.lr}
        for group, values in (("loss", event.losses), ("gate", event.gates)):
            groups[group] = {f"edge {number}": value for number, value in enumerate(values, 1)}
        for group, named in groups.items():
            for name, value in named.items():
                self._writers[event.run].add_scalar(f"{group}/{name}", value, event.epoch)
