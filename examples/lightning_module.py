"""GraphLoss in a Lightning module, with mixed precision and gradient accumulation."""

import lightning
import torch
from digits import accuracy, batches, mlp, x_test

from ktg_fast import GraphLoss, preset


class Mutual(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.nets = torch.nn.ModuleList([mlp(), mlp()])
        self.loss = GraphLoss(preset("mutual"))

    def training_step(self, batch, index):
        x, y = batch
        progress = (self.global_step + 1) / self.trainer.estimated_stepping_batches
        return self.loss([net(x) for net in self.nets], y, progress=progress).total

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


module = Mutual()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
lightning.Trainer(max_epochs=12, devices=1, precision="bf16-mixed", accumulate_grad_batches=2, **quiet).fit(
    module, batches
)
print(f"accuracy {accuracy(module.nets[0](x_test)):.3f}")
