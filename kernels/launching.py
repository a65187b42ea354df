from contextlib import AbstractContextManager

import torch
from torch import Tensor


def on_device_of(tensor: Tensor) -> AbstractContextManager[None]:
    """Triton launches on the current device, whichever one its arguments are on."""
    return torch.cuda.device(tensor.device.index if tensor.is_cuda else -1)
