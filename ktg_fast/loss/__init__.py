"""The graph's loss, in Triton and in torch."""

from . import terms as terms
from .custom import NodeView, register_edge_loss, register_penalty
from .maps import attention_map
from .module import GraphLoss, LossOutput

__all__ = ["GraphLoss", "LossOutput", "NodeView", "attention_map", "register_edge_loss", "register_penalty"]
