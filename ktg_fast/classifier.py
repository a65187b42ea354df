"""A finished run's node or ensemble, as a module that evaluates, predicts and exports."""

import json
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .data import Augmentation, Batch, Data, DataLike, DeviceImages, Feed, Split, open_data
from .data.pictures import pictures_under, read_picture
from .errors import InputError, import_extra, unknown
from .files import FORMAT, PathLike, replacing
from .graph import ENSEMBLE, Node
from .hardware import core_count, exact_fp32, made_current, pick_device, pick_precision
from .jobs import read_job
from .loss.closed_forms import ensemble_logits
from .models import Network
from .models.weights import fitted, read_tensors, write_tensors
from .resolving.inheritance import data_of, split_as_format_1
from .resolving.node_models import Blueprints, CustomModels, class_order
from .resolving.splits import TRAINED_ON, keys_of, unpacked, unseen
from .training.records import finished_run, weights_path

_BATCH_PIXELS = 1 << 18


class Classifier(nn.Module):
    """Maps pixels in [0, 1], of shape [B, *shape], to logits. Each member's normalisation is inside."""

    def __init__(self, members: Mapping[str, Network], metadata: Mapping[str, dict[str, Any]], combine: str) -> None:
        super().__init__()
        self.members = nn.ModuleList(members.values())
        self.metadata, self.combine = dict(metadata), combine
        first = next(iter(metadata.values()))
        self.classes: list[str] = first["classes"]
        self.shape: tuple[int, int, int] = tuple(first["shape"])
        self._augmentation = Augmentation("crop" if first["crop"] < 1 else "none", flip=False)
        self._stored_size = self._augmentation.stored_size(self.shape[1:])
        self.precision = torch.float32
        self._folder = Path()
        self._layout = torch.contiguous_format

    @classmethod
    def load(
        cls,
        run: PathLike,
        node: str | None = None,
        *,
        device: str = "auto",
        precision: str = "fp32",
        models: CustomModels | None = None,
        allow_code: bool = False,
    ) -> "Classifier":
        """`node` is a node's name or "ensemble", and defaults to the run's target."""
        result, blueprints = finished_run(Path(run)), Blueprints(models, allow_code)
        folder = result.folder
        ensemble = result.ensemble or {"members": list(result.nodes), "combine": "logits"}
        node = node or result.target
        if node != ENSEMBLE and node not in result.nodes:
            raise InputError(f"{folder}: " + unknown("node", node, [*result.nodes, ENSEMBLE]))
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(unknown("precision", precision, ["auto", "bf16", "fp32"]))
        members, described, custom = {}, {}, False
        for name in ensemble["members"] if node == ENSEMBLE else [node]:
            path = weights_path(folder, name)
            state, metadata = read_tensors(path)
            blueprint = blueprints.of(name, Node(model=metadata["model"]))
            custom |= blueprint.custom
            module = blueprint.build(len(metadata["classes"]), tuple(metadata["shape"]), fetch=False)
            module.load_state_dict(fitted(state, module.state_dict(), path))
            described[name] = metadata
            order = class_order(metadata["classes"], next(iter(described.values()))["classes"])
            members[name] = Network(module, (metadata["mean"], metadata["std"]), blueprint.colour, order)
        classifier = cls(members, described, ensemble["combine"]).eval().to(pick_device(device))
        classifier.precision = pick_precision(precision, pick_device(device))
        classifier._folder = folder
        if not custom:  # a custom model may need contiguous tensors
            classifier._layout = torch.channels_last
        return classifier

    def forward(self, images: Tensor) -> Tensor:
        logits = [member(images).logits for member in self.members]
        return logits[0] if len(logits) == 1 else ensemble_logits(torch.stack(logits).float(), self.combine)

    @property
    def _batch_size(self) -> int:
        return max(1, _BATCH_PIXELS // (self.shape[1] * self.shape[2]))

    @torch.no_grad()
    def _outputs(self, split: Split, keep: Callable[[Tensor], Tensor]) -> Tensor:
        """What `keep` makes of each batch's logits."""
        device = next(self.buffers()).device
        feed = Feed(split, DeviceImages(split, device), self._augmentation, min(len(split), self._batch_size))
        images = torch.empty(feed.batch_size, *self.shape, device=device, memory_format=self._layout)
        found = []
        with made_current(device), exact_fp32(self.precision):
            for fill in feed.evaluation():
                fill(Batch(images))
                with torch.autocast(device.type, torch.bfloat16, enabled=self.precision != torch.float32):
                    found.append(keep(self(images).float()))
        return torch.cat(found)[: len(split)].cpu()

    def evaluate(self, data: DataLike | None = None) -> dict[str, Any]:
        """Accuracy on the data's test split. Unseen data that has none is measured whole. Classes match by name."""
        job = read_job(self._folder)
        opened = data_of(self._folder) if data is None else open_data(data)
        opened = opened.as_format_1() if split_as_format_1(job) else opened
        if opened.channels != self.shape[0]:
            raise InputError(f"{opened.name}: has {opened.channels} channels, and the model takes {self.shape[0]}")
        for name in opened.classes:
            if name not in self.classes:
                raise InputError(f"{opened.name}: the model has " + unknown("class", name, self.classes))
        split, name = self._held_out(opened, job)
        labels = np.array([self.classes.index(name) for name in opened.classes])[split.labels[split.rows]]
        right = int((self._outputs(split, lambda logits: logits.argmax(1)).numpy() == labels).sum())
        return {"accuracy": right / len(split), "split": name, "images": len(split)}

    def _held_out(self, data: Data, job: dict[str, Any]) -> tuple[Split, str]:
        """Never an image that the model was trained on."""
        trained_on = unpacked(next(iter(self.metadata.values())).get(TRAINED_ON, ""))
        if data.read_test:
            split, name = data.read_test(self._stored_size), "test"
        else:
            split, name = data.read_train(self._stored_size), "all"
            if split.source_digest == job["source"] or np.isin(keys_of(split), trained_on).mean() > 0.5:
                split, name = replace(split, by_position=data.by_position).with_holdout()[1], data.test_name
            elif not len(trained_on) and data.name == job["data"] and Path(data.name).exists():
                raise InputError(
                    f"{data.name}: has changed since training, so its held-out images cannot be told from the rest; "
                    "give --data a folder of images that the model has not seen"
                )
        known = trained_on if job["format"] > 1 else trained_on[:0]  # as its result counted them
        return unseen(split, name, known, "training images of the model", "give --data other images"), name

    def predict(self, pictures: PathLike | Iterable[PathLike]) -> Iterator[tuple[Path, Tensor]]:
        """Each picture file, and its probability for each class. A folder stands for the pictures in it."""
        paths: list[Path] = []
        for path in map(Path, [pictures] if isinstance(pictures, str | Path) else pictures):  # type: ignore[arg-type]
            paths += pictures_under(path) if path.is_dir() else [path]
        if not paths:
            raise InputError("found no pictures to classify")
        with ThreadPoolExecutor(core_count()) as pool:
            for start in range(0, len(paths), 8 * self._batch_size):
                chunk = paths[start : start + 8 * self._batch_size]
                images = np.stack(list(pool.map(lambda p: read_picture(p, self._stored_size, self.shape[0]), chunk)))
                yield from zip(
                    chunk,
                    self._outputs(Split.whole(images, np.zeros(len(chunk)), "-"), lambda z: z.softmax(1)),
                    strict=True,
                )

    def export(self, path: PathLike) -> None:
        """Write .safetensors or .onnx. Class names and preprocessing go in the file's metadata, under `ktg_fast`."""
        file = Path(path)
        common = {"classes": self.classes, "shape": self.shape, "crop": next(iter(self.metadata.values()))["crop"]}
        if file.suffix.lower() == ".onnx":
            self._export_onnx(file, common | {"mean": [0.0], "std": [1.0]})
        elif file.suffix.lower() != ".safetensors":
            raise InputError(f"{file}: end the name in .safetensors or .onnx")
        elif len(self.members) == 1:
            write_tensors(file, self._states()[0], next(iter(self.metadata.values())))
        else:
            named = zip(self.metadata, self._states(), strict=True)
            tensors = {f"{name}/{key}": value for name, state in named for key, value in state.items()}
            members = {
                name: {key: metadata[key] for key in ("model", "mean", "std", "classes")}
                for name, metadata in self.metadata.items()
            }
            write_tensors(file, tensors, common | {"members": members, "combine": self.combine})

    def _states(self) -> Sequence[dict[str, Tensor]]:
        return [member.get_submodule("module").state_dict() for member in self.members]

    def _export_onnx(self, file: Path, metadata: dict[str, Any]) -> None:
        import_extra("onnxscript", "onnx")
        from google.protobuf.message import EncodeError

        too_large = InputError(f"{file}: an ONNX file holds at most 2 GiB; export .safetensors, or a smaller --node")
        if sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers())) >= 1 << 31:
            raise too_large
        example = torch.zeros(2, *self.shape, device=next(self.buffers()).device)
        logger = logging.getLogger("torch.onnx")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.onnx.export(
                    self,
                    (example,),
                    input_names=["images"],
                    output_names=["logits"],
                    dynamic_shapes=({0: "batch"},),
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            raise InputError("the model cannot be written as ONNX; export .safetensors instead") from error
        finally:
            logger.setLevel(level)
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        program.model.metadata_props["ktg_fast"] = json.dumps({"format": FORMAT, **metadata})
        try:
            content = program.model_proto.SerializeToString()
        except (EncodeError, ValueError) as error:  # the graph and its constants count too
            raise too_large from error
        with replacing(file) as scratch:
            scratch.write_bytes(content)
