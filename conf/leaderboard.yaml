# lmaudit.specs.leaderboard declares the settings.
defaults:
  - corpus_settings
  - corpus: sotu
  - common
  - leaderboard_defaults
  - _self_
