"""GraphLoss under DistributedDataParallel. Each of two processes takes half of every batch."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from digits import accuracy, batches, mlp, x_test

from ktg_fast import GraphLoss, preset


class Nodes(torch.nn.ModuleList):
    def forward(self, x):
        return [net(x) for net in self]


def work(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")  # this machine only
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.set_num_threads(1)
    nodes = torch.nn.parallel.DistributedDataParallel(Nodes([mlp(), mlp()]))
    loss, optimizer = GraphLoss(preset("mutual")), torch.optim.AdamW(nodes.parameters(), lr=1e-2)
    for _ in range(8):
        for x, y in batches:
            optimizer.zero_grad()
            loss(nodes(x[rank::2]), y[rank::2]).total.backward()
            optimizer.step()

    own = nodes.module[0](x_test).detach()
    both = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(both, own)
    assert torch.equal(*both), "the replicas have drifted apart"
    if rank == 0:
        print(f"accuracy {accuracy(own):.3f}")
    del nodes  # if DDP outlives the group, torch 2.11 can deadlock as it frees both
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (folder,), nprocs=2)
