"""A diagnostic ranking of existing tokenizers that does not reward vocabulary size.

submissions       a CSV file or a directory -> Submissions
evidence          a CSV file -> each author's review score
measure, worker   a Submission and a suite -> token counts, in a child process with limits
leakage           token ids -> evidence of a fit on the suite
scores            token counts -> lines, percentiles, quality, ranks and their intervals
lm_results        run records -> the LM-BPB column
rows, board       all of those -> a Board
pipeline          the steps in order
"""
