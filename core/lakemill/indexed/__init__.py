"""Token shards in the `.bin`/`.idx` format of Megatron-LM and fairseq, and the order in which training reads them."""

from lakemill.indexed.reader import IndexedDataset
from lakemill.indexed.writer import IndexedDatasetWriter

__all__ = ["IndexedDataset", "IndexedDatasetWriter"]
