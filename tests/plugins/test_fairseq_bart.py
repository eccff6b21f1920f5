"""Published BART weights in a fairseq checkpoint. `--corpora` adds the full-size comparison."""

from fairseq.data.encoders.gpt2_bpe_utils import get_encoder
from fairseq_bart import write_bart
from fairseq_tools import PLUGIN, assert_same, binarize, generate, tokens_per_pass
from tiny import ARTICLE

import specdec

BASE, CNN = "facebook/bart-base", "facebook/bart-large-cnn"


def compare_with_stock(model, articles, *rules):
    folder = model.parent
    bpe = get_encoder(folder / "encoder.json", folder / "vocab.bpe")
    # With `<s>` in the data and forced, as these weights were trained.
    lines = [" ".join(["<s>", *map(str, bpe.encode(article))]) for article in articles]
    dictionaries = [f"--{side}dict={folder / 'dict.txt'}" for side in ("src", "tgt")]
    data = binarize(folder, {"source": lines, "target": ["<s>"] * len(lines)}, *dictionaries)
    flags = [*rules, "--prefix-size", 1, "--truncate-source", "--batch-size", 2, "--bpe", "gpt2"]
    flags += ["--gpt2-encoder-json", folder / "encoder.json"]
    flags += ["--gpt2-vocab-bpe", folder / "vocab.bpe"]
    ours = generate(data, model, *flags, *PLUGIN, "--print-step", "--block-size", 8)
    theirs = generate(data, model, *flags)
    gap = max(abs(a.score - b.score) for a, b in zip(ours, theirs, strict=True))
    print(f"largest gap in scores {gap:.1e}, {tokens_per_pass(ours):.2f} tokens per pass")
    assert_same(ours, theirs)
    assert tokens_per_pass(ours) > 1.5
    return ours


def test_bart_base(tmp_path):
    model = write_bart(BASE, tmp_path, "bart_base")
    articles = [ARTICLE[:300], "Crème brûlée,  naïvely — 5 € each! " + ARTICLE[400:500]]
    expected = compare_with_stock(model, articles, "--max-len-b", 24, "--no-repeat-ngram-size", 3)

    # From raw text, it adds and forces `<s>` by itself.
    generator = specdec.load(model, device="cpu")
    results = generator.generate(articles, max_new_tokens=25, no_repeat_ngram_size=3)
    assert [result.text for result in results] == [each.text for each in expected]


def test_full_size_bart_large_cnn(first_lines, tmp_path):
    articles = first_lines("cnndm/valid.source", 10)
    rules = ["--min-len", 55, "--max-len-b", 140, "--no-repeat-ngram-size", 3, "--lenpen", 2]
    compare_with_stock(write_bart(CNN, tmp_path, "bart_large"), articles, *rules)
