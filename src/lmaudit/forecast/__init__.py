"""Forecast the gap between two tokenizers at the size of the model that a user plans to train.

scaling       the target model, and the scaling law that relates BPB to its size and compute
evidence      n-gram code lengths of held-out text
calibration   the coefficients and errors that the backtest fitted, and the range that it covers
gaps          evidence, a target and a calibration -> a gap with its interval
"""
