"""The backtest of the forecast against published results of large models."""
