"""An edge's `prob` term."""

import torch.nn.functional as F
from torch import Tensor


def prob_term(source: Tensor, destination: Tensor, direction: str, temperature: float) -> Tensor:
    """For each sample, from logits: T² · KL(p_source ‖ p_destination) for "closer", T² · their cosine for "apart"."""
    p = F.softmax(source / temperature, 1)
    if direction == "closer":
        return F.kl_div(F.log_softmax(destination / temperature, 1), p, reduction="none").sum(1) * temperature**2
    return F.cosine_similarity(p, F.softmax(destination / temperature, 1)) * temperature**2
