"""Translate through a third language, with two models."""

from collections.abc import Sequence

from specdec.documents.formats import Document
from specdec.documents.repair import Translated
from specdec.documents.result import Decode, DocumentResult
from specdec.documents.rounds import Job, Prompt, Reply, run, together, with_fields
from specdec.documents.segments import Part
from specdec.documents.translation import Translator

# In the place of a prompt's target language: which model the prompt is for.
_FIRST, _SECOND = "pivot", "target"


class PivotTranslator(Translator):
    """Each sentence goes through both models, so a file is parsed and proved only once.

    Markup and the glossary's terms pass through the first model unchanged. The `decode` that the
    methods take is the second model's.
    """

    def __init__(self, first: Translator, decode_first: Decode, second: Translator) -> None:
        # It finds sentences as the first does, and writes a file as the second does.
        vars(self).update(vars(second), _language=first._language)
        self._first, self._decode_first = first, decode_first

    def translate_all(self, documents: Sequence[Document], decode: Decode) -> list[DocumentResult]:
        legs = {_FIRST: (self._first, self._decode_first), _SECOND: (self, decode)}

        def answer(prompts: list[Prompt]) -> dict[Prompt, Reply]:
            replies: dict[Prompt, Reply] = {}
            for leg, (translator, own_decode) in legs.items():
                own = [prompt for prompt in prompts if prompt.target_lang == leg]
                replies |= translator._answer(own_decode, {leg: translator}, own)
            return replies

        return run(together(self.job(each, self._relayed) for each in documents), answer)

    def _relayed(self, source: list[Part], cautious: bool, _: int) -> Job[Translated]:
        """If either model has to keep the sentence, it stays in the source's language."""
        parts, warnings = source, frozenset[str]()
        for leg, sentences in ((_FIRST, self._first.sentences), (_SECOND, self.sentences)):
            done = yield from with_fields(sentences.translate(parts, cautious), target_lang=leg)
            warnings |= done.warnings
            if done.warnings and done.parts is parts:
                return Translated(source, warnings)
            parts = done.parts
        return Translated(parts, warnings)
