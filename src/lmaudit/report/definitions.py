"""The one definition of each metric, for readers who have not read the manual.

A table shows the definition of each column whose `term`, or else whose `name`, is a key here.
"""

DEFINITIONS = {
    # Language models
    "lm_bpb": "Language-model bits per byte (LM-BPB): the bits that a trained model needs for each byte of "
    "held-out text, without the first token of each window. Lower is better.",
    "lm_bpb_complete": "Complete LM-BPB: the bits that a trained model needs for each byte of held-out text, "
    "with every token charged. Lower is better.",
    "tok_val_bpb": "Bits per byte of a trained model on tok_val, which no result is scored on. "
    "Lower is better.",
    "behind": "Bits per byte more than the leader needs. Above 0 is worse than the leader.",
    "low": "The lower and upper end of the 95% interval. If it includes 0, the difference may be chance.",
    "margin": "Half the width of the 95% interval. A gap smaller than this may be chance.",
    "corrected_low": "The 95% interval, widened to hold for all pairs at once and for added replicates.",
    "standing": "A beaten tokenizer is behind by more than its ±, and a possible one may still be the best.",
    "inference_cost": "Arithmetic operations (FLOPs) per byte of text, relative to the leader. "
    "Lower is cheaper.",
    "compute_saved": "The training compute that the leader saves, to reach this tokenizer's quality.",
    "token_ratio": "Tokens for the same text, relative to the leader. Fewer are cheaper to serve.",
    "embedding_fraction": "The embeddings' fraction of the target model's parameters and compute.",
    "budget_rank": "The position at that budget. 1 is best.",
    "step": "The number of optimizer updates, each on one batch of text.",
    "difference": "Bits per byte of the first minus those of the second. Above 0, the second is better.",
    "complete": "The same difference in complete LM-BPB, which charges every token.",
    "replicate_se": "Standard error that is due to seeds and fitting samples.",
    "text_se": "Standard error that is due to the choice of held-out documents.",
    "gap_fraction": "This part's contribution to the gap between the best two. The column sums to 100%, and "
    "a part is negative if it favours the runner-up.",
    "weight": "The domain's fraction of the total score.",
    "fit_weight": "The domain's fraction of the text that the tokenizer was fitted on.",
    # Studies
    "seeds": "The number of models that were trained, each from another random seed.",
    "sd": "Standard deviation between seeds.",
    "above_best": "LM-BPB above that of the best size.",
    "region": "A flat size is within the study's tolerance of the best.",
    "excess": "LM-BPB above that of the oracle, the same method fitted on the most text. Lower is better.",
    "oracle_gap": "LM-BPB of the first method minus that of the second, each fitted on the most text.",
    "excess_gap": "The largest difference between the two methods' excess over their own oracles.",
    "samples": "The number of different samples of text that the tokenizer was fitted on.",
    "sigma_between": "Standard deviation of LM-BPB that is due to the tokenizer's fitting sample.",
    "sigma_within": "Standard deviation of LM-BPB that is due to the model's seed.",
    "sigma_ratio": "sigma_between over sigma_within. Above 1, the fitting sample matters more than the seed.",
    "mean_square": "The mean squares of a one-way analysis of variance, between and within samples.",
    "metric_value": "The tokenizer's value of that row's metric.",
    "spearman": "Spearman's correlation: +1 if the metric orders the tokenizers as LM-BPB does.",
    "body_parameters": "The model's parameters without embeddings.",
    "embedding_parameters": "The parameters that grow with the vocabulary.",
    "best_step": "The update with the lowest LM-BPB, at which the run is scored.",
    "epochs": "Passes over the training text. Above 1, text was repeated.",
    # Tokenizers
    "vocab_size": "The vocabulary size, V: the number of distinct tokens (types) that the tokenizer has.",
    "requested_vocab_size": "The configured vocabulary size. A fit on too little text falls short of it.",
    "fit_bytes": "The amount of text that the tokenizer was fitted on.",
    "tpb": "Tokens per byte of text. Lower means shorter sequences, and it falls with any larger vocabulary.",
    "bytes_per_token": "Bytes of text per token. Higher means shorter sequences.",
    "unigram_bpb": "Bits per byte (BPB) if each token is coded by its frequency alone. Lower is better.",
    "bigram_bpb": "Bits per byte (BPB) if each token is coded given the previous one. Lower is better.",
    "renyi_efficiency": "How evenly the types that occur are used, from 0 to 1. Higher is more even.",
    "renyi_efficiency_vocab": "The same over the whole vocabulary, so that unused types lower it.",
    "vocab_use": "The fraction of the vocabulary that occurs in this text. Higher wastes fewer embeddings.",
    "rare_types": "Types that occur too seldom in the training text to be learned well. Fewer is better.",
    "rare_type_rate": "The rare types' fraction of the vocabulary. Lower is better.",
    "rare_token_rate": "The fraction of this text's tokens that are of a rare type. Lower is better.",
    "fertility": "Tokens per whitespace-separated word. Lower means shorter sequences.",
    "split_character_rate": "The fraction of tokens that start or end inside a character. Lower is better.",
    "digits_per_token": "The mean number of digits in a token of a number. Neither direction is better.",
    "digit_grouping": "The rule by which numbers are split. An irregular one can hurt arithmetic.",
    "unknown_rate": "The fraction of tokens that stand for text outside the vocabulary. It should be 0.",
    "round_trip_rate": "The fraction of documents that decode to their own bytes. It should be 100%.",
    "parity": "Tokens for the same content, relative to the reference language. Closer to 1 is fairer.",
    "gini": "Inequality of the languages' token counts, from 0 (all equal) to 1. Lower is fairer.",
    # Description length
    "mdl_vocab": "Minimum description length: the size at which the fitting text and the list of merges "
    "together take the fewest bits.",
    "mdl_bpb": "Those bits, per byte of the fitting text. Lower is better.",
    "count_two_vocab": "The size just before the first merge that applies at most twice in the fitting "
    "text. Later merges mostly memorize that text.",
    "heldout_vocab": "The size at which held-out text takes the fewest bits, if each token is coded by its "
    "frequency alone.",
    "occam_vocab": "The size with the lowest Occam bound.",
    "occam_bound": "An upper limit, with 95% confidence, on the bits per byte of new text, from the fitting "
    "text and the tokenizer's size alone. Lower is better.",
    "occam_vacuous": "Whether the bound exceeds 8 bits per byte, which plain bytes achieve.",
    # Leaderboard
    "rank": "1 is best. Rows within 2.0 points of quality of their tier's leader share its rank.",
    "rank_interval": "The ranks in 95% of resamples of the suite's documents.",
    "quality_shown": "From 0 to 100, and higher is better: four fifths of the mean percentile over the "
    "domains, plus a fifth of the lower quartile.",
    "adjusted_compression_index": "Tokens relative to what the cohort needs at that vocabulary size. Below 1 "
    "is better.",
    "labels": "author_best_of_N_selection_bias marks the best of an author's N rows, which had N chances to "
    "do well. reference_baseline marks a row that was entered for reference.",
    "percentile": "100 for the tokenizer furthest below the domain's fitted line, and 0 for the one furthest "
    "above it. Higher is better.",
    "above_line": "Tokens more than the fitted line expects at that vocabulary size. Below 0 is better.",
    "line": "The fitted line: ln(tokens per word) = intercept + slope \N{MULTIPLICATION SIGN} log2 V.",
    "fidelity": "exact if lmaudit reproduces the author's ids, and core_only if it has only the merges. An "
    "exact tokenizer can still be lossy.",
    "lossy_documents": "Documents that do not decode to their own bytes. One is enough to be ineligible.",
    "eligible": "Whether it runs, is exact, loses no text, uses no unknown token and is not "
    "fitted on the suite.",
    "readiness": "How the file loads, not how good it is: 100 for a native tokenizer.json, and 70 for an "
    "exact file that needs an adapter.",
    "evidence_package_score": "The review of the author, out of 100. Blank if there is none.",
    "traceability_score": "25 points each for a repository, a path in it, a pinned commit and a "
    "matching SHA-256.",
    "throughput": "Megabytes of text per second on one thread. Rough, and blank if the suite "
    "is too small to time.",
    "scoring_note": "How the counts depart from the file's own pipeline, so that every document round-trips.",
    # Search
    "gain": "Bits per byte of held-out text that a trained model saves over the baseline. Higher is better.",
    "forecast_gain": "Bits per byte that the target model is forecast to save over the baseline. Higher is "
    "better.",
    "extra_tokens": "Tokens for the same text, relative to the baseline. Below 0 is cheaper to serve.",
    "forecast_loss": "Forecast bits per byte (BPB) above those of the best size. Lower is better.",
    # Check
    "occurrences": "How often the type occurs in the counted text.",
    "expected_in_target": "The occurrences to expect in the target model's training tokens, if they are like "
    "this text. A type with few gets a poorly trained embedding.",
    "cost_ratio": "Tokens relative to the cheapest domain. Closer to 1 is fairer.",
    "indentation_tokens": "The tokens that the indentation adds to a line. Fewer is better.",
}
DEFINITIONS |= {
    "high": DEFINITIONS["low"],
    "corrected_high": DEFINITIONS["corrected_low"],
    "last_step": DEFINITIONS["step"],
}
