name: attach
pattern: attach
