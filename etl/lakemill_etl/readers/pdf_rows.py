"""Reading a PDF's text layer as one document, with PDFium."""

from collections.abc import Iterator

import pypdfium2 as pdfium
from pypdfium2.raw import FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY, FPDF_PAGEOBJ_IMAGE

from lakemill_etl.readers.compression import parsing
from lakemill_etl.readers.fields import from_text
from lakemill_etl.readers.inputs import InputFile
from lakemill_etl.readers.office import encrypted
from lakemill_etl.readers.rows import WHOLE_FILE, ParsedRow, Reject, too_large
from lakemill_etl.readers.text_rows import with_line_feeds

_BROKEN_WORD = "\ufffe"  # PDFium puts it for a hyphen at the end of a line


def read(file: InputFile) -> Iterator[ParsedRow]:
    with file.seekable() as stream, parsing("PDF"):
        try:
            document = pdfium.PdfDocument(stream)
        except pdfium.PdfiumError as error:
            if error.err_code in (FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY):
                raise encrypted() from None
            raise
        yield _row(document, file)


def _row(document: pdfium.PdfDocument, file: InputFile) -> ParsedRow:
    texts, size, scanned = [], 0, 0
    for page in document:
        text = with_line_feeds(page.get_textpage().get_text_range()).replace(_BROKEN_WORD, "").strip()
        size += len(text)
        if size > file.options.max_document_bytes:
            return too_large(WHOLE_FILE, file.options)
        if text:
            texts.append(text)
        elif next(page.get_objects([FPDF_PAGEOBJ_IMAGE]), None) is not None:
            scanned += 1
        page.close()
    if not texts:
        return Reject(WHOLE_FILE, "scanned", "no page has text, as in a scan; add it with an OCR tool such as OCRmyPDF")
    if scanned:
        file.remarks.skipped.append(f"{scanned:,} page{'s' * (scanned > 1)} with images and no text")
    return from_text(WHOLE_FILE, "\n\n".join(texts), {}, file.options)
