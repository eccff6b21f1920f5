"""Random catalogs in each format, and what parsers that are not ours read in them."""

import json
import re
from html import escape

from document_tools import sentences, some
from lxml import etree
from moz.l10n.formats.android import android_parse
from moz.l10n.formats.properties import properties_parse
from moz.l10n.formats.xliff import xliff_parse
from moz.l10n.model import SelectMessage

G = '<xliff:g id="who" example="Bo">{}</xliff:g>'
XLIFF = "urn:oasis:names:tc:xliff:document:"


def android(*resources):
    body = "".join(f"    {resource}\n" for resource in resources)
    return f'<resources xmlns:xliff="{XLIFF}1.2">\n{body}</resources>\n'


def xliff(*units, languages='source-language="en"'):
    body = "".join(f'<trans-unit id="u{n}"{unit}</trans-unit>\n' for n, unit in enumerate(units))
    file = f'<file original="app" {languages}><body>\n{body}</body></file>'
    return f'<xliff version="1.2" xmlns="{XLIFF}1.2">{file}</xliff>\n'


def xliff2(*segments):
    body = "".join(f'<unit id="u{n}">{each}</unit>\n' for n, each in enumerate(segments))
    return (
        f'<xliff version="2.0" xmlns="{XLIFF}2.0" srcLang="en"><file id="f">\n{body}</file></xliff>'
    )


def _json(rng):
    line = lambda: sentences(rng, [("<b>", "</b>")], ["{{ who }}", "$t(a.b)", '"old"'], ["\n"])  # noqa: E731
    entries = some(
        rng,
        lambda: {"title": line(), "steps": [line(), line()], "limit": 3},
        lambda: {"n_one": "{{count}} " + line(), "n_other": "{{count}} " + line()},
    )
    return json.dumps(dict(enumerate(entries)), indent=rng.choice([None, 2]), ensure_ascii=False)


def _arb(rng):
    line = lambda: sentences(rng).replace("%", "")  # noqa: E731
    choice = lambda: f"{{n, plural, one {{{line()}}} other {{{{n}} {line()}}}}}"  # noqa: E731
    catalog = {}
    for number, message in enumerate(some(rng, line, choice)):
        catalog |= {f"m{number}": message, f"@m{number}": {"description": "the house"}}
    return json.dumps(catalog, indent=2)


def _properties(rng):
    values = some(
        rng,
        lambda: sentences(rng, words=["caf\\u00e9"], gaps=[" \\\n    ", "\\n"]),
        lambda: "{0} isn''t here. " + sentences(rng),
    )
    lines = (
        f"# the house\nkey\\ {n}{rng.choice(['=', ' : ', ' '])}{v}" for n, v in enumerate(values)
    )
    return "\n".join(lines) + rng.choice(["", "\n"])


def _android(rng):
    def line():
        words = [G.format("%1$s"), r"it\'s", r"\"old\"", "&amp;", "%2$d"]
        return sentences(rng, [("<b>", "</b>")], words, [r"\n", "\n  "]).replace("%(n)d", "a")

    resources = some(
        rng,
        lambda: f'<!-- the house --><string name="?">{line()}</string>',
        lambda: f'<string name="?"><![CDATA[<u>The old</u> {sentences(rng)}]]></string>',
        lambda: '<string name="?" translatable="false">the house</string>',
        lambda: (
            f'<string-array name="?"><item>{line()}</item><item>@string/a</item></string-array>'
        ),
        lambda: (
            f'<plurals name="?"><item quantity="one">%d {(own := line())}</item>'
            f'<item quantity="other">%d {own}</item></plurals>'
        ),
    )
    return android(*(each.replace('"?"', f'"s{n}"') for n, each in enumerate(resources)))


def _xliff(rng):
    if rng.random() < 0.3:
        line = lambda: sentences(rng, [('<pc id="1">', "</pc>")], ['<ph id="2"/>', "&lt;"])  # noqa: E731
        return xliff2(*some(rng, lambda: f"<segment><source>{line()}</source></segment>"))
    pairs = [('<g id="1">', "</g>"), ('<x id="START_LINK"/>', '<x id="CLOSE_LINK"/>')]
    words = [f'<x id="A" equiv-text="{escape("{{ a < b }}")}"/>', '<ph id="3">&lt;img/></ph>']
    source = lambda: f"><source>{sentences(rng, pairs, words)}</source>"  # noqa: E731
    return xliff(*some(rng, source, lambda: f"{source()}<target/><note>the house</note>"))


def _flat(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, own in items for k, v in _flat(own, f"{path}/{key}").items()}


def _spelled(pattern):
    """With each element that the parser found in brackets."""

    def spelled(part):
        if isinstance(part, str):
            return part
        if source := part.attributes.get("source"):
            return source
        return f"⟦{getattr(part, 'name', None) or part.arg} {part.options.get('id', '')}⟧"

    return "".join(map(spelled, pattern))


def _entries(resource):
    found = {}
    for entry in resource.all_entries():
        key = "/".join([*entry.id, entry.comment])
        if isinstance(entry.value, SelectMessage):
            variants = entry.value.variants.items()
            found |= {key + getattr(k, "value", k): _spelled(own) for (k,), own in variants}
        else:
            found[key] = _spelled(entry.value.pattern)
    return found


def _read_xliff(data):
    """A unit with no target shows its source."""
    if b'version="2.0"' in data:
        return {
            unit.get("id"): re.sub(r"<(/?\w+)([^>]*)>", r"⟦\1\2⟧", inner)
            for unit in etree.fromstring(data).iter("{*}unit")
            for own in [unit.findall(".//{*}source") + unit.findall(".//{*}target")]
            for inner in re.findall(r">(.*)<", etree.tounicode(own[-1], with_tail=False))
        }
    sources, targets = (_entries(xliff_parse(data, source_entries=own)) for own in (True, False))
    return {key: targets[key] or source for key, source in sources.items()}


READERS = {
    "json": lambda data: _flat(json.loads(data)),
    "arb": lambda data: _flat(json.loads(data)),
    "properties": lambda data: _entries(properties_parse(data)),
    "android": lambda data: _entries(android_parse(data)),
    "xliff": _read_xliff,
}
_MAKERS = {"json": _json, "arb": _arb, "properties": _properties, "android": _android}
_MAKERS["xliff"] = _xliff
MAKERS = {name: lambda rng, make=make: make(rng).encode() for name, make in _MAKERS.items()}
