"""One run's unfused terms, with their parameters' optimizers."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..data import Batch
from ..loss.custom import CustomLosses, NodeView
from ..seeding import derive_seed, seeded
from .optimizer import NodeOptimizer
from .plan import StepPlan, dry_run

TERM_WEIGHTS = "terms/weights/"


class Terms:
    def __init__(
        self, plan: StepPlan, size: int, device: torch.device, seed: int, modules: Sequence[nn.Module], copies: bool
    ) -> None:
        """A registered module is trained in place unless the run `copies` it."""
        built, self._optimizers = [], {}
        for term in plan.terms:
            with seeded(derive_seed(seed, "term", term.key)):
                examples = plan.examples(size, device, modules if plan.reads_weights else ())
                built.append(term.build(examples, copies).to(device))
                if any(map(nn.parameter.is_lazy, built[-1].parameters())):
                    dry_run(built[-1], term.views(examples))
            if parameters := [parameter for parameter in built[-1].parameters() if parameter.requires_grad]:
                self._optimizers[term] = NodeOptimizer(parameters, plan.optimization[term.nodes[-1]])
        self.losses = CustomLosses(built)
        self.reads_indices = any(term.reads_indices for term in built)

    def total(self, views: Sequence[NodeView], batch: Batch, progress: Tensor, metrics: Tensor) -> Tensor:
        """Each edge's loss also goes to its place in `metrics`."""
        assert batch.labels is not None
        indices = None if batch.indices is None else batch.indices.clone()
        values = self.losses(views, batch.labels.clone(), indices, progress)
        for built, value in zip(self.losses.built, values, strict=True):
            if built.term.row is not None:
                metrics[built.term.row] = value.detach()
        return sum(values[1:], values[0])

    def step(self, lrs: Sequence[float]) -> None:
        """A term's parameters train as its destination's do."""
        for term, optimizer in self._optimizers.items():
            optimizer.set_lr(lrs[term.nodes[-1]])
            optimizer.step()
            optimizer.zero_grad()

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The tensors to save, under their prefixes."""
        modules = {
            built.term.key: built.function for built in self.losses.built if isinstance(built.function, nn.Module)
        }
        weights = {f"{key}/{name}": x for key, module in modules.items() for name, x in module.state_dict().items()}
        optimizers = enumerate(self._optimizers.values())
        return {TERM_WEIGHTS: weights} | {f"terms/{k}/optimizer/": optimizer.state() for k, optimizer in optimizers}

    @torch.no_grad()
    def load(self, under: Callable[[str], Mapping[str, Tensor]]) -> None:
        """`under` gives the saved tensors with a prefix. Format 1 saved none."""
        saved = under(TERM_WEIGHTS)
        for name, tensor in self.state()[TERM_WEIGHTS].items():
            tensor.copy_(saved.get(name, tensor))
        for k, optimizer in enumerate(self._optimizers.values()):
            optimizer.load(under(f"terms/{k}/optimizer/") or None)
