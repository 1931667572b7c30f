"""Parameter servers: placement, and the state that tasks share.

In a synchronous step, the workers all-reduce their gradients, and the chief applies them on the ps.
So the ps always has the last finished step, and gets each gradient once, however many workers there
are.

Reading the weights back would cost each worker as much again. So it keeps copies of the dense
variables and their slots, and repeats the update on those. Before a step it asks the ps for a
64-bit fingerprint of each weight and counter, and reads again if one differs from its copy's. That
is how a write from anywhere reaches it. An update that cannot be repeated bit for bit, such as one
with noise, is still right: after four misses in a row the worker reads from the ps in every step.
So it does for a resource variable inside a loop, and for any variable inside a cond.

Tables that are updated sparsely stay on the ps. A worker fetches each distinct row once in a step.
Each worker moves a copy of batch norm's statistics by its own rows, and the chief writes their mean
to the ps.
"""
