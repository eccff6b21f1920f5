"""A file of any format: from its name and bytes to its text, and from a translation to bytes."""

import logging
from dataclasses import dataclass

from specdec.documents.formats import NoFormat, format_named
from specdec.documents.formats.names import format_of
from specdec.errors import SpecDecError, prefixing_errors
from specdec.io.reading import MAX_DOCUMENT_BYTES, LineReader, decoded

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DocumentFile:
    # For messages.
    name: str
    format: str
    data: bytes
    # What the format parses. For an Office file, it is the XML of the parts that hold text.
    text: str
    encoding: str

    @classmethod
    def of(
        cls,
        name: str,
        data: bytes,
        format: str | None = None,
        encoding: str | None = None,
        source_lang: str | None = None,
    ) -> "DocumentFile":
        """Without `format`, the name gives it. Raises NoFormat if none reads such a file."""
        own = format_named(chosen := format or format_of(name, source_lang))
        if own.container:
            if encoding:
                raise SpecDecError(f"{name} names its own encoding, so it takes no --encoding")
            with prefixing_errors(name):
                return cls(name, chosen, data, own.container.unpack(data), "utf-8")
        text, encoding = decoded(name, data, encoding, own.declared_encoding)
        if not format and (reason := own.mismatch(name, text)):
            raise NoFormat(f"{name}: {reason}")
        return cls(name, chosen, data, text, encoding)

    @classmethod
    def read(
        cls, reader: LineReader, format: str | None = None, source_lang: str | None = None
    ) -> "DocumentFile":
        """As `of`, but a file whose name gives no format is not read."""
        container = format_named(format or format_of(reader.name, source_lang)).container
        data = reader.whole(container.most_bytes if container else MAX_DOCUMENT_BYTES)
        return cls.of(reader.name, data, format, reader.encoding, source_lang)

    def encoded(self, output: str) -> bytes:
        """The translated file, from the text of its translation."""
        own = format_named(self.format)
        if own.container:
            return own.container.pack(self.data, output)
        try:
            return own.encode(self.text, output, self.encoding)
        except UnicodeEncodeError as error:
            lacking = error.object[error.start]
            logger.warning("%s has no %r, so the output is in UTF-8", self.encoding, lacking)
            return output.encode()
