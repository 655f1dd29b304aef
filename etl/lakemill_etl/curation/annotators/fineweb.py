"""FineWeb's rules (Penedo et al., 2024): C4's remove lines, and the document is judged by the lines that stay.

As in FineWeb, C4's rule that every line must end in punctuation is left out. Words are what lies between spaces.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakemill_etl.curation.annotators.annotator import Columns
from lakemill_etl.curation.cuts import cuts_of
from lakemill_etl.curation.text.lines import Lines

_FEWEST_WORDS, _LONGEST_WORD, _SHORT_LINE = 3, 1000, 30
_CITATION = r"\[(?:[0-9]*|edit|citation needed)\]"
_POLICY = "terms of use|(?:privacy|cookie) policy|use(?:s| of)? cookies"
_STOPS, _WIDE_STOPS = ".!?‼‽⁇⁈⁉։؟۔।॥။።፧។៕", "。！？．｡"
# A stop with any closing marks, before more text. Scripts with wide stops put no space after them.
SENTENCE_BREAK = rf"""[{_STOPS}]["')”’»\]]*\s+\S|[{_WIDE_STOPS}][^{_WIDE_STOPS}」』”]"""


def measures(texts: pa.Array) -> Columns:
    """Give each document its `cuts`, and its measures under the names of their limits."""
    lines, count = Lines.of(texts), len(texts)
    stored, documents = lines.strings(), lines.documents
    written = pc.utf8_trim_whitespace(stored)  # also of spaces beyond ASCII
    cited = _matching(written, _CITATION)
    cleaned = pc.replace_substring_regex(written, _CITATION, "") if cited.any() else written

    read = _word_counts(written) >= _FEWEST_WORDS
    for line in np.flatnonzero(pc.utf8_length(written).to_numpy() > _LONGEST_WORD):
        read[line] &= max(map(len, written[line].as_py().split())) <= _LONGEST_WORD
    unscripted = read & ~_matching(cleaned, "(?i)javascript")
    stays = unscripted & ~_matching(cleaned, f"(?i){_POLICY}")

    def total(values: np.ndarray, where: np.ndarray = stays) -> np.ndarray:
        return np.bincount(documents, values * where, count)

    lengths, kept = pc.utf8_length(cleaned).to_numpy(), total(stays)
    sentences = pc.count_substring_regex(cleaned, SENTENCE_BREAK).to_numpy() + 1
    punctuated = _matching(cleaned, f"[{_STOPS}{_WIDE_STOPS}]$")
    return {
        "max_lorem_ipsum": total(_matching(cleaned, "(?i)lorem ipsum"), read),
        "max_curly_brackets": total(_matching(cleaned, r"\{"), unscripted),
        "min_sentences": total(sentences),
        "min_punctuated_lines": total(punctuated) / np.maximum(kept, 1),
        "max_short_lines": total(lengths <= _SHORT_LINE) / np.maximum(kept, 1),
        "max_duplicate_line_characters": total(lengths * _repeats(cleaned, documents)) / np.maximum(total(lengths), 1),
        "max_newline_ratio": np.maximum(kept - 1, 0) / np.maximum(total(_word_counts(cleaned)), 1),
        "cuts": _cuts(lines, stored, stays, cited),
    }


def _matching(lines: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(lines, pattern).to_numpy(zero_copy_only=False)


def _word_counts(lines: pa.Array) -> np.ndarray:
    return pc.list_value_length(pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))).to_numpy()


def _repeats(lines: pa.Array, documents: np.ndarray) -> np.ndarray:
    """Whether each line equals an earlier one of its document."""
    _, firsts = np.unique(documents * len(lines) + lines.dictionary_encode().indices.to_numpy(), return_index=True)
    repeats = np.ones(len(lines), bool)
    repeats[firsts] = False
    return repeats


def _cuts(lines: Lines, stored: pa.Array, stays: np.ndarray, cited: np.ndarray) -> pa.Array:
    """Cut the lines that go, and the citation marks of those that stay."""
    marks = [
        (line, lines.starts[line] + mark.start(), lines.starts[line] + mark.end())
        for line in np.flatnonzero(stays & cited)
        for mark in re.finditer(_CITATION.encode(), stored[line].as_buffer().to_pybytes())
    ]
    whole = np.column_stack([np.arange(len(stays)), lines.starts, lines.ends])[~stays]
    numbers, starts, ends = np.concatenate([whole, np.array(marks, np.int64).reshape(-1, 3)]).T
    documents = lines.documents[numbers]
    return cuts_of(len(lines.bounds) - 1, documents, starts - lines.bounds[documents], ends - lines.bounds[documents])
