"""The proof that graphsync can find the C object behind a Session."""

from unittest import mock

import support
from absl.testing import parameterized

from graphsync import testing
from graphsync.compat import sessions
from graphsync.util.errors import SetupError


class WrapperLayoutTest(support.TestCase):
    def test_it_holds_on_this_tensorflow(self):
        self.assertIsNone(sessions.check_wrapper_layout.__wrapped__())

    @parameterized.named_parameters(("another_object", id), ("unmapped", lambda wrapper: 8))
    def test_a_wrong_address_is_an_error_and_no_crash(self, address_of):
        with mock.patch.object(sessions, "_address_of", address_of):
            with self.assertRaisesRegex(SetupError, "wraps its C objects"):
                sessions.check_wrapper_layout.__wrapped__()


if __name__ == "__main__":
    testing.main()
