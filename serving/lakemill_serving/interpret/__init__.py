"""Looking inside a model: one function for each `lakemill inspect` command. The modules below are internal.

Each takes first a REF (with `config=` for an alias or a version) or a loaded `(model, tokenizer)` pair. Each returns
a frozen record of numbers with `to_dict()` and `to_html()`.
"""

from lakemill_serving.interpret.circuit import ioi
from lakemill_serving.interpret.consistency import ccs
from lakemill_serving.interpret.contributions import attribution
from lakemill_serving.interpret.detection import heads
from lakemill_serving.interpret.patching import patch
from lakemill_serving.interpret.patterns import attention
from lakemill_serving.interpret.swaps import swap_graph

__all__ = ["attention", "attribution", "ccs", "heads", "ioi", "patch", "swap_graph"]
