"""Splits one run of a graph over the workers. A graph goes in, and a plan comes out.

Each arrow is a function that returns a new value, and nothing here communicates:

    Step -> Facts -> Assignment -> Program -> NodeDefs
                                      |-> Cost
                                      '-> verify

`step/` reads the script's graph, `inference/` proves what it can about sizes, and `rules/` says how
each op's axes relate. `plan.py` joins the parts, and docs/how-it-works.md explains them.
"""
