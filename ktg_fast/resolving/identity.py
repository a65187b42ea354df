"""All that decides a result, with files and code named by their content. A folder or a cached teacher must match it."""

import ast
import hashlib
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..engine import StepPlan
from ..engine.plan import dry_run
from ..files import digest, file_digest
from ..graph import GATES, Node
from ..loss.custom import Term
from ..seeding import seeded
from .job import Job
from .node_models import NodeModel
from .settings import OF_THE_MACHINE

_CPU = torch.device("cpu")
_SINCE_FORMAT_2 = {"pretrained_lr", "classes", "trusted"}  # left out while unset, so that cached teachers stay valid


def _bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def state_digest(state: Mapping[str, Tensor]) -> str:
    content = hashlib.sha256()
    for key, value in state.items():
        content.update(key.encode() + _bytes(value))
    return content.hexdigest()[:20]


class _Behaviour(TorchDispatchMode):
    """Digests each operator, which tensors it takes, and each tensor that no operator made.

    Computed values differ by processor, so none is digested.
    """

    def __init__(self) -> None:
        super().__init__()
        self.content, self._known, self._serials = hashlib.sha256(), WeakIdKeyDictionary(), itertools.count()

    def know(self, values: Any) -> None:
        for x in filter(_is_dense, tree_leaves(values)):
            self._known.setdefault(x.untyped_storage(), next(self._serials))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.content.update(str(func).encode())
        for leaf in tree_leaves((args, kwargs)):
            if _is_dense(leaf) and leaf.untyped_storage() not in self._known:
                self.content.update(_bytes(leaf.clone(memory_format=torch.contiguous_format)))
                self.know(leaf)
            elif _is_dense(leaf):
                self.content.update(b"#%d" % self._known[leaf.untyped_storage()])
            elif isinstance(leaf, int | float | str):
                self.content.update((f"{leaf:.4g}" if isinstance(leaf, float) else repr(leaf)).encode())
        self.know(result := func(*args, **(kwargs or {})))
        return result


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _behaviour(passes: Iterable[Callable[[], Tensor]], inputs: Any) -> str:
    """Of forward and backward passes, and so also of which weights learn."""
    watching = _Behaviour()
    watching.know(inputs)
    for run in passes:
        with suppress(Exception), torch.enable_grad(), watching:  # a fault shows, with its cause, in training
            run().sum().backward()
    return watching.content.hexdigest()[:20]


def _model_behaviour(model: NodeModel) -> str:
    network = model.build()
    with seeded(0):
        passes = [lambda mode=mode: network.train(mode)(model.example.clone()).logits for mode in (True, False)]
        return _behaviour(passes, [model.example, *network.module.state_dict().values()])


def _source(definition: Any) -> str | None:
    """For the branches that a dry run does not take."""
    with suppress(OSError, TypeError, SyntaxError):
        named = definition if inspect.isroutine(definition) or inspect.isclass(definition) else type(definition)
        return (
            None if named.__name__ == "<lambda>" else ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(named))))
        )
    return None


def _term_behaviour(plan: StepPlan, term: Term, size: int) -> dict[str, str]:
    modules = [spec.model.build().module for spec in plan.slots] if plan.reads_weights else []
    with seeded(0):
        examples = plan.examples(size, _CPU, modules)
        built, views = term.build(examples, copies=True).cpu(), term.views(examples)
        inputs = [(view.logits, *view.layers.values(), view.features) for view in examples]
        weights = {name: x for name, x in built.named_parameters() if not torch.nn.parameter.is_lazy(x)}
        behaviour = _behaviour([lambda: dry_run(built, views)], [inputs, weights])
    started = {"starting weights": state_digest(weights)} if weights else {}
    return {"behaviour": digest(behaviour, _source(term.definition)), **started}


def code_identity(job: Job, plans: Sequence[StepPlan], gates: Iterable[str]) -> dict[str, Any] | None:
    """The custom losses, penalties and gates. Format 1 knew them by name alone."""
    found: dict[str, Any] = {
        term.key: _term_behaviour(plan, term, job.batches.size) for plan in plans for term in plan.terms
    }
    for name in gates:
        if schedule := GATES[name].schedule:
            values = [f"{float(schedule(progress)):.4g}" for progress in torch.linspace(0, 1, 257)]
            found[f"gate {name}"] = digest(values, GATES[name].needs_correct)
    return found if found and job.format > 1 else None


def _stated(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None or key not in _SINCE_FORMAT_2}


def node_identity(job: Job, node: Node, model: NodeModel) -> dict[str, Any]:
    identity = _stated(node.in_full()) | {"model": model.name}
    if node.weights:
        identity["weights"] = file_digest(node.weights)
    if model.blueprint.custom:
        identity["code"] = model.traits.fingerprint
        identity["starting weights"] = state_digest(job.models.fresh(model, 0))
        identity |= {"behaviour": _model_behaviour(model)} if job.format > 1 else {}
    return identity


def job_identity(job: Job, seed: int | None = None) -> dict[str, Any]:
    splits, settings = job.splits, _stated(job.settings.in_full())
    settings = {key: value for key, value in settings.items() if key not in OF_THE_MACHINE}
    return {
        "data": {
            "train": splits.train.fingerprint,
            splits.name: splits.held_out.fingerprint,
            "classes": digest(splits.data.classes),
        },
        "settings": settings | {"shape": job.batches.sample} | ({} if seed is None else {"seed": seed}),
    }


def teacher_key(job: Job, plan: StepPlan, model: NodeModel, seed: int) -> str:
    """Of the lone node that `plan` trains."""
    (node,), identity = plan.graph.nodes.values(), job_identity(job, seed)
    made_from = identity["settings"] | {"precision": job.batches.precision}
    parts = job.version, identity["data"]["train"], made_from, node_identity(job, node, model), model.traits.fingerprint
    return digest(*parts, *filter(None, [code_identity(job, [plan], ())]))
