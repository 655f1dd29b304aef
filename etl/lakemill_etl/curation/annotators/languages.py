"""The language filter, by CLD2."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc
import pycld2

from lakemill.errors import UsageError

_SAMPLE_CHARACTERS = 10_000
_UNKNOWN = "un"
_MODERN = {"iw": "he", "jw": "jv", "zh-Hant": "zh"}


def check_codes(codes: Collection[str]) -> None:
    known = {_MODERN.get(code, code) for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    if unknown := sorted(set(codes) - known):
        raise UsageError(
            f'curate.languages holds "{unknown[0]}", which the detector does not know. '
            f"Use any of: {', '.join(sorted(code for code in known if '-' not in code))}."
        )


def languages_of(texts: pa.Array) -> list[str | None]:
    """Give each text its language's code, or None if that cannot be told."""
    samples = pc.utf8_slice_codeunits(texts, 0, _SAMPLE_CHARACTERS)
    samples = pc.replace_substring_regex(samples, r"[^\pL\pM\pN\pP ]+", " ")  # CLD2 refuses control characters
    found = (pycld2.detect(sample, isPlainText=True)[2][0][1] for sample in samples.to_pylist())
    return [None if code == _UNKNOWN else _MODERN.get(code, code) for code in found]
