"""How a search spends its trials."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..graph.document_model import AnyCase, DocumentModel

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
    lease: float = Field(120, ge=1)  # seconds of silence after which a worker's trials go to others

    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=_MAY_CHANGE)

    def rungs(self, epochs: int) -> list[int]:
        """The epochs, before the last, at which a trial is measured."""
        return [rung for k in range(epochs.bit_length()) if (rung := self.first_rung << k) < epochs]

    def mean_epochs(self, epochs: int) -> float:
        """How long a trial is expected to last."""
        marks = [*self.rungs(epochs), epochs]

        def halving(skipped: int) -> float:
            spans = zip([0, *marks], marks, strict=False)
            return sum((end - start) / 2 ** max(0, k - skipped) for k, (start, end) in enumerate(spans))

        if self.pruner != "hyperband":
            return halving(0 if self.pruner == "halving" else len(marks))
        shares = [2**s / (s + 1) for s in reversed(range(len(marks)))]
        return sum(share * halving(bracket) for bracket, share in enumerate(shares)) / sum(shares)
