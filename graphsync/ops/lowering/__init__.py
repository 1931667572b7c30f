"""Turns the call of a collective into graph nodes.

A node waits on an inter-op thread for 20 ms at most, and not at all once the other workers wait for
something else. After that it waits inside a dataset op, which TensorFlow runs on a thread of its
own, while a background thread of the engine holds the rounds. All late ops share that one waiting
thread. A wait spins briefly and then sleeps, so it leaves the cores to training.
"""
