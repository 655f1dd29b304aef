"""Estimating a rank's memory and traffic by arithmetic: rougher than tracing, but instant and without torch."""

import math

from lakemill_training.parallel import tiling
from lakemill_training.planner.workload import Footprint, Workload

_MASTER = 4  # bytes of a master weight, a moment or a gradient's sum


class _RankSizes:
    """Sizes on one rank. Weights are counted in elements, and activations in bytes for one micro-batch."""

    def __init__(self, work: Workload, stage: int) -> None:
        model, parallel, tensor = work.model, work.parallel, work.parallel.tensor
        self.work, self.stage, self.layers = work, stage, len(work.layers(stage))
        self.traits, self.first, self.last = model.traits, stage == 0, stage == parallel.pipeline - 1
        self.replicas = parallel.data * parallel.context
        self.sharded = parallel.zero >= 2 and self.replicas > 1
        self.pieces = tensor if parallel.sequence else 1

        inner, kv = (heads * model.head_dim / tensor for heads in (model.heads, model.kv_heads))
        ffn = model.ffn_hidden / tensor
        shapes = model.block_shapes().values()
        self.matrices = sum(math.prod(shape) for shape in shapes if len(shape) == 2) / tensor  # of one block
        self.block = self.matrices + sum(shape[0] for shape in shapes if len(shape) == 1)
        self.table = model.vocab * model.hidden / tensor
        self.positions = model.positions * model.hidden / tensor * (self.first and self.traits.learned_positions)
        self.outer = self.table * (self.first or self.last if model.tied else self.first + self.last) + self.positions
        self.weights = self.outer + self.layers * self.block

        self.tokens = work.train.micro_batch * work.train.seq_len // parallel.context
        self.whole = self.tokens * work.itemsize * model.hidden  # the residual stream
        self.stream = self.whole / self.pieces  # this rank's part of it
        held = self.tokens // self.pieces
        self.piece = tiling.gathered_rows(held, model.hidden, self.pieces) / held  # as a share of the sequence
        self.inner, self.kv, self.ffn = (self.tokens * work.itemsize * width for width in (inner, kv, ffn))

    def state(self) -> tuple[float, float, float]:
        work, weights = self.work, self.weights
        moments = 2 - (work.train.optimizer == "muon") * self.layers * self.matrices / weights  # Muon keeps one
        if self.sharded:
            share = _MASTER * weights / self.replicas
            return share, share, moments * share
        owners = self.replicas if work.parallel.zero == 1 else 1
        copies = moments + (owners > 1 or work.itemsize < _MASTER)
        return work.itemsize * weights, _MASTER * weights, _MASTER * copies * weights / owners

    def _saved_by_block(self) -> float:
        # RMSNorm keeps two fp32 copies, where LayerNorm keeps its input. Dropout keeps a byte an element.
        norm = 2 if self.traits.norm == "layer" else 1 + 2 * _MASTER / self.work.itemsize
        masks = bool(self.work.train.dropout) / self.work.itemsize
        attention = (2 + (self.work.parallel.context > 1 or self.work.masked)) * self.inner + 2 * self.kv
        attention += self.traits.qk_norm * (self.inner + self.kv) * 2 * _MASTER / self.work.itemsize
        return 2 * (norm + masks) * self.stream + attention + (4 if self.traits.gated else 2) * self.ffn

    def _scratch_of_block(self) -> float:
        gathered = self.pieces > 1 and 2 * self.whole * self.piece
        return self.stream + max(self.stream, gathered, 2 * self.ffn if self.traits.gated else self.ffn)

    def _scratch_of_loss(self) -> float:
        model, tensor, size = self.work.model, self.work.parallel.tensor, self.work.itemsize
        rows = tiling.logit_rows(self.tokens, model.vocab // tensor, model.hidden, size)
        logits, half = rows * model.vocab / tensor, size < _MASTER
        layer_norm = self.traits.norm == "layer"
        chunks = 3 * self.whole * rows / self.tokens
        if not half:
            return (3 if layer_norm else 4) * self.stream + size * (logits + self.table) + chunks
        sums = self.table * (size + _MASTER * (rows < self.tokens))
        return (3 if layer_norm else 6) * self.stream + size * logits + sums + max(_MASTER * logits, chunks)

    def _gathered_weights(self) -> float:
        """What `fully_shard` holds beyond its shards. Under a pipeline, that is all weights and their gradients."""
        size = self.work.itemsize
        if not self.sharded:
            return 0
        if self.work.parallel.pipeline > 1:
            return (size + _MASTER * (1 - 1 / self.replicas)) * self.weights
        return size * (self.weights if self.work.parallel.zero == 2 else self.outer + 2 * self.block)

    def activations(self) -> float:
        work, parallel, block = self.work, self.work.parallel, self._saved_by_block()
        kept = self.layers * (self.stream if work.train.recompute else block)
        gradient = self.last * work.itemsize * self.table  # the output layer's, which the loss has already found
        scratch = self._scratch_of_block() + block * work.train.recompute + gradient
        scratch = max(scratch, self.last * self._scratch_of_loss())
        alive, buffers = 1, 0.0
        if parallel.pipeline > 1:
            one_by_one = parallel.schedule == "1f1b" and work.micro_batches >= parallel.pipeline
            alive = parallel.pipeline - self.stage if one_by_one else work.micro_batches
            buffers = work.micro_batches * self.stream * ((not self.first) + (not self.last))
        # Once the activations are gone, the tables' gradients come, and with ZeRO 2 and 3 their reduction.
        tables = self.first * (work.itemsize * (2 * self.table + self.positions) + 2 * self.whole)
        tables += self.sharded * _MASTER * self.outer
        if self.sharded and work.micro_batches == parallel.pipeline == 1:
            scratch -= _MASTER * self.weights / self.replicas  # its gradients are made only as the activations go
        waiting = (alive - 1) * (kept + gradient + self.stream)
        return max(kept + scratch, tables) + waiting + buffers + self._gathered_weights()

    def sent(self) -> dict[str, float]:
        work, parallel = self.work, self.work.parallel
        count, again, size = work.micro_batches, work.train.recompute, work.itemsize
        # In passes around the ring: an all-reduce is two, and a gather or a scatter one.
        passes = self.layers * (8 + 2 * (self.pieces > 1) + again * (3 + (self.piece < 1) if self.pieces > 1 else 2))
        passes += 2 * (self.first + self.last)
        exchanged = self.layers * (2 + again) * 2 * (self.inner + self.kv)
        if not self.sharded:
            per_weight = _MASTER + (size if parallel.zero else _MASTER)
        elif parallel.pipeline > 1:
            per_weight = _MASTER + size * (parallel.zero - 1)
        else:
            per_weight = count * (_MASTER + size * (parallel.zero - 1))
        owners = self.replicas if parallel.zero else 1
        muon_pieces = (work.train.optimizer == "muon") * size * self.layers * self.matrices / self.replicas
        rejoined = (not parallel.zero) * muon_pieces * (self.replicas - 1)  # every replica needs all of Muon's result
        return {
            "tensor": count * passes * self.whole * (1 - 1 / parallel.tensor),
            "context": count * exchanged * (1 - 1 / parallel.context),
            "replicas": self.weights * per_weight * (1 - 1 / self.replicas) + rejoined,
            "pipeline": count * self.stream * ((not self.first) + (not self.last)),
            "embedding": _MASTER * self.table / owners * (work.model.tied and self.first != self.last),
            "muon": 2 * muon_pieces * (1 - 1 / (self.replicas * parallel.tensor)),  # to a whole matrix, and back
        }


def estimate(work: Workload, stage: int) -> Footprint:
    sizes = _RankSizes(work, stage)
    parameters, gradients, optimizer = map(int, sizes.state())
    sent = {group: int(size) for group, size in sizes.sent().items() if size}
    return Footprint(stage, parameters, gradients, optimizer, int(sizes.activations()), sent)


def estimated_peak(work: Workload) -> int:
    return max(estimate(work, stage).peak for stage in work.representative_stages())
