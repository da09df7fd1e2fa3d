"""`lmaudit check`: the faults of a tokenizer that would otherwise show only after training.

reachability   the types that no text produces
usage          how often, and in how many documents, the corpus produces each type
suspects       types that look like private data
segmentation   how numbers and indentation are split, and what each domain costs
pipeline       all of these -> a TokenizerCheck with its findings
"""
