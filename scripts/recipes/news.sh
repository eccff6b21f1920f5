#!/usr/bin/env bash
# Train an attached drafter on news text, on a CPU. This made the ones in checkpoints/.
# Run the same command again to resume.
#
#   news.sh t5-small.en-de | t5-base.en-de | bart-large-cnn.summary  CORPORA  WORK
set -euo pipefail
if (($# != 3)); then
    sed -n 's/^#   /usage: /p' "$0" >&2
    exit 2
fi
name=$1 corpora=$2 work=$3

news() {
    gzip -dc "$corpora"/news/wmt-{parallel,mono}.en.gz
}

# A separate step, so that training can be repeated without these hours of work.
distill_news() {
    news >"$work/news.en"
    # These bring the text to 100,000 lines. Any file serves as the seed of the shuffle.
    if [[ -f $corpora/news/bbc.en.gz && -f $corpora/news/usnews.en.gz ]]; then
        { news && gzip -dc "$corpora/news/bbc.en.gz" | awk 'NR % 8 == 0'; } |
            shuf --random-source="$corpora/news/usnews.en.gz" >"$work/news.en"
    fi
    awk 'NR % 15 == 0' "$corpora/wmt/newstest2013.en" >"$work/dev.en"
    specdec distill "google-t5/$1" -i "$work/news.en" --valid "$work/dev.en" \
        -o "$work/news-by-$1" --prefix "translate English to German: " --keep-states \
        --max-new-tokens 160 --dtype int8 --batch-size 96
}

distill_articles() {
    local dev=()
    gzip -dc "$corpora/cnndm/train.source.gz" >"$work/articles.en"
    # The encoder is most of the work, and a summary draws mostly on an article's start.
    if [[ -f $corpora/news/articles.source.gz ]]; then
        gzip -dc "$corpora/news/articles.source.gz" | cut -d ' ' -f 1-400 >>"$work/articles.en"
    fi
    if [[ -f $corpora/cnndm/valid.source ]]; then
        awk 'NR % 2 == 0' "$corpora/cnndm/valid.source" >"$work/dev-articles.en"
        dev=(--valid "$work/dev-articles.en")
    fi
    specdec distill facebook/bart-large-cnn -i "$work/articles.en" ${dev[@]+"${dev[@]}"} \
        -o "$work/articles-by-bart" --keep-states --dtype int8 --batch-size 8 --part-size 64
}

mkdir -p "$work"
case $name in
t5-small.en-de)
    distill_news t5-small
    specdec train google-t5/t5-small --distilled "$work/news-by-t5-small" -o "$work/$name" \
        --minutes 80 --threads 1 --block-size 11 --place-decay 0.65 --max-tokens 2400
    ;;
t5-base.en-de)
    distill_news t5-base
    flags=(google-t5/t5-base --distilled "$work/news-by-t5-base" --threads 2
        --lr 0.003 --place-decay 0.65 --max-tokens 2400)
    [[ -f $work/first-round/config.json ]] ||
        specdec train "${flags[@]}" -o "$work/first-round" --start-from t5-small.en-de --minutes 40
    specdec train "${flags[@]}" -o "$work/$name" --start-from "$work/first-round" --minutes 80
    ;;
bart-large-cnn.summary)
    distill_articles
    # A summary copies long runs, so deep drafts pay, and it has little use for a shortlist.
    specdec train facebook/bart-large-cnn --distilled "$work/articles-by-bart" -o "$work/$name" \
        --minutes 50 --threads 1 --block-size 15 --place-decay 0.75 --glosses 2 \
        --draft-vocabulary 4096 --bigrams 0 --dropout 0.1 --max-tokens 6144
    ;;
*)
    echo "there is no recipe for $name" >&2
    exit 2
    ;;
esac
