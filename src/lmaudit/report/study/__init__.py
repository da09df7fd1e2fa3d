"""The report of a study, and the tables of the final test."""
