"""How a search spends its trials."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..graph.document_model import AnyCase, DocumentModel
from ..lease import LEASE

PAPER_TRIALS = {"accv": 1500, "eccv": 6000}
_MAY_CHANGE = {"trials", "minutes", "parallel", "lease"}


class Strategy(DocumentModel):
    trials: int | None = Field(None, ge=1, le=10_000_000)
    minutes: float | None = Field(None, gt=0)
    sampler: Annotated[Literal["random", "tpe"], AnyCase] = "random"
    pruner: Annotated[Literal["halving", "hyperband", "none"], AnyCase] = "halving"
    first_rung: int = Field(1, ge=1)
    validation: float = Field(0.1, gt=0, le=0.9)
    shared_seeds: bool = True
    leaders: int = Field(3, ge=1, le=100)
    reruns: int = Field(2, ge=0, le=100)
    parallel: int | None = Field(None, ge=1, le=1024)
    lease: float = Field(LEASE, ge=1)

    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=_MAY_CHANGE)

    def rungs(self, epochs: int) -> list[int]:
        """The epochs, before the last, at which a trial is measured."""
        return [rung for k in range(epochs.bit_length()) if (rung := self.first_rung << k) < epochs]

    def brackets(self, epochs: int) -> dict[int, float]:
        """For each number of rungs that a trial may pass unjudged, the share of trials that do."""
        count = len(self.rungs(epochs))
        if self.pruner != "hyperband":
            return {0 if self.pruner == "halving" else count: 1.0}
        sizes = [2**s / (s + 1) for s in range(count, -1, -1)]
        return {skipped: size / sum(sizes) for skipped, size in enumerate(sizes)}

    def runs(self, epochs: int) -> float:
        """About how many whole runs the search comes to. Under a time budget, a run is taken to last a minute."""
        searching = (self.trials or 1) * self.mean_epochs(epochs) / epochs
        return min(searching, self.minutes or searching) + self.leaders * self.reruns

    def mean_epochs(self, epochs: int) -> float:
        """How long a trial is expected to last."""
        marks = [*self.rungs(epochs), epochs]

        def halving(skipped: int) -> float:
            spans = zip([0, *marks], marks, strict=False)
            return sum((end - start) / 2 ** max(0, k - skipped) for k, (start, end) in enumerate(spans))

        return sum(share * halving(skipped) for skipped, share in self.brackets(epochs).items())
