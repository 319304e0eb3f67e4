"""PDF, DOCX and Parquet, each through a library that is an extra."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nanogpt_gpu.data.readers.archives import open_zip
from nanogpt_gpu.data.readers.files import File, NoTextError
from nanogpt_gpu.errors import UserError

GLYPHS_WITHOUT_TEXT = re.compile("[\0\ud800-\udfff]")
LIGATURES = str.maketrans({"\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl", "\ufb03": "ffi", "\ufb04": "ffl"})
ROWS_AT_ONCE = 128


def pdf_text(file: File) -> Iterator[str]:
    has_text = False
    with _library(file, "pypdf"):
        from pypdf import PdfReader

        # Without a handler, its remarks on each flaw that it mends would go to the console.
        if not (log := logging.getLogger("pypdf")).handlers:
            log.addHandler(logging.NullHandler())
        for page in PdfReader(file.stream).pages:
            text = GLYPHS_WITHOUT_TEXT.sub("", page.extract_text()).translate(LIGATURES)
            file.allowance.spend(len(text))
            if text.strip():
                has_text = True
                yield "\n".join(text.rstrip().splitlines()) + "\n"
    if not has_text:
        raise NoTextError(f"{file.name} holds no text, only pictures perhaps. If it is a scan, run OCR on it first.")


def docx_text(file: File) -> Iterator[str]:
    """The paragraphs of the body, tables and text boxes, a line each, with tracked changes accepted."""
    open_zip(file).close()
    with _library(file, "python-docx"):
        from docx import Document

        for paragraph in Document(file.stream).element.body.xpath(".//w:p[not(ancestor::*[local-name()='Fallback'])]"):
            runs = paragraph.xpath("./w:r | ./*[not(self::w:del or self::w:moveFrom or self::w:r)]//w:r")
            yield "".join(run.text for run in runs) + "\n"


def parquet_records(file: File) -> Iterator[dict[str, Any]]:
    with _library(file, "pyarrow"):
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(file.stream)
        groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
        file.allowance.spend(claimed := sum(group.total_byte_size for group in groups))
        # Pictures and sound are bytes, and may be most of the file.
        columns = [column.name for column in table.schema_arrow if "binary" not in str(column.type)]
        for batch in table.iter_batches(ROWS_AT_ONCE, columns=columns):
            file.allowance.spend(max(0, batch.nbytes - claimed))  # a value that is repeated is stored once
            claimed = max(0, claimed - batch.nbytes)
            yield from batch.to_pylist()


@contextmanager
def _library(file: File, package: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise UserError(f"Reading {file.name} needs a library: `pip install {package}`.") from None
    except UserError:
        raise
    except Exception as error:  # on a damaged file these libraries raise anything
        raise UserError(
            f"{file.name} is damaged, has a password, or is not what its name says ({str(error)[:200].strip()}). "
            "Save it again."
        ) from None
