#!/usr/bin/env bash
# news.sh as release 767601a had it. Today's hands it the runs that it began, to finish them.
#
#   news.sh t5-small.en-de | t5-base.en-de | bart-large-cnn.summary  CORPORA  WORK
set -euo pipefail
if (($# != 3)); then
    sed -n 's/^#   /usage: /p' "$0" >&2
    exit 2
fi
name=$1 corpora=$2 work=$3
to_german=(--prefix "translate English to German: ")

news() {
    gzip -dc "$corpora"/news/wmt-{parallel,mono}.en.gz
}

mkdir -p "$work"
case $name in
t5-small.en-de)
    news >"$work/news.en"
    specdec train google-t5/t5-small -i "$work/news.en" -o "$work/$name" "${to_german[@]}" \
        --minutes 60 --threads 1
    ;;
t5-base.en-de)
    # In two steps, so that it can be trained again without an hour of distillation.
    news | awk 'NR % 7 == 0 && NR <= 84000' >"$work/news-sample.en"
    awk 'NR % 15 == 0' "$corpora/wmt/newstest2013.en" >"$work/dev.en"
    specdec distill google-t5/t5-base -i "$work/news-sample.en" --valid "$work/dev.en" \
        -o "$work/news-by-t5-base" "${to_german[@]}" --keep-states --max-new-tokens 160 \
        --batch-size 96 --part-size 1000 --threads 1
    specdec train google-t5/t5-base --distilled "$work/news-by-t5-base" -o "$work/$name" \
        --minutes 32 --threads 1
    ;;
bart-large-cnn.summary)
    specdec train facebook/bart-large-cnn -i "$corpora/cnndm/train.source.gz" -o "$work/$name" \
        --minutes 22 --threads 1 --fairseq-args="--block-size 11 --place-decay 0.7 \
--decoder-embed-dim 128 --decoder-layers 1 --max-tokens 2500 --max-update 100"
    ;;
*)
    echo "there is no recipe for $name" >&2
    exit 2
    ;;
esac
