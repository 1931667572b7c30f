"""Jobs on several hosts, which are network namespaces here, and the choice of an address."""

import ipaddress
import os
import signal
import time
import unittest
from pathlib import Path
from unittest import mock

import namespaces
import support

import graphsync as gs
from graphsync import testing
from graphsync.cluster import addresses


@support.slow
@unittest.skipUnless(namespaces.available(), namespaces.REQUIREMENT)
class AcrossHostsTest(support.TestCase):
    def launch(self, slots, how):
        self.hosts = hosts = self.enter_context(namespaces.Hosts(2))
        hostfile = Path(self.create_tempdir(), "hosts")
        hostfile.write_text("".join(f"{a} slots={n}\n" for a, n in zip(hosts.addresses, slots)))
        command = [
            support.ROOT / "launchers/hostfile.sh",
            hostfile,
            support.PROGRAMS / "across_hosts.py",
            how,
        ]
        env = dict(hosts.mpi_environment, GREETING="a $b; c")
        return self.enter_context(support.Process(hosts.on(0) + command, env))

    def test_uneven_hosts_conform_and_a_killed_rank_ends_the_job(self):
        process = self.launch([1, 3], "conform")
        process.wait_for("training", timeout=300)
        output = process.wait(10).output
        self.assertNotEqual(process.status, 0)
        self.assertRegex(output, r"\[worker 0\] passed [12]\d tests")
        self.assertIn("[worker 0] on host0, 0 of 1, with a $b; c", output)
        self.assertIn("[worker 3] on host1, 2 of 3, with a $b; c", output)
        self.assertRegex(output, "worker 3 was killed by SIGKILL|rank 3 ")

    @support.exhaustive
    def test_a_cut_link_ends_the_job_on_both_sides(self):
        process = self.launch([1, 1], "cut")
        process.wait_for("training")
        ranks = [
            pid
            for pid in self.hosts.processes(0) + self.hosts.processes(1)
            if b"across_hosts.py\0cut" in Path(f"/proc/{pid}/cmdline").read_bytes()
        ]
        self.hosts.cut(1)
        process.wait_for("gave up after 4 s of waiting for")
        self.assertNotEqual(process.wait(60).status, 0)
        deadline = time.monotonic() + 30
        while any(map(support.is_running, ranks)) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.assertGreaterEqual(len(ranks), 2)
        self.assertEmpty(list(filter(support.is_running, ranks)))


@support.slow
@unittest.skipUnless(namespaces.available(), namespaces.REQUIREMENT)
class PlacementTest(support.TestCase):
    def test_each_host_gets_its_count(self):
        hosts = self.enter_context(namespaces.Hosts(2))
        script = self.create_tempfile(
            "where.py", "import socket; print('on', socket.gethostname())"
        )
        for counts in [(3, 1), (1, 1)]:
            listing = ",".join(map("{}:{}".format, hosts.addresses, counts))
            command = support.python("-m", "graphsync", "run", "-H", listing, script.full_path)
            output = support.run(hosts.on(0) + command, env=hosts.mpi_environment).succeeded()
            for rank, host in enumerate([0] * counts[0] + [1] * counts[1]):
                self.assertIn(f"[worker {rank}] on host{host}", output)

    def test_a_job_that_loses_a_hosts_agent_has_failed(self):
        hosts = self.enter_context(namespaces.Hosts(2))
        script = self.create_tempfile("wait.py", "import time; print('up'); time.sleep(100)")
        listing = ",".join(f"{address}:1" for address in hosts.addresses)
        command = support.python("-m", "graphsync", "run", "-H", listing, script.full_path)
        with support.Process(hosts.on(0) + command, hosts.mpi_environment) as job:
            job.wait_for("up", 2)
            for pid in hosts.processes(1):
                if Path(f"/proc/{pid}/comm").read_text().startswith(("prted", "orted", "hydra")):
                    os.kill(pid, signal.SIGKILL)
            self.assertNotEqual(job.wait(60).status, 0, job.output)
        self.assertNotIn("graphsync:started", job.output)


class AddressTest(support.TestCase):
    HOSTS = {
        name: [
            addresses.Interface(key, ipaddress.IPv4Interface(text)) for key, text in found.items()
        ]
        for name, found in {
            "a": {
                "lo": "127.0.0.1/8",
                "docker0": "172.17.0.1/16",
                "br-1": "172.18.0.1/16",
                "wan": "192.0.2.1/30",
                "eth0": "10.0.0.1/24",
            },
            "b": {"lo": "127.0.0.1/8", "docker0": "172.17.0.1/16", "eth0": "10.0.0.2/24"},
            "c": {"lo": "127.0.0.1/8"},
        }.items()
    }

    def test_the_shared_network_wins(self):
        self.assertEqual(addresses.choose_address("a", self.HOSTS), "10.0.0.1")
        self.assertEqual(addresses.choose_address("a", {"a": self.HOSTS["a"]}), "127.0.0.1")
        self.assertRaisesRegex(
            gs.SetupError, "GRAPHSYNC_INTERFACE", addresses.choose_address, "c", self.HOSTS
        )

    def test_nccl_follows_the_override_unless_it_has_its_own(self):
        self.enter_context(mock.patch.object(addresses, "my_interfaces", lambda: self.HOSTS["a"]))
        for given, wanted in [({}, "=wan"), ({"NCCL_SOCKET_IFNAME": "ib"}, "ib")]:
            with mock.patch.dict(os.environ, given, GRAPHSYNC_INTERFACE="192.0.2.0/24", clear=True):
                addresses.tell_nccl()
                self.assertEqual(os.environ["NCCL_SOCKET_IFNAME"], wanted)

    def test_the_override(self):
        for text in ["wan", "192.0.2.1", "192.0.2.0/24", "ib0, wan"]:
            with mock.patch.dict(os.environ, GRAPHSYNC_INTERFACE=text):
                self.assertEqual(addresses.choose_address("a", self.HOSTS), "192.0.2.1")
                self.assertRaisesRegex(
                    gs.SetupError, "eth0 10.0.0.2", addresses.choose_address, "b", self.HOSTS
                )


if __name__ == "__main__":
    testing.main()
