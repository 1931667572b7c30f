"""Fits a program into less memory, by taking its rows in turn and by computing tensors again.

    Program -> tasks -> pruning -> stages -> segments
                                     '-> footprint <-'

A worker's rows are cut into *parts*, as if for more workers. A *stage* is either a pass over all
the parts, or the work between two passes. A *segment* is one `Session.run` of a stage. What a later
segment needs is kept, or is dropped and computed again. `search.py` joins these steps.
"""
