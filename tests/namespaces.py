"""Several hosts on this machine: network namespaces with names of their own, on one switch.

The switch has a namespace too, so nothing here touches the machine's own network.
"""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path


@functools.lru_cache(maxsize=None)
def available():
    return (
        all(map(shutil.which, ["ip", "unshare", "nsenter"]))
        and subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode
        == 0
    )


REQUIREMENT = "needs root, and the ip command of iproute2"


class Hosts(contextlib.ExitStack):
    def __init__(self, count):
        super().__init__()
        self.addresses = [f"10.77.0.{number + 1}" for number in range(count)]
        self._switch = self._namespace()
        self._shell(self._switch, "ip link add switch type bridge; ip link set switch up")
        self._pids = [self._namespace() for _ in range(count)]
        self.callback(self._end_leftovers)
        for number, (pid, address) in enumerate(zip(self._pids, self.addresses)):
            self._shell(
                self._switch,
                f"ip link add port{number} type veth peer name eth0 netns {pid};"
                f"ip link set port{number} master switch up",
            )
            # As on real machines, a Docker bridge has the same address on every host.
            self._shell(
                pid,
                f"echo host{number} >/proc/sys/kernel/hostname; ip link set lo up;"
                "ip link add docker0 type veth peer name container;"
                "ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up;"
                f"ip link set container up; ip addr add {address}/24 dev eth0; ip link set eth0 up",
            )
        self.agent = Path(self.enter_context(tempfile.TemporaryDirectory()), "agent")
        cases = "".join(f"{a}) pid={pid};; " for a, pid in zip(self.addresses, self._pids))
        self.agent.write_text(
            f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\n'
            f"case $1 in {cases}*) exit 1;; esac; shift\n"
            f"exec env -i PATH={shlex.quote(os.defpath)} HOME=/tmp "
            f'{shutil.which("nsenter")} -t $pid -n -u sh -c "cd /; $*"\n'
        )
        self.agent.chmod(0o755)

    def on(self, number):
        """What goes in front of a command, to run it on that host."""
        return ["nsenter", "-t", str(self._pids[number]), "-n", "-u"]

    @property
    def mpi_environment(self):
        """Makes a launcher use our agent in place of ssh, and MPI use the links."""
        return {
            "PRTE_MCA_plm_ssh_agent": str(self.agent),
            "OMPI_MCA_plm_rsh_agent": str(self.agent),
            "OMPI_MCA_pml": "ob1",
            "HYDRA_LAUNCHER_EXEC": str(self.agent),
            "I_MPI_HYDRA_BOOTSTRAP_EXEC": str(self.agent),
            "I_MPI_HYDRA_IFACE": "eth0",
        }

    def cut(self, number):
        self._shell(self._switch, f"ip link set port{number} nomaster")

    def shape(self, gigabits):
        """Limits what each host can send in a second."""
        for pid in self._pids:
            limits = f"rate {gigabits}gbit burst {max(128, int(128 * gigabits))}kb latency 20ms"
            self._shell(pid, f"tc qdisc replace dev eth0 root tbf {limits}")

    def processes(self, number):
        """The processes on a host. Only what the test has started can be in its namespace."""
        namespace, found = os.readlink(f"/proc/{self._pids[number]}/ns/net"), []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with contextlib.suppress(OSError):
                if os.readlink(link) == namespace and int(link.parts[2]) not in self._pids:
                    found.append(int(link.parts[2]))
        return found

    def _end_leftovers(self):
        for number in range(len(self._pids)):
            for pid in self.processes(number):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def _namespace(self):
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.callback(holder.communicate)
        assert holder.stdout.readline(), "could not make a namespace"
        return holder.pid

    def _shell(self, pid, script):
        subprocess.run(
            ["nsenter", "-t", str(pid), "-n", "-u", "sh", "-ec", script], check=True, timeout=30
        )
