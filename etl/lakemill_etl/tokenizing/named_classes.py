"""Following `transformers` where it does not follow tokenizer.json.

For a class such as GPT2Tokenizer, it keeps the vocabulary and builds the rest anew. SmolLM2's then no longer splits
digits off. Models are scored and served through `transformers`, so the shards must hold what it would give.
"""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from lakemill_etl.tokenizing.encoders import PROBE
from lakemill_etl.tokenizing.folder import MODEL, PLAIN_CLASS

_FOLLOW_THE_FILE = (PLAIN_CLASS, "TokenizersBackend")
_PROBES = [PROBE, "Hello, world", " a\n\n1.  2024-01-31 x1 (b)_c", "#include <a.h>\n\tif (x) {\n\t\treturn 10;\n\t}\n"]


def as_transformers_loads(tokenizer: Tokenizer, file: Path, settings: dict[str, Any]) -> Tokenizer | None:
    """Load the tokenizer as `transformers` does, unless that is plainly the same. None if it cannot."""
    companions = [each for each in file.parent.glob("*.json") if each.name in ("config.json", "tokenizer_config.json")]
    if settings.get("tokenizer_class") in _FOLLOW_THE_FILE or not companions:
        return tokenizer
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would say that torch is missing
    from transformers import AutoTokenizer

    with TemporaryDirectory(prefix="lakemill-") as scratch:
        for source, name in [(file, MODEL), *((each, each.name) for each in companions)]:
            shutil.copyfile(source, Path(scratch, name))
        try:
            loaded: Any = AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
            theirs = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        except Exception:  # an unknown class, or custom code
            return None
    for each in (tokenizer, theirs):
        each.no_padding()
        each.no_truncation()
    return tokenizer if all(tokenizer.encode(text).ids == theirs.encode(text).ids for text in _PROBES) else theirs
