"""Who has asked for what: agreement, launch order, deadlines and diagnoses.

A collective runs once every worker has requested it, and in the same order on all. The first time
that a request is made, each worker describes it in full, and all workers keep the same table of who
has asked for what. That table shows a mismatch, a deadlock, and which worker is awaited.

Training repeats its requests, so each one that has been agreed gets a small number. From then on a
worker announces it by one bit. Under MPI a round is a bitwise all-reduce of fixed size, which costs
O(log N) messages. Small tensors ride along with it, and need no transfer of their own.
"""
