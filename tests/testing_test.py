"""graphsync.testing, as users run it."""

import support

from graphsync import testing


class TestingTest(support.TestCase):
    def test_as_a_script(self):
        """The rest of the suite shows it under pytest."""
        result = support.run(support.python(support.PROGRAMS / "sample_cases.py"))
        self.assertEqual(result.status, 1)
        self.assertRegex(result.output, r"(?s)Ran 6 tests.*FAILED \(failures=2, skipped=1\)")
        self.assertRegex(result.output, r"(?s)worker 1 failed.*in test_d_fails.*only on the second")
        self.assertNotIn("worker 0 failed", result.output)
        self.assertRegex(
            result.output, r"(?s)timed out after 2 s.*worker 0.*in barrier.*worker 1.*in dawdle"
        )

    def test_wrong_arguments(self):
        self.assertRaisesRegex(ValueError, "workers", testing.multiprocess, workers=0)
        self.assertRaisesRegex(TypeError, "ps=", testing.multiprocess, num_ps=1)
        self.assertRaisesRegex(TypeError, "bakend", testing.multiprocess, bakend="mpi")


if __name__ == "__main__":
    testing.main()
