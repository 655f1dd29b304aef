"""The public layers, built with their four positional arguments, against torch.nn in float64."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lakemill_training.parallel import (
    ColumnParallelLinear,
    ParallelFFN,
    RowParallelLinear,
    VocabParallelEmbedding,
    tiling,
)
from lakemill_training.parallel.loss import OutputLoss
from lakemill_training.parallel.mesh import Group
from support.ranks import on_ranks


def compare(ours, dense, x, *, cut_input=lambda x: x, cut_output=lambda y: y):
    """The largest difference in the output, the input's gradient and every parameter's gradient."""
    cuts = {}
    for path, module in ours.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            whole = dense.get_submodule(path).get_parameter(name)
            cuts[parameter] = whole, module.boxes[name].slices if name in module.boxes else ...
            parameter.data.copy_(whole[cuts[parameter][1]])
    mine = cut_input(x).clone().requires_grad_(x.is_floating_point())
    expected, actual = dense(x.requires_grad_(x.is_floating_point())), ours(mine)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    actual.backward(cut_output(upstream))
    pairs = [(actual, cut_output(expected)), *((each.grad, whole.grad[cut]) for each, (whole, cut) in cuts.items())]
    pairs += [(mine.grad, cut_input(x.grad))] if x.is_floating_point() else []
    assert all(a.shape == b.shape for a, b in pairs)
    return max((a - b).abs().max().item() for a, b in pairs)


def loss_error(world, rank, sequence):
    """Logits so far apart that one rank may hold none of the probability, in chunks of which the last is short."""
    tiling.LOGITS = 257 * 50 // world
    x, weight = (30 * torch.randn(260, 6)).requires_grad_(), torch.randn(257, 6).requires_grad_()
    targets, ids = torch.arange(-3, 257).clamp(min=-1), slice(rank * 257 // world, (rank + 1) * 257 // world)
    tokens = slice(rank * 260 // world, (rank + 1) * 260 // world) if sequence else slice(None)
    held, rows = x.detach()[tokens].requires_grad_(), weight.detach()[ids].requires_grad_()
    total, each = OutputLoss(257, ids.start, Group(world, rank), sequence)(held, rows, targets)
    expected = F.cross_entropy(x @ weight.T, targets, ignore_index=-1, reduction="none")
    (0.3 * total + 0.3 * expected.sum()).backward()
    pairs = [(total, expected.sum()), (each, expected), (held.grad, x.grad[tokens]), (rows.grad, weight.grad[ids])]
    return max((a - b).abs().max().item() for a, b in pairs)


def refusal(build):
    with pytest.raises(ValueError) as error:
        build()
    return str(error.value)


def order_of_backward_pass(world, rank):
    from torch.utils._python_dispatch import TorchDispatchMode

    from lakemill_training.parallel import projection

    events = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            events.extend(["product"] * (function is torch.ops.aten.mm.default))
            return function(*arguments, **options or {})

    def watched(start, name):
        def starting(*arguments):
            result, work = start(*arguments)
            events.append(f"start {name}")
            return result, type("Work", (), {"wait": lambda: (work.wait(), events.append(f"await {name}"))})

        return starting

    y = ColumnParallelLinear(6, 8, world, rank, sequence=True)(torch.randn(2, 3, 6, requires_grad=True))
    projection.start_all_gather = watched(projection.start_all_gather, "gather")
    projection.start_reduce_scatter = watched(projection.start_reduce_scatter, "scatter")
    with Products():
        y.sum().backward()
    return events


def exercise():
    world, rank = dist.get_world_size(), dist.get_rank()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(rank)
    found = {"bias of an unseeded row layer": RowParallelLinear(8, 6, world, rank).bias.tolist()}
    torch.manual_seed(0)
    drawn = ColumnParallelLinear(6, 8, world, rank).weight
    torch.manual_seed(0)
    found["draws what torch draws"] = torch.equal(drawn, nn.Linear(6, 8).weight.chunk(world)[rank])

    def mine(x):
        return x.chunk(world, -1)[rank]

    ffn = nn.Sequential()
    ffn.up, ffn.gelu, ffn.down = nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 6)
    found |= {
        "column": compare(
            ColumnParallelLinear(6, 8, world, rank), nn.Linear(6, 8), torch.randn(3, 5, 6), cut_output=mine
        ),
        "row": compare(RowParallelLinear(8, 6, world, rank), nn.Linear(8, 6), torch.randn(3, 5, 8), cut_input=mine),
        "ffn": compare(ParallelFFN(6, 16, world, rank), ffn, torch.randn(5, 6)),
        "embedding": compare(
            VocabParallelEmbedding(257, 6, world, rank), nn.Embedding(257, 6), torch.arange(514) % 257
        ),
    }

    found["loss"], found["loss over a split sequence"] = (loss_error(world, rank, each) for each in (False, True))

    found["wrong rank"] = refusal(lambda: ParallelFFN(6, 16, world, (rank + 1) % world))
    found["uneven"] = refusal(lambda: ColumnParallelLinear(6, 9, world, rank))
    return found | {"backward": order_of_backward_pass(world, rank)}


@cache
def results(world):
    return on_ranks(world, exercise)


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("layer", ["column", "row", "ffn", "embedding", "loss", "loss over a split sequence"])
def test_output_and_every_gradient_equal_the_dense_layer(layer, world):
    assert all(rank[layer] < 1e-10 for rank in results(world))


def test_ranks_that_share_a_seed_hold_the_weights_that_torch_draws():
    assert all(rank["draws what torch draws"] for rank in results(4))


def test_copies_of_a_bias_agree_even_when_seeds_differ():
    first, second = (rank["bias of an unseeded row layer"] for rank in results(2))
    assert first == second


def test_a_wrong_rank_or_an_uneven_split_is_refused():
    assert "this is rank 0 of 2" in results(2)[0]["wrong rank"]
    assert results(2)[0]["uneven"] == "d_out is 9, which 2 ranks cannot split evenly."


def test_the_column_layer_computes_a_gradient_behind_each_collective():
    expected = ["start gather", "product", "await gather", "start scatter", "product", "await scatter"]
    assert results(2)[0]["backward"] == expected


def test_a_world_of_one_needs_no_process_group():
    assert ParallelFFN(6, 16, 1, 0)(torch.ones(2, 6)).shape == (2, 6)
