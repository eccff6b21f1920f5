"""Chat, with OpenAI's client and the messages that browser extensions and Open WebUI send."""

import openai
import pytest
import requests
from document_tools import T5
from serving import serving
from tiny import ARTICLE

HOUSE, HAUS = "The house is wonderful.", "Das Haus ist wunderbar."
MAISON = "La maison est merveilleuse."
TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}


def reply(client, text, system=None, **options):
    messages = [{"role": "system", "content": system}] * bool(system)
    messages.append({"role": "user", "content": text})
    return client.chat.completions.create(model=T5, messages=messages, **options).choices


def test_a_chat_gives_what_translate_gives(client, t5):
    text = "Hello {name}, the house is old. We like it.\n\nOpen the window."
    [choice] = reply(client, text)
    assert choice.message.content == t5.translate(text, target_lang="de").text
    assert "{name}" in choice.message.content
    chunks = client.chat.completions.create(
        model=T5, messages=[{"role": "user", "content": text}], stream=True
    )
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content


@pytest.mark.parametrize(
    ("system", "text", "expected"),
    [
        ("You are a professional, authentic machine translation engine.", HOUSE, HAUS),
        ("You are a helpful assistant. Try to be brief, even in a hurry.", HOUSE, HAUS),
        ("You are a native translator who needs to translate text into French.", HOUSE, MAISON),
        ("Translate from en to fr-FR. Keep what is in English quotes.", HOUSE, MAISON),
        ("Translate, and try to co-operate.", HOUSE, HAUS),
        ("Answer in french.", HOUSE, MAISON),
        ("You are a translator.", f"Translate to French (no remarks):\n\n{HOUSE}", MAISON),
        (None, f"translate English to French: {HOUSE}", MAISON),
        ("Translate into English.", HOUSE, HOUSE),
    ],
)
def test_an_instruction_chooses_the_language_and_is_not_translated(client, system, text, expected):
    assert reply(client, text, system)[0].message.content == expected


def test_a_summary(client, t5):
    expected = t5.summarize(ARTICLE).text
    assert reply(client, ARTICLE, "Summarize the text.")[0].message.content == expected
    assert reply(client, f"summarize: {ARTICLE}")[0].message.content == expected


def test_what_asks_for_nothing_is_accepted(client):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
        {"role": "user", "content": HOUSE, "name": "ann"},
    ]
    options = {"max_tokens": 4096, "top_p": 0, "seed": -1, "metadata": {"chat_id": "1"}}
    answer = client.chat.completions.create(
        model=T5, messages=messages, tools=[TOOL], tool_choice="auto", temperature=0.8, **options
    )
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (HAUS, "stop")
    answer = client.completions.create(model=T5, prompt=HOUSE, max_tokens=4096, top_p=0, seed=-1)
    assert answer.choices[0].text == HAUS
    with pytest.raises(openai.BadRequestError, match="only text"):
        client.chat.completions.create(model=T5, messages=messages[:1])
    with pytest.raises(openai.BadRequestError, match="no user message"):
        client.chat.completions.create(model=T5, messages=messages[1:3])


def test_limits_choices_and_a_glossary_are_honoured(client):
    [cut] = reply(client, f"{HOUSE} {HOUSE}", max_tokens=7)
    assert (cut.message.content, cut.finish_reason) == (f"{HAUS} Das Haus", "length")
    beams = reply(client, HOUSE, n=2, extra_body={"beam": 3})
    assert beams[0].message.content == HAUS != beams[1].message.content
    first, second = (
        [each.message.content for each in reply(client, HOUSE, n=3, temperature=1.5, seed=1)]
        for _ in range(2)
    )
    assert first == second
    assert len(set(first)) > 1
    [choice] = reply(client, HOUSE, extra_body={"glossary": {"house": "Gebäude"}})
    assert "Gebäude" in choice.message.content


def test_a_language_is_never_guessed(client, t5):
    with pytest.raises(openai.BadRequestError, match="'zh-Hans' is not served"):
        reply(client, HOUSE, "Translate into Simplified Chinese only.")
    body = {"model": T5, "messages": [{"role": "user", "content": HOUSE}]}
    with serving(t5) as url:
        answer = requests.post(f"{url}/v1/chat/completions", json=body)
    assert "name the language in a system message" in answer.json()["error"]["message"]
