"""The contenders of training.py. Each builder returns a function that takes one optimizer step and gives its loss.

All start from the same weights, and use the same batch, precision, clipping and fused AdamW.
"""

import torch
import torch.nn.functional as F
from torch import nn

from lakemill_training.engine.trainer import Trainer
from lakemill_training.models.initialization import RandomWeights
from lakemill_training.parallel.boxes import Box
from lakemill_training.parallel.mesh import Mesh


def lakemill(model, train, parallel, device, dtype):
    trainer = Trainer(model, train, parallel, Mesh.build(parallel, device).through_shared_memory(), dtype)
    trainer.optimizer.load(RandomWeights(model, 0))
    return lambda number, tokens: trainer.step(number, tokens).loss


def _stepper(backward, kinds, train, device):
    """`kinds` are lists of parameters that torch's fused kernels can take together."""
    groups = [
        {"params": chosen, "weight_decay": train.weight_decay * matrices}
        for kind in kinds
        for matrices in (True, False)
        if (chosen := [each for each in kind if (each.ndim > 1) == matrices])
    ]
    optimizer = torch.optim.AdamW(groups, train.lr, train.betas, fused=True)

    def whole(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    def step(_number, tokens):
        batches = torch.from_numpy(tokens).to(device).split(train.micro_batch)
        loss = sum(backward(ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), 1 / len(batches)) for ids in batches)
        norms = [nn.utils.get_total_norm([each.grad for each in kind], foreach=True) for kind in kinds]
        norm = torch.stack([whole(each) for each in norms]).norm()
        for kind in kinds:
            gradients = [each.grad.to_local() if hasattr(each, "to_local") else each.grad for each in kind]
            torch._foreach_mul_(gradients, (train.grad_clip / (norm + 1e-6)).clamp(max=1))
        optimizer.step()
        optimizer.zero_grad()
        return whole(loss).item()

    return step


def _autocast(device, dtype):
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def transformers(model, train, _parallel, device, dtype):
    from transformers import AutoConfig, AutoModelForCausalLM

    from lakemill_training.models.huggingface.config import to_config
    from lakemill_training.models.huggingface.export import assemble
    from lakemill_training.models.huggingface.names import stored_tensors

    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**to_config(model)), attn_implementation="sdpa")
    weights = RandomWeights(model, 0)
    for name, stored in stored_tensors(model).items():
        peer.get_parameter(name).detach().copy_(torch.from_numpy(assemble(weights, stored)))
    compiled = torch.compile(peer.to(device).train())

    def backward(inputs, targets, scale):
        with _autocast(device, dtype):
            loss = compiled(inputs, labels=targets, shift_labels=targets, use_cache=False).loss * scale
        loss.backward()
        return loss.detach()

    return _stepper(backward, [list(peer.parameters())], train, device)


class _Block(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.head_dim, width = model.head_dim, model.hidden
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.ModuleDict({name: nn.Linear(width, width) for name in ("query", "key", "value", "out")})
        self.ffn = nn.ModuleDict({"up": nn.Linear(width, model.ffn_hidden), "down": nn.Linear(model.ffn_hidden, width)})

    def forward(self, x):
        y = self.attention_norm(x)
        heads = (self.attention[name](y).unflatten(2, (-1, self.head_dim)) for name in ("query", "key", "value"))
        mixed = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in heads), is_causal=True)
        x = x + self.attention.out(mixed.transpose(1, 2).flatten(2))
        return x + self.ffn.down(F.gelu(self.ffn.up(self.ffn_norm(x)), approximate="tanh"))


class _Gpt2(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.embedding = nn.Embedding(model.vocab, model.hidden)
        self.positions = nn.Embedding(model.positions, model.hidden)
        self.blocks = nn.Sequential(*(_Block(model) for _ in range(model.layers)))
        self.norm = nn.LayerNorm(model.hidden)
        weights = RandomWeights(model, 0)
        self.load_state_dict({name: weights.read(name, Box.whole(shape)) for name, shape in model.shapes().items()})
        self.head = nn.Linear(model.hidden, model.vocab, bias=False)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embedding(ids) + self.positions.weight)))


def dtensor(model, train, parallel, device, dtype):
    """The plan of torch's tensor-parallel tutorial, with the three attention projections sharing one all-reduce."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    shared = {"desired_output_layouts": Replicate(), "output_layouts": Replicate(), "use_local_output": False}
    plan = {f"blocks.*.attention.{name}": tp.ColwiseParallel() for name in ("query", "key", "value")} | {
        "embedding": tp.RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.attention_norm": tp.PrepareModuleOutput(**shared),
        "blocks.*.attention.out": tp.RowwiseParallel(),
        "blocks.*.ffn.up": tp.ColwiseParallel(),
        "blocks.*.ffn.down": tp.RowwiseParallel(),
        "head": tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    peer = tp.parallelize_module(_Gpt2(model).to(device), init_device_mesh(device.type, (parallel.tensor,)), plan)
    peer.head.weight = peer.embedding.weight

    def backward(inputs, targets, scale):
        with tp.loss_parallel():
            with _autocast(device, dtype):
                loss = F.cross_entropy(peer(inputs).flatten(0, 1), targets.flatten()) * scale
            loss.backward()
        return loss.detach()

    kinds = [[each for each in peer.parameters() if isinstance(each, DTensor) == split] for split in (True, False)]
    return _stepper(backward, kinds, train, device)
