"""One pipeline stage of a decoder-only transformer. Activations are [sequence, batch, hidden]."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lakemill_training.models.architecture import Architecture
from lakemill_training.models.attention import HeadNorm, rotation
from lakemill_training.models.blocks import Block, make_norm
from lakemill_training.models.documents import DocumentBounds, upload
from lakemill_training.parallel.boxes import Box
from lakemill_training.parallel.collectives import reduce_from
from lakemill_training.parallel.layers import SplitLayer, VocabParallelEmbedding
from lakemill_training.parallel.layout import stage_layers
from lakemill_training.parallel.loss import OutputLoss
from lakemill_training.parallel.mesh import Mesh
from lakemill_training.parallel.placement import Placement
from lakemill_training.parallel.projection import project
from lakemill_training.parallel.randomness import RandomTracker


class Transformer(nn.Module):
    """This rank's part of the model. Its parameters have the names of `Architecture.shapes` on every layout."""

    def __init__(
        self,
        model: Architecture,
        mesh: Mesh,
        *,
        sequence: bool,
        dropout: float,
        recompute: bool,
        dtype: torch.dtype,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__()
        self.architecture, self._mesh, self._sequence, self._dropout = model, mesh, sequence, dropout
        tensor = mesh.tensor
        options: dict[str, Any] = {
            "world": tensor.size,
            "rank": tensor.rank,
            "group": tensor.handle,
            "sequence": sequence,
            "dtype": dtype,
        }
        if mesh.is_first_stage or (mesh.is_last_stage and model.tied):
            self.embedding = VocabParallelEmbedding(model.vocab, model.hidden, **options)
        if mesh.is_first_stage and model.traits.learned_positions:
            self.positions = VocabParallelEmbedding(model.positions, model.hidden, **options)
        layers = stage_layers(model.layers, mesh.pipeline.size, mesh.pipeline.rank)
        self.blocks = nn.ModuleDict({str(layer): Block(model, mesh, layer, recompute, **options) for layer in layers})
        if mesh.is_last_stage:
            self.norm = make_norm(model, dtype)
            if not model.tied:
                self.head = VocabParallelEmbedding(model.vocab, model.hidden, **options)
            self._loss = OutputLoss(model.vocab, self._output_layer.first, tensor, sequence, z_loss=z_loss)
        for layer in self.modules():
            if isinstance(layer, SplitLayer):
                layer.group = tensor  # with its shared memory, for which the public layers have no argument

    @property
    def _output_layer(self) -> VocabParallelEmbedding:
        return self.embedding if self.architecture.tied else self.head

    def fuse(self, *, masked: bool = False) -> None:
        """Compile by block. All blocks share one graph, so depth adds no time.

        Attention that is `masked` by document has other shapes in each micro-batch, and stays outside.
        """
        mesh, compiled = self._mesh, partial(torch.compile, dynamic=False)
        for block in self.blocks.values():
            assert isinstance(block, Block)
            block.fuse(compiled, whole=mesh.tensor.size == mesh.context.size == 1 and not masked)
        if mesh.is_last_stage and mesh.device.type == "cuda":
            self._loss = replace(self._loss, exponentiate=compiled(self._loss.exponentiate))

    def placements(self) -> list[Placement]:
        boxes = {
            f"{path}.{name}": box
            for path, module in self.named_modules()
            if isinstance(module, SplitLayer)
            for name, box in module.boxes.items()
        }
        by_head = {f"{path}.weight" for path, module in self.named_modules() if isinstance(module, HeadNorm)}
        shapes = self.architecture.shapes()
        return [
            Placement(
                name,
                shapes[name],
                boxes.get(name, Box.whole(parameter.shape)),
                split=name in boxes,
                partial=name in by_head or (self._sequence and name not in boxes),
                tied=self.architecture.tied and name == "embedding.weight",
            )
            for name, parameter in self.named_parameters()
        ]

    def forward(
        self, x: Tensor, targets: Tensor | None = None, keys: Tensor | None = None, positions: Tensor | None = None
    ) -> Any:
        """Run this stage's layers on one micro-batch.

        The first stage takes ids, [batch, sequence / context], and the others the previous stage's activations.

        The last stage gives the summed loss, [1], and each sample's, [batch], of which only the first has a gradient.
        Without targets, it gives its part of the logits. Dropout needs the samples' `keys`.

        `positions`, [batch, whole sequence] and on the host, begin at 0 in each document. Attention stays within it.
        """
        mesh, model = self._mesh, self.architecture
        pieces, piece = (mesh.tensor.size, mesh.tensor.rank) if self._sequence else (1, 0)
        length = x.shape[1] if mesh.is_first_stage else x.shape[0] * pieces
        first = mesh.context.rank * length
        if positions is None:
            bounds, positions = None, torch.arange(first, first + length, device=x.device).unsqueeze(1)
        else:
            bounds = DocumentBounds.of(positions, x.device)
            positions = upload(positions[:, first : first + length].T.contiguous(), x.device)
        random = RandomTracker(self._dropout if self.training else 0.0, keys, first + piece * length // pieces)

        if mesh.is_first_stage:
            x = self.embedding.partial(x.T.contiguous())
            if model.traits.learned_positions:
                x += self.positions.partial(positions)
            x = random.dropout(reduce_from(x, mesh.tensor, sequence=self._sequence), site=0)
        rotary = None if model.traits.learned_positions else rotation(model, positions, x.dtype)
        for block in self.blocks.values():
            x = block(x, rotary, random, bounds)
        if not mesh.is_last_stage:
            return x

        x, weight = self.norm(x), self._output_layer.weight
        if targets is None:
            return project(x, [(weight, None)], mesh.tensor, sequence=self._sequence)[0].transpose(0, 1)
        total, losses = self._loss(x, weight, targets.T)
        return total, losses.sum(0)
