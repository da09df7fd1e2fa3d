"""Studies: from a design to findings, and from findings to the final test.

`study` expands a design into runs, `execution` has the comparison engine train them, and `findings` applies
the analyses, which are functions of finished runs. `adhoc` infers the design of runs that have none.
`final_test` is the only reader of the `test` text.
"""
