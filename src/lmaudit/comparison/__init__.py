"""The comparison engine: arms, replicates and budgets in; paired gaps with intervals and a ranking out.

design          conditions and studies as plain data
arms            an arm's identity, name and replicates, and which runs are comparable
execution       plans and trains the runs of a design
documents       the size, group, domain and weight of each scored document
intervals       bits for each document -> a gap and its intervals
ranking         the arms in order, with every paired gap

`pipeline` runs `lmaudit compare` on these, through `planning`, `budgets`, `validation_set`, `results`,
`verdict`, `passages` and `advice`.
"""
