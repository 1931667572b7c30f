"""graphsync.testing, as users run it."""

import contextlib
import io
import os
import re

import support

from graphsync import testing

hoard = []


class TestingTest(support.TestCase):
    @support.slow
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

    @testing.multiprocess(1, mpi=False)
    def show_pid(self):
        print(f"pid {os.getpid()}.")

    @testing.multiprocess(1, mpi=False)
    def grow(self):
        hoard.append(b"x" * (700 << 20))

    @support.slow
    def test_processes_are_shared_until_they_have_grown(self):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            # The first gets rid of a process that earlier tests have brought near the limit.
            for name in ("grow", "show_pid", "show_pid", "grow", "show_pid"):
                getattr(TestingTest(name), name)()
        first, second, third = re.findall(r"pid (\d+)\.", output.getvalue())
        self.assertEqual(first, second)
        self.assertNotEqual(second, third)

    def test_wrong_arguments(self):
        self.assertRaisesRegex(ValueError, "workers", testing.multiprocess, workers=0)
        self.assertRaisesRegex(TypeError, "ps=", testing.multiprocess, num_ps=1)
        self.assertRaisesRegex(TypeError, "bakend", testing.multiprocess, bakend="mpi")


if __name__ == "__main__":
    testing.main()
