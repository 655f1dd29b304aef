"""How a step cuts its largest tensors. Plain arithmetic, so that memory can be estimated without torch."""

# The elements of one chunk of the loss. 16-bit types run on GPUs, which need long products to stay busy.
LOGITS = 1 << 25
HALF_PRECISION_LOGITS = 1 << 28
_TOKENS = 512  # of one chunk in fp32: a CPU is no faster on more
# The elements of one piece of a gathered sequence, under sequence parallelism.
GATHERED = 1 << 29


def _even_run(count: int, longest: int) -> int:
    """The length of the fewest runs of at most `longest` that cover `count`, as alike as they can be."""
    return -(-count // -(-count // max(longest, 1)))


def logit_rows(tokens: int, ids: int, hidden: int, itemsize: int) -> int:
    """The tokens of one chunk of the loss, for `ids` logits a token."""
    width = max(ids, hidden)
    return _even_run(tokens, HALF_PRECISION_LOGITS // width if itemsize == 2 else min(LOGITS // width, _TOKENS))


def gathered_rows(rows: int, width: int, ranks: int) -> int:
    """How many of its `rows` each rank puts into one piece of a gathered sequence."""
    return _even_run(rows, GATHERED // (width * ranks))
