"""Fits a program into less memory, by taking its rows in turn and by computing tensors again.

    Program -> tasks -> pruning -> stages -> segments
                                     '-> footprint <-'

A worker's rows are cut into *parts*, as if for more workers. A *stage* is either a pass over all
the parts, or the work between two passes. A *segment* is one `Session.run` of a stage. What a later
segment needs is kept, or is dropped and computed again. `search.py` joins these steps.

The same Program serves: each collective becomes a sum or a join over the parts, and then over the
workers.

1. Each instruction, and each whole loop, is a task. Control edges stay only where they order state.
2. What needs a collective's result lies in a later pass over the parts. Work is put off as long as
   it can be, so a masked mean's first pass sums only the mask.
3. Passes are cut into segments, each a `Session.run` of its own, so that Grappler cannot merge what
   is computed again. Control edges hold TensorFlow to the order that the estimate assumes.
4. A tensor that a later segment needs is kept in the Session, or dropped. The choice is that of
   dynamic tensor rematerialization (Kirisame et al., 2021), made ahead of time. Draws are made from
   a generator's state, or kept, so repeated work sees the same numbers.
5. All writes wait for the last segments. The chief keeps the old value of a variable that has to be
   written sooner.
"""
