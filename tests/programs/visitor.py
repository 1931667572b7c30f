"""Tries to run an op on servers. Usage: visitor.py USER_ID:HOST:PORT..."""

import os
import sys

import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
config = tf.ConfigProto(operation_timeout_in_ms=3000, device_filters=["/job:none"])
op = tf.constant(7)
children = []
for attempt in sys.argv[1:]:
    children.append(os.fork())
    if not children[-1]:
        user, address = attempt.split(":", 1)
        os.setuid(int(user))
        outcome = None
        while outcome is None:
            try:
                outcome = tf.Session(f"grpc://{address}", config=config).run(op)
            except (tf.errors.UnavailableError, tf.errors.DeadlineExceededError):
                outcome = "refused"
            except tf.errors.AbortedError as error:  # Forked children draw the same request ids.
                assert "received twice" in error.message
        os.write(1, f"{attempt} {outcome}\n".encode())
        os._exit(0)
for child in children:
    os.waitpid(child, 0)
