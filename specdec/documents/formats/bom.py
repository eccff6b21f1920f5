"""Write a file whose readers take it for the system's code page, unless it starts with a BOM."""

import logging

logger = logging.getLogger(__name__)


def encode_with_bom(source: str, output: str, encoding: str, unicode: str = "utf-8") -> bytes:
    """The output keeps the source's encoding if possible, or else is `unicode` with a BOM."""
    # Only a source with other characters than ASCII shows that its readers expect UTF-8.
    if encoding != "utf-8" or not source.isascii() or output.isascii():
        try:
            return output.encode(encoding)
        except UnicodeEncodeError as error:
            lacking = error.object[error.start]
            logger.warning(
                "%s has no %r, so the output is in %s", encoding, lacking, unicode.upper()
            )
    return f"\ufeff{output}".encode(unicode)
