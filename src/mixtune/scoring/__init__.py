"""Score outputs against records. It knows nothing of models, ledgers or run folders.

`Scorer(...)(outputs, records)` gives each output's scores, and `Totals` turns those into metrics.

reader.py    chooses how outputs are read, from the labels
labels.py    what a label is, and which answers it accepts
claims.py    whether an output asserts, denies or hedges what it mentions
numbers.py   reads and compares numbers and LaTeX
names.py     reads classes and short answers
groups.py    what a training exchanges with its rewards
scorers/     further scores, a folder each: word overlap, the judge, and the user's function
"""
