name: unigram
kind: unigram
