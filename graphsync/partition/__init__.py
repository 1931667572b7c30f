"""Splits one run of a graph over the workers. A graph goes in, and a plan comes out.

The method is that of GSPMD (Xu et al., 2021), with no annotations. Each arrow is a function that
returns a new value, and nothing here communicates. `plan.py` joins them.

   Step ─► facts ─► candidates ─► assignment ─► Program ─► schedule ─► NodeDefs
                                       ▲           │           │
                                       └── cost ───┘         verify

1. The Step (`step/`) is what TensorFlow would run for these fetches and feeds. Functions and v2
   control flow are inlined, and fused batch norm is taken apart. Where reads and writes of a
   variable race, it fixes one order, so that all copies keep the same bits.
2. The facts (`inference/`) give each axis as a product of named sizes, such as `time * batch`. Two
   sizes are equal only if that is proven, or if it is checked on the inputs before each run. A size
   that a cond, a loop or a `TensorArray` may change gets a new name. One plan therefore serves
   every batch size and length.
3. Each op type has a rule (`rules/`), which labels the factors of its axes as an einsum does. A
   matrix product is `ik,kj->ij`. Its candidates follow: split along `i`, the result is split too;
   split along `k`, each worker has one term of a sum. An op with no rule has one candidate, on
   whole tensors.
4. So each tensor has a layout: replicated, on the chief, split along one factor, or partial. The
   assignment goes through the ops in order, and takes the candidate that costs least.
5. In the Program, each change of layout is an instruction of its own, and most are collectives. The
   planner knows nothing of gradients. A weight's gradient is a product over the split axis, so it
   is partial, and the all-reduce follows from that. The cost counts a Program's operations and
   bytes.
6. The schedule holds every write back until all collectives are done. Up to then, a run can be
   given up.
7. The verifier knows no rule. It checks that each input has the layout that its op asks for, that
   each op with state runs once and in an order that TensorFlow allows, and that no random stream is
   repeated.
"""
