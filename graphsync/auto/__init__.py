"""`--auto`: the script runs once, on the chief, and the other workers share its steps.

The plan's nodes are added to the script's Session and not to its Graph. They share its variables,
and nothing that the script exports changes. What the chief runs alone, such as a restore, makes the
executors' copies stale, and it sends those before the next split step.

A seeded op's kernel counts what it has drawn, so the script's own kernel draws, and the chief sends
the rows. Uniform and normal float32 draws can begin anywhere in their stream. If one is large and
outside any cond or loop, each worker makes its own rows, and the script's kernel catches up before
it is next used.

One store (`store.py`) knows whether each variable is whole or in shares, and which copies are
current. Shares are a layout too, as in ZeRO's third stage (Rajbhandari et al., 2020): elementwise
ops run on them, a matrix product uses them where they lie if that costs less, and any other op gets
the variable gathered. The script's own variable is then empty. Runs that only move values have
their assignments and saves taken out, and made by rows.
"""
