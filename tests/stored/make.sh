#!/usr/bin/env bash
# Write VERSION.tar.xz beside this script: every kind of artifact that the `lmaudit` on the PATH stores.
# Run it once for each release. The text is model-written, from the leaderboard's suite.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
suite=$here/../../src/lmaudit/leaderboard/suite
archive=$here/$(lmaudit --version | cut -d' ' -f2).tar.xz
# Stored files hold absolute paths, so the working directory has a name that identifies no machine or user.
working_directory=$(mktemp -d /var/tmp/lmaudit.XXXXXX)
trap 'rm -r "$working_directory"' EXIT
cd "$working_directory"
export XDG_STATE_HOME=$working_directory/state

mkdir -p text conf/study
sed -n 1,3p "$suite/prose-english.jsonl" > text/tok_fit.jsonl
sed -n 4p "$suite/prose-english.jsonl" > text/tok_val.jsonl
sed -n 5,6p "$suite/prose-english.jsonl" > text/lm_train.jsonl
sed -n 7,8p "$suite/prose-english.jsonl" > text/lm_val.jsonl
sed -n 9,10p "$suite/prose-english.jsonl" > text/test.jsonl
cat > conf/study/toy.yaml <<'YAML'
seeds: [0, 1]
settings:
  corpus: presplit
  corpus.path: text
  tokenizer.vocab_size: 320
  model.width: 4
  model.layers: 1
  model.mlp_width: 8
  model.heads: 1
  model.context: 16
  protocol.batch_size: 4
  protocol.steps: 40
  protocol.eval_every: 20
  trainer.precision: 32-true
arms:
  gpt2: {tokenizer: gpt2}
  unigram: {tokenizer: unigram}
analyses:
  unigram: {kind: paired, first: gpt2, second: unigram}
YAML

corpus=(corpus=presplit corpus.path=text tokenizer.vocab_size=320)
training=(
    "${corpus[@]}" model.width=4 model.layers=1 model.mlp_width=8 model.heads=1 model.context=16
    protocol.batch_size=4 protocol.eval_every=20 trainer.precision=32-true logger=none
)

# `record NAME COMMAND...` saves the arguments and the JSON output, for the tests to repeat and compare.
record() {
    printf '%s\n' "${@:2}" > "commands/$1.args"
    lmaudit "${@:2}" json=true > "commands/$1.json"
}

mkdir -p commands suite submissions/{first,second}
record fit fit -m "${corpus[@]}" tokenizer=raw,gpt2,gpt4,attach,unigram,superbpe,shrinkage,bytes
for author in first:gpt2 second:unigram; do
    lmaudit fit "${corpus[@]}" "tokenizer=${author#*:}" json=true \
        | python3 -c 'import json, sys; print(json.load(sys.stdin)["path"])' \
        | xargs -I{} cp {} "submissions/${author%:*}/"
done
record pretrained fit "${corpus[@]}" tokenizer=pretrained tokenizer.source=submissions/first/tokenizer.json
record study study --config-dir conf study=toy logger=none
record final-test final-test --config-dir conf study=toy go=true
record compare compare "${training[@]}" 'tokenizers=[raw,bytes]' protocol.steps=20
for domain in code mathematics; do sed -n 1,2p "$suite/$domain.jsonl" > "suite/$domain.jsonl"; done
record leaderboard leaderboard submissions=submissions suite=suite

# One finished run's checkpoint to resume from shows the format; the others would only triple the size.
rm -r $(ls -d outputs/runs/*/resume-* | grep -vxF "$(ls -d outputs/runs/*/resume-40 | sed -n 1p)")

interrupted=(train "${training[@]}" seed=7 protocol.steps=200)
printf '%s\n' "${interrupted[@]}" > commands/interrupted.args
lmaudit "${interrupted[@]}" &
until compgen -G 'outputs/runs/*/resume-[68]0' || compgen -G 'outputs/runs/*/resume-1?0'; do
    kill -0 $!
    sleep 0.01
done
kill -TERM $!
wait $! || test $? = 143

# Pages and figures are redrawn by each command, and the cache is rebuilt.
tar -cJf "$archive" --owner=0 --group=0 --sort=name --exclude=outputs/{cache,locks} \
    --exclude={figures,'*.html'} commands conf outputs submissions suite text
