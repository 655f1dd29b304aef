"""Making files in the formats that ingestion reads, and previewing them."""

import gzip
import io
import tarfile
import zipfile

import docx
import xlsxwriter

from lakemill.storage import locate
from lakemill_etl.readers.rows import ReadOptions
from lakemill_etl.report.inspection import preview


def previewed(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(preview(locate(folder / name), ReadOptions(**options)))


def fates(rows):
    return [row.get("text", row.get("reason")) for row in rows]


def saved(write):
    output = io.BytesIO()
    write(output)
    return output.getvalue()


def pdf(*pages, encrypted=False):
    """Each page is a line of text, or None for an image."""
    image = "q 99 0 0 99 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    objects.append("<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>")
    for text in pages:
        content = image if text is None else f"BT /F 9 Tf 20 700 Td ({text}) Tj ET"
        parts = f"/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects) + 2} 0 R"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]{parts}>>")
        objects.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]" * encrypted
    return (
        f"{body}{table}trailer\n<</Size {len(objects) + 1}/Root 1 0 R{lock}>>\nstartxref\n{len(body)}\n%%EOF".encode()
    )


def word(*paragraphs):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    return saved(document.save)


def workbook(**sheets):
    def write(output):
        with xlsxwriter.Workbook(output, {"in_memory": True, "default_date_format": "yyyy-mm-dd"}) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 0, row)

    return saved(write)


def warc_record(kind, url, block, content_type="application/http; msgtype=response", date="2024-05-18T01:58:10Z"):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: {date}\r\n"
    return f"{head}Content-Type: {content_type}\r\nContent-Length: {len(block)}\r\n\r\n".encode() + block + b"\r\n\r\n"


def web_page(url, body, *headers, status="200 OK", **record):
    lines = [f"HTTP/1.1 {status}", *(headers or ["Content-Type: text/html"])]
    return warc_record("response", url, "\r\n".join([*lines, "", ""]).encode() + body, **record)


def warc(*records):
    return b"".join(map(gzip.compress, records))


def zipped(files, method=zipfile.ZIP_DEFLATED):
    def write(output):
        with zipfile.ZipFile(
            output, "w", method, compresslevel=1 if method == zipfile.ZIP_DEFLATED else None
        ) as archive:
            for name, content in files.items():
                archive.writestr(name, content)

    return saved(write)


def tarred(files, mode="w"):
    def write(output):
        with tarfile.open(fileobj=output, mode=mode) as archive:
            for name, content in files.items():
                data = content.encode() if isinstance(content, str) else content
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))

    return saved(write)
