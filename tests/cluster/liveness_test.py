"""The allgather by which the tasks of a cluster find each other. No process is started."""

import gc
import pickle
from unittest import mock

import support

from graphsync import testing
from graphsync.cluster.layout import Layout
from graphsync.process.liveness import LivenessMonitor


class AllgatherTest(support.TestCase):
    def test_no_value_is_lost_if_threads_switch_in_the_garbage_collector(self):
        self.addCleanup(gc.set_threshold, *gc.get_threshold())
        for allocations in range(1, 40):
            self.assertEqual(self.gathered_with_a_collection_after(allocations), ["own", "other"])

    def gathered_with_a_collection_after(self, allocations):
        """The other task's value is handled during the collection, as a finalizer allows."""
        layout, mailbox = Layout.numbered(0, 2, 0), mock.Mock()
        layout.addresses = dict(zip(layout.tasks, ["here:1", "here:2"]))
        monitor = LivenessMonitor(layout, mailbox, 5, self.fail)
        on_gather = dict(call[0] for call in mailbox.on.call_args_list)["gather"]
        messages = [pickle.dumps((1, {layout.tasks[1]: "other"}))]

        def deliver(*_):
            while messages:
                on_gather(layout.tasks[1], messages.pop())

        mailbox.send = deliver  # At the latest.
        gc.collect(0)
        gc.set_threshold(allocations)
        gc.callbacks.append(deliver)
        try:
            return monitor.allgather("own")
        finally:
            gc.callbacks.remove(deliver)


if __name__ == "__main__":
    testing.main()
