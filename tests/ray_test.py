"""graphsync.ray, on a real local Ray."""

import importlib.util
import unittest

import namespaces
import support

import graphsync.ray
from graphsync import testing

# Ray stays on loopback, and reports nothing.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ADDRESS": "local",
}


def run_offline(case, program, env=None):
    """Ray listens on every interface, so it gets a network of its own where that can be."""
    prefix = case.enter_context(namespaces.Hosts(1)).on(0) if namespaces.available() else []
    command = prefix + support.python(program)
    return support.run(command, 300, env={**QUIET, **(env or {})}).succeeded()


@unittest.skipUnless(importlib.util.find_spec("ray"), "needs Ray")
class RayTest(support.TestCase):
    @support.slow
    def test_the_example(self):
        output = run_offline(self, support.ROOT / "examples" / "ray_actors.py")
        self.assertIn("w = [-9.0, -9.0, -9.0, -9.0]", output)

    @support.slow
    def test_groups_and_a_dead_actor(self):
        output = run_offline(self, support.PROGRAMS / "ray_groups.py")
        self.assertRegex(output, "twins: SetupError: .*two actors claim rank 0")
        self.assertIn("two groups: [11, 11, 1100, 1100]", output)
        self.assertRegex(output, "pending: PeerFailedError: .*worker 0")
        self.assertRegex(output, "later: PeerFailedError: .*worker 0")
        self.assertIn("name used again: [3, 3]", output)
        self.assertIn("survivor: True", output)


class ArgumentsTest(support.TestCase):
    def test_wrong_arguments(self):
        self.assertRaisesRegex(ValueError, "from 0 to 3", graphsync.ray.init, 4, 4)
        self.assertRaisesRegex(TypeError, "cluster", graphsync.ray.init, 0, 4, cluster={})


if __name__ == "__main__":
    testing.main()
