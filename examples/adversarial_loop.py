"""GraphLoss in a plain loop. Half of each batch is replaced by fast-gradient-sign adversarial examples."""

import torch
import torch.nn.functional as F
from digits import accuracy, batches, mlp, x_test, y_test

from ktg_fast import GraphLoss, preset

EPOCHS = 15


def attacked(net, x, y, epsilon=0.1):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(net(x), y), x)
    return (x + epsilon * gradient.sign()).clamp(0, 1).detach()


nets = torch.nn.ModuleList([mlp(), mlp()])
loss = GraphLoss(preset("mutual"))
optimizer = torch.optim.AdamW(nets.parameters(), lr=5e-3)
step = 0
for _ in range(EPOCHS):
    for x, y in batches:
        step += 1
        x = torch.cat([x[:32], attacked(nets[0], x[32:], y[32:])])
        out = loss([net(x) for net in nets], y, progress=step / (EPOCHS * len(batches)))
        optimizer.zero_grad()
        out.total.backward()
        optimizer.step()

print(f"under attack {accuracy(nets[0](attacked(nets[0], x_test, y_test))):.3f}")
print(f"accuracy {accuracy(nets[0](x_test)):.3f}")
