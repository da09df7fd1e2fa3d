name: unigram_sampling
kind: unigram
sampling_alpha: 0.5
