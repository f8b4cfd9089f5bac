"""Score the replies that a training samples, with inference's scorers and judge, or the user's functions.

sources.py     a source's weighted terms, and the checks of them before a run
terms.py       the built-in terms
functions.py   the user's
process.py     runs them beside each rank
"""
