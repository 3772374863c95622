"""What the scenarios share. The reference is a loop of autograd.grad on the whole batch."""

import itertools
from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import pullback
from tests.reference import as_matrix, flat_grad, loop_jacobian

RANKS, TIMEOUT = 3, 30
SPLITS = {"even": [3, 3, 3], "uneven": [5, 1, 3], "empty": [4, 0, 5]}
SCENARIOS = defaultdict(dict)
"""By the number of ranks, and then by name."""


def scenario(ranks=RANKS, **options):
    def register(function):
        for values in itertools.product(*options.values()):
            name = "-".join([function.__name__, *map(str, values)])
            SCENARIOS[ranks][name] = partial(function, **dict(zip(options, values, strict=True)))

    return register


class Net(nn.Module):
    """Samples whose first token is 0 go through an expert, and the first rank has them all."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(40, 12), nn.Conv1d(12, 12, 3, padding=1)
        self.norm, self.expert, self.idle = nn.LayerNorm(12), nn.Linear(12, 12), nn.Linear(2, 2)

    def forward(self, tokens):
        hidden = self.norm(self.conv(self.table(tokens).mT).mT).tanh()
        if (chosen := tokens[:, 0] == 0).any():
            hidden = hidden + chosen[:, None, None] * self.expert(hidden)
        return (hidden.mean(1) @ self.table.weight.T)[:, :4]


def setting(split="even"):
    """The model, every rank's batch, and this rank's."""
    tokens = torch.randint(1, 40, (9, 2))
    tokens[0, 0] = 0
    batches = tokens.split(SPLITS[split])
    return Net(), batches, batches[dist.get_rank()]


def task_losses(outputs):
    return [(outputs[:, 0] - 1).square().mean(), (outputs.sum(1) + 2).square().mean()]


def sample_losses(outputs):
    return [outputs.square().sum(1)]


def mixed_losses(outputs):
    return [outputs[:, 0].sin(), outputs[:, 1].square().mean(), outputs[:, 2:].cos()]


ROWS = {"tasks": (task_losses, None), "samples": (sample_losses, 0), "mixed": (mixed_losses, 0)}


def whole_rows(net, batches, losses, params=None):
    outputs = torch.cat([net(batch) for batch in batches])
    return as_matrix(loop_jacobian(losses(outputs), list(params or net.parameters())))


def clipped(matrix, max_norm):
    return matrix / (matrix.norm(dim=1, keepdim=True) / max_norm).clamp(min=1)


def assert_grad(params, expected):
    found = flat_grad(list(params))
    assert (found - expected).norm() <= 1e-9 * expected.norm()
    assert_same_everywhere(found)


def assert_same_everywhere(tensor):
    others = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(others, tensor)
    assert all(torch.equal(tensor, other) for other in others)


def step(net, batch, rows, aggregator="upgrad", **options):
    losses, batch_dim = ROWS[rows]
    options |= {"rank_weight": len(batch)} if batch_dim is None else {"batch_dim": batch_dim}
    pullback.backward(
        losses(net(batch)), aggregator, net, process_group=dist.group.WORLD, **options
    )
