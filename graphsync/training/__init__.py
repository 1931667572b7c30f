"""The gradient reducer and the optimizer.

1. Every optimizer and tape hands its gradients to one object, the gradient sync in `sync.py`. It is
   asked twice: when they have been computed, and when they are to be applied. Both times it reduces
   those that have not been.
2. It tells from provenance. The results of a reduction carry a mark. A tensor is *reduced* if it is
   computed from marks, constants and trained variables alone; *local* if from no mark; and
   otherwise *mixed*. A constant that the forward pass uses too counts as the worker's own data. An
   eager tensor has no history, so only a marked one is known. A second mean does no harm; a second
   sum that cannot be ruled out is refused.
3. The gradients go in buckets, each of which is one collective. The workers agree on it, and a
   transport moves the data.
4. Each worker applies the result. On a ps the chief alone does, and the others run a copy of the
   graph's end without the writes, which is added to their Session and not to the Graph.
5. When a check for drift is due, the chief sets a bit in its next request. That sends the request
   through the engine, where all workers learn of it, so the steps in between pay nothing.

Dense gradients are reduced in buckets, last layer first, while the backward pass goes on. A tensor
is never split. A bucket has about 8 MB in the engine and 4 MB on the native path. Where the workers
of one host share cores it has 1 MB, so that it is still in cache when it is applied. On H hosts it
has at least 128 kB x (H - 1), so that latency does not outweigh the bytes. The repeated rows of a
sparse gradient are summed before they are sent, where the script cannot tell.

Left alone, TensorFlow would compute all the gradients while the first bucket waits, and hold them
in memory. So for those that `DistributedOptimizer` computes on a CPU, control dependencies keep the
backward pass within two buckets of the reductions. It stays within one bucket if two would exceed
48 MB, or if the job is on one host and the worker has a single core, and so nothing to overlap. The
script's own `tf.gradients` are never held back, because fetching one would then start a collective;
nor is what a loop needs. On GPUs a bucket has about 16 MB.

With `shard=True` the optimizer builds its ops as usual, and those never run. graphsync copies each
elementwise op onto flat shares, between a reduce-scatter and an all-gather (ZeRO's first stage; Xu
et al., 2020). A slot keeps its variable, which is empty during training, so every Saver lists it
under its own name. An observer of the Session's runs splits what a restore has written, and refuses
a read of shares.
"""
