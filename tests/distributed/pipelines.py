"""Scenarios with AllGather and AllReduce in pipelines of one's own."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from pullback.transforms import (
    Accumulate,
    Add,
    Aggregate,
    AllGather,
    AllReduce,
    Clip,
    ConflictMonitor,
    Grad,
    Gradients,
    Init,
    Normalize,
    RequirementError,
    Scale,
    Select,
    Stack,
    Tap,
    Transform,
)
from tests.distributed.common import (
    RANKS,
    ROWS,
    assert_grad,
    assert_same_everywhere,
    clipped,
    mixed_losses,
    sample_losses,
    scenario,
    setting,
    task_losses,
    whole_rows,
)
from tests.reference import as_matrix, flat_grad, loop_jacobian, rows_of, upgrad


class Apply(Transform):
    def __init__(self, function, gives=None):
        self.function, self.gives = function, gives

    def apply(self, values):
        return self.function(values)


def each(function):
    return Apply(lambda values: {key: function(value) for key, value in values.items()})


def own_rows(losses=mixed_losses):
    """The model, the whole batch's matrix, and the pipeline that gives this rank's rows."""
    net, batches, batch = setting("uneven")
    rows = rows_of(losses(net(batch)), net, batch_dim=0, retain_graph=True)
    return net, whole_rows(net, batches, losses), rows


@scenario(rows=["samples", "mixed"])
def any_stage_after_all_gather_equals_one_process(rows):
    net, matrix, rows = own_rows(ROWS[rows][0])
    weights, limit = torch.linspace(1, 2, len(matrix)), matrix.norm(dim=1).median()
    head, tail = [*net.parameters()][:1], [*net.parameters()][1:]
    left, right = matrix.tensor_split([head[0].numel()], dim=1)
    ours, total = Aggregate("upgrad", net), Aggregate("sum", net)
    cases = [
        (ours << Clip(limit), upgrad(clipped(matrix, limit))),
        (ours << Normalize(), upgrad(matrix / matrix.norm(dim=1, keepdim=True))),
        (total << Scale(weights) << Scale(3), 3 * weights @ matrix),
        (ours << Add([Scale(2), each(torch.tanh)]), upgrad(2 * matrix + matrix.tanh())),
        (Apply(lambda rows: rows.combine(weights), Gradients), weights @ matrix),
        (Apply(lambda rows: rows.combine(rows.norms()), Gradients), matrix.norm(dim=1) @ matrix),
        (AllReduce() << ours, upgrad(matrix)),
        (
            Aggregate("upgrad", head) << Select(head) | Aggregate("mean", tail) << Select(tail),
            torch.cat([upgrad(left), right.mean(0)]),
        ),
        (
            ours << (each(torch.sin) << Select(head) | Clip(limit) << Select(tail)),
            upgrad(torch.cat([left.sin(), clipped(right, limit)], dim=1)),
        ),
    ]
    for stages, expected in cases:
        net.zero_grad()
        (Accumulate() << stages << AllGather() << rows)({})
        assert_grad(net.parameters(), expected)
        assert net.idle.weight.grad is None


@scenario()
def gathered_rows_serve_after_the_call_and_in_another():
    net, matrix, rows = own_rows()
    gathered = AllGather()(rows({}))
    assert_close(gathered.gramian(), matrix @ matrix.T)
    assert_close(as_matrix(gathered.values()), matrix)
    assert_same_everywhere(gathered.cosines())
    (Accumulate() << Aggregate("upgrad", net))(gathered)
    assert_grad(net.parameters(), upgrad(matrix))


@scenario()
def stages_before_all_gather_act_on_a_ranks_own_rows():
    net, matrix, rows = own_rows()
    assert_close(as_matrix((AllGather() << Scale(3) << rows)({}).values()), 3 * matrix)
    assert_close(as_matrix((AllGather() << each(torch.neg) << rows)({}).values()), -matrix)
    net, matrix, rows = own_rows(sample_losses)
    limit = matrix.norm(dim=1).median()
    (Accumulate() << Aggregate("upgrad", net) << AllGather() << Clip(limit) << rows)({})
    assert_grad(net.parameters(), upgrad(clipped(matrix, limit)))
    firsts = AllGather() << each(lambda rows: rows[:1]) << rows
    assert_close(as_matrix(firsts({}).values()), matrix[[0, 5, 6]])


@scenario()
def branches_with_their_own_all_gather():
    net, matrix, rows = own_rows()
    head, tail = [*net.parameters()][:1], [*net.parameters()][1:]
    joined = AllGather() << Select(head) | AllGather() << Select(tail)
    (Accumulate() << Aggregate("upgrad", net) << joined << rows)({})
    assert_grad(net.parameters(), upgrad(matrix))


@scenario(ranks_that_watch=["all", "first"])
def a_monitor_sees_the_whole_batch(ranks_that_watch):
    (net, matrix, rows), monitor = own_rows(), ConflictMonitor()
    watches = ranks_that_watch == "all" or dist.get_rank() == 0
    rows = Tap(monitor) << AllGather() << rows if watches else AllGather() << rows
    (Accumulate() << Aggregate("upgrad", net) << rows)({})
    assert_grad(net.parameters(), upgrad(matrix))
    if watches:
        assert_close(monitor.history[0].norms, matrix.norm(dim=1).cpu())
        assert_close(monitor.history[0].weights @ matrix.cpu(), upgrad(matrix).cpu())


@scenario(rows=["tasks", "samples"])
def noise_after_the_ranks_have_joined_is_the_same_on_all(rows):
    join = AllReduce() if rows == "tasks" else AllGather()
    net, x = nn.Linear(2, 2), torch.randn(RANKS, 3, 2)[dist.get_rank()]
    rows = rows_of(ROWS[rows][0](net(x)), net, batch_dim=0, retain_graph=True)
    noisy = each(lambda value: value + torch.randn_like(value))
    inner = Apply(lambda rows: Aggregate("pcgrad", net)(dict(rows)), Gradients)
    torch.manual_seed(dist.get_rank())
    for stages in (noisy << Aggregate("mean", net), Aggregate("mean", net) << noisy, inner):
        (Accumulate() << stages << join << rows)({})
        assert_same_everywhere(flat_grad(net.parameters()))
    with pytest.raises(AssertionError):
        assert_same_everywhere((noisy << Scale(0) << rows)({})[net.bias])


@scenario()
def only_rows_that_the_ranks_have_not_all_joined_get_a_warning():
    net, batches, batch = setting()
    expected, losses = upgrad(whole_rows(net, batches, task_losses)), task_losses(net(batch))
    first, second = (Grad(loss, net, retain_graph=True) << Init(loss) for loss in losses)
    update = Accumulate() << Aggregate("upgrad", net)
    (update << Stack([AllReduce() << first, AllReduce() << second]))({})
    assert_grad(net.parameters(), expected)
    with pytest.warns(UserWarning, match="only this rank's rows"):
        (update << Stack([AllReduce() << first, second]))({})


@scenario(aggregator=["upgrad", "mean"], clip=["never", "before", "after"])
def factors_travel_once_and_small_keys_together(aggregator, clip):
    net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    rows = rows_of(net(torch.randn(4, 64)).square().sum(1), net, batch_dim=0)
    stages = {
        "never": AllGather(),
        "before": AllGather() << Clip(1),
        "after": Normalize() << Tap(ConflictMonitor()) << Clip(1) << AllGather(),
    }[clip]
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        (Aggregate(aggregator, net) << stages << rows)({})
    factors = 2 * 3 * 4 * 64 * 8  # Per layer: its input, its cotangent and the rows of its bias.
    reads = aggregator == "upgrad" or clip == "after"
    assert [call.args[1].nbytes for call in gather.call_args_list] == [factors] * reads
    assert [call.args[0].numel() for call in reduce.call_args_list] == [2 * 65 * 64]


@scenario()
def misuse_of_all_gather_raises_on_every_rank():
    net, _, rows = own_rows()
    keys, rank = [net.conv.bias, net.norm.bias], dist.get_rank()
    misuses = {
        "Ranks 0 and 1 are out of step": Tap(lambda rows: rows[keys[rank % 2]]) << AllGather(),
        "out of step.*read on all": Tap(lambda rows: rank or rows.norms()) << AllGather(),
        "already share": AllGather() << AllGather(),
        "changed the number of rows": AllGather() << each(lambda rows: rows[:2]),
        "AllReduce in its place": AllGather() << Aggregate("mean", net),
        "AllGather in its place": AllReduce() << each(torch.neg),
    }
    for message, stages in misuses.items():
        with pytest.raises(RequirementError, match=message):
            (Accumulate() << Aggregate("mean", net) << stages << rows)({})
    with pytest.raises(RequirementError, match=r"different numbers of rows, \[1, 2, 3\]"):
        AllReduce()({net.norm.bias: torch.ones(rank + 1, 12)})
    with pytest.raises(ValueError, match="2 weights for 3 losses"):
        (AllGather(weight=[1, 2]) << rows)({})
    with pytest.raises(RequirementError, match="scalar losses only"):
        (AllGather() << own_rows(task_losses)[2])({})
    assert all(param.grad is None for param in net.parameters())
    with pytest.raises(RequirementError, match="scalar losses only"):
        (AllGather() << Stack([Init(net.norm.bias)] * 2))({})
    features = net.norm.bias.exp() * torch.eye(12)[rank + 1]  # Alike in all but an entry's place.
    for join, loss in {AllGather: features.sin(), AllReduce: features.sum()}.items():
        with pytest.raises(RequirementError, match="past each rank's activations"):
            (join() << rows_of(loss, features, retain_graph=True))({})


@scenario()
def a_computed_key_that_all_ranks_share_may_be_joined():
    scale = torch.tensor([1.0, 2.0], requires_grad=True).exp()
    assert_close(AllReduce()({scale: torch.ones(2) * dist.get_rank()})[scale], torch.ones(2))


@scenario()
def ranks_that_combine_with_different_weights_take_the_first_ones():
    net, matrix, rows = own_rows()
    weights = torch.linspace(1, 2, len(matrix))
    with pytest.warns(UserWarning, match="different weights"):
        Accumulate()((AllGather() << rows)({}).combine(weights + dist.get_rank()))
    assert_grad(net.parameters(), weights @ matrix)


@scenario()
def a_mean_over_no_samples_counts_for_nothing():
    net, x, rank = nn.Linear(2, 1), torch.randn(RANKS, 3, 2), dist.get_rank()
    masks = torch.tensor([[0.0] * 3, *[[1.0] * 3] * (RANKS - 1)])

    def losses(x, mask):
        each = net(x).squeeze(-1).sin()
        return [each, (each * mask).sum() / mask.sum(), each.square().mean()]

    matrix = as_matrix(loop_jacobian(losses(x.flatten(0, 1), masks.flatten()), [*net.parameters()]))
    rows = rows_of(losses(x[rank], masks[rank]), net, batch_dim=0)
    gather = AllGather(weight=[3, masks[rank].sum(), 3])
    (Accumulate() << Aggregate("upgrad", net) << gather << rows)({})
    assert_grad(net.parameters(), upgrad(matrix))


@scenario()
def own_stages_serve_a_rank_without_samples():
    net, x = nn.Linear(2, 1), torch.randn(3, 2)
    matrix = as_matrix(loop_jacobian(net(x).sin(), [*net.parameters()]))
    losses = net(x).sin()[: 3 * (dist.get_rank() == 1)]
    rows = rows_of(losses, net, batch_dim=0, retain_graph=True)
    for stages in (AllGather() << each(torch.clone), Apply(Clip(9e9) << AllGather())):
        net.zero_grad()
        (Accumulate() << Aggregate("upgrad", net) << stages << rows)({})
        assert_grad(net.parameters(), upgrad(matrix))
