#!/usr/bin/env bash
# Rerun the whole published audit on its own corpora. It needs GPUs and the Hugging Face Hub.
#
#   scripts/replicate.sh dry_run=true    reads the text, fits the tokenizers and estimates the time
#   scripts/replicate.sh [OVERRIDES]     trains what is missing, reports, and shows the frozen claims
#   scripts/replicate.sh [OVERRIDES] go=true    then spends the test text on those claims, once
#
# OVERRIDES go to every command, and second_pass=true to the final tests only.
# ENGLISH, CHINESE and WEB name other corpus presets.
set -euo pipefail

english=${ENGLISH:-wikitext103} chinese=${CHINESE:-wikipedia_zh} web=${WEB:-fineweb_edu}
go=false second_pass=() dry_run=false overrides=()
for argument; do
  case $argument in
    go=*) go=${argument#go=} ;;
    second_pass=*) second_pass=("$argument") ;;
    dry_run=*) dry_run=${argument#dry_run=} ;;
    *) overrides+=("$argument") ;;
  esac
done

run() { echo "+ lmaudit $*" >&2; lmaudit "$@" ${overrides[@]+"${overrides[@]}"}; }

# sample_variance comes first: its sigma_between is what the effects of fitting text are judged by.
for name in sample_variance headline disagreement baselines mdl excess_risk budget vocab_sweep mdl_pick; do
  run study "study=$name" "corpus=$english" "dry_run=$dry_run"
done
for name in sample_variance chinese; do
  run study "study=$name" "corpus=$chinese" "dry_run=$dry_run"
done
run study study=scale_check "corpus=$web" "dry_run=$dry_run"
[[ $dry_run == false ]] || exit 0

# A corpus's test text is spent by its first pass, so all of its studies are frozen together.
run final-test 'study=[headline,disagreement,baselines,budget]' "corpus=$english" "go=$go" ${second_pass[@]+"${second_pass[@]}"}
run final-test study=chinese "corpus=$chinese" "go=$go" ${second_pass[@]+"${second_pass[@]}"}
run final-test study=scale_check "corpus=$web" "go=$go" ${second_pass[@]+"${second_pass[@]}"}
