"""Experts sharded over processes: NCCL with a GPU for each, or gloo on the CPU.

The processes share one kernel cache, as any do that have the same GEMMGEN_CACHE_DIR or home.
"""

import tempfile

import torch
import torch.distributed as dist
from torch import Tensor, nn

from examples.experts import Experts

EXPERTS, HIDDEN, WIDTH, TOKENS, TOP = 8, 64, 32, 50, 2


def exchanged(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows, received, sent)
    return arrived


def sharded(own: Experts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Each row travels to the process that has its expert, and its result comes back."""
    world, each = dist.get_world_size(), len(own.down_proj)
    experts, order = choices.flatten().sort()
    counts = torch.bincount(experts // each, minlength=world)
    sent, received = counts.tolist(), exchanged(counts, [1] * world, [1] * world).tolist()
    routed = tokens[order // TOP], (experts % each)[:, None], weights.flatten()[order, None]
    results = own(*(exchanged(x, sent, received) for x in routed))
    return torch.zeros_like(tokens).index_add_(0, order // TOP, exchanged(results, received, sent))


@torch.no_grad()
def work(rank: int, world: int, meeting: str) -> None:
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=world)
    torch.manual_seed(0)
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    full = [torch.randn(shape).to(device) / 8 for shape in shapes]
    torch.manual_seed(1 + rank)
    tokens = torch.randn(TOKENS, HIDDEN).to(device)
    weights, choices = torch.randn(TOKENS, EXPERTS).to(device).softmax(1).topk(TOP)

    own = Experts(*(nn.Parameter(x.chunk(world)[rank]) for x in full))
    alone = Experts(*map(nn.Parameter, full))(tokens, choices, weights)
    torch.testing.assert_close(sharded(own, tokens, choices, weights), alone)
    print(f"process {rank} of {world}, on {device}: the same as one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    processes = min(torch.cuda.device_count(), 2) or 2
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (processes, f"{folder}/meeting"), processes)
