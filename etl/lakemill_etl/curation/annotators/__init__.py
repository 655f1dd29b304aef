"""What curation learns from one document's text: the filters' verdicts, its language and its overlap with test sets."""
