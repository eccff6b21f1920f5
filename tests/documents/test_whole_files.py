"""The properties of `test_formats.py`, for Office files and catalogs, from bytes to bytes."""

import random
import re
from collections import Counter

import catalog_tools
import office_tools
import pytest
from document_tools import PROTECTED, hostile, translated_file
from icu4py.messageformat import MessageFormat

from specdec.documents.formats import Context, parse
from specdec.documents.segments import Field, assemble, segments_of

MAKERS = catalog_tools.MAKERS | office_tools.MAKERS
READERS = catalog_tools.READERS | office_tools.READERS
SEEDS = 12
MARKUP = re.compile(r"⟦[^⟧]*⟧|\{\{ ?\w+ ?\}\}|\{\w+\}|\$t\(.*?\)|%\d\$[sd]")
TAG = re.compile(r"</?b>")
PROSE = re.compile(r"\b(walk|green|river|seven)\b")


def random_files(format):
    for seed in range(SEEDS // 3 if format in ("pptx", "xlsx") else SEEDS):
        rng = random.Random(seed)
        yield rng, (data := MAKERS[format](rng)), READERS[format](data)


def markup(value):
    if not isinstance(value, str):
        return value
    # `%` before an s may be the model's own.
    return Counter(MARKUP.findall(value)), [value.count(own) for own in PROTECTED if own != "%s"]


@pytest.mark.parametrize("format", MAKERS)
def test_a_model_that_copies_changes_no_text(format):
    for _, data, source in random_files(format):
        output = translated_file(data, str, format).data
        assert READERS[format](output) == source
        assert output == data or format in ("xliff", *office_tools.MAKERS)


@pytest.mark.parametrize("format", MAKERS)
def test_a_hostile_model_changes_no_key_and_no_markup(format):
    changed = total = 0
    for rng, data, source in random_files(format):
        output = READERS[format](translated_file(data, hostile(rng), format).data)
        assert list(output) == list(source)
        for key, value in output.items():
            assert markup(value) == markup(source[key]), key
            if format == "json":  # in the others a tag is an element, or is plain text
                assert len(TAG.findall(str(value))) == len(TAG.findall(str(source[key]))), key
            if format == "arb":
                MessageFormat(value, "de")
        changed, total = changed + (output != source), total + 1
    assert changed > total / 4


@pytest.mark.parametrize("format", MAKERS)
def test_all_prose_is_translated(format):
    for _, data, source in random_files(format):
        result = translated_file(data, str.upper, format)
        assert "untranslated" not in result.warnings
        assert not PROSE.search(str(list(READERS[format](result.data).values()))), source


@pytest.mark.parametrize("format", MAKERS)
def test_an_output_can_be_read_again_for_an_update(format):
    for _, data, _ in random_files(format):
        text = translated_file(data, str.upper, format, target_lang="ro").text
        output = parse(text, format, Context("ro", is_output=True))
        assert assemble(output.pieces, {}) == text
        if format in catalog_tools.MAKERS:
            source = parse(data.decode(), format, Context("ro"))
            keys = [[p.key for p in d.pieces if isinstance(p, Field)] for d in (source, output)]
            assert keys[0] == keys[1]
            assert len(set(keys[0])) == len(keys[0])
        else:
            texts = {own: output.format.carried(own, own) for own in segments_of(output.pieces)}
            again = output.format.container.pack(data, assemble(output.pieces, texts))
            assert READERS[format](again) == READERS[format](
                output.format.container.pack(data, text)
            )
