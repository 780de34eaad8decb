"""A private Slurm cluster of one node, which listens on loopback alone."""

import getpass
import os
import re
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# The daemons bind the address of the host's name, so they are told that it is localhost.
HOST_NAME = """#include <string.h>
int gethostname(char *name, size_t room) { strncpy(name, "localhost", room); return 0; }
"""
CONFIGURATION = """ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits until its credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
KillWait=2
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MaxArraySize=4
NodeName=localhost CPUs=8
PartitionName=main Nodes=localhost Default=YES
PartitionName=other Nodes=localhost
"""


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return found


class Cluster:
    def __init__(self, folder):
        # Nothing of a cluster that the tests themselves run on may reach this one's clients.
        self.environment = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{os.environ['PATH']}:/usr/sbin",
        }

    def __call__(self, *command, check=True):
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=60, check=False
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def jobs(self, states="all"):
        """By id, which is ARRAY_TASK for a task of an array."""
        listed = self("squeue", "--noheader", "--array", "-t", states, "-o", "%i|%T|%P|%k")
        return {job: tuple(rest) for job, *rest in (row.split("|") for row in listed.splitlines())}

    def queued(self):
        return self.jobs("pending,running,completing")

    def set_partitions(self, state):
        for name in ("main", "other"):
            self("scontrol", "update", f"PartitionName={name}", f"State={state}")

    def drain(self):
        wait_until(lambda: not self.queued(), pause=0.2)

    def clear(self):
        for job in self.queued():
            self("scancel", job, check=False)
        self.drain()


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


def listeners(port):
    """The addresses that listen on a port, as the kernel spells them."""
    tables = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
    return re.findall(rf"^ *\d+: (\w+):{port:04X} \w+:\w+ 0A ", tables, re.MULTILINE)


@contextmanager
def daemon(folder, environment, *command):
    log = folder / f"{command[0]}.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, cwd=folder, stdout=file, stderr=file) as process,
    ):
        try:
            yield process
        except BaseException:
            print(log.read_text())
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


@contextmanager
def cluster():
    # Not pytest's folder: a socket's path must be short, and munged wants it open to all.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as running:
        folder, ports = Path(name), free_ports()
        folder.chmod(0o755)
        slurm = Cluster(folder)
        for own in ("state", "spool"):
            (folder / own).mkdir(0o700)
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(folder=folder, ports=ports, user=getpass.getuser())
        )
        (folder / "host.c").write_text(HOST_NAME)
        slurm("cc", "-shared", "-fPIC", "-o", folder / "host.so", folder / "host.c")
        slurm("mungekey", "--create", f"--keyfile={folder}/munge.key")
        environment = slurm.environment | {"LD_PRELOAD": str(folder / "host.so")}

        def start(*command, is_ready):
            process = running.enter_context(daemon(folder, environment, *command))
            wait_until(lambda: is_ready() or process.poll() is not None)
            assert process.poll() is None

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = folder / "munge.socket"
        start("munged", "--foreground", f"--socket={munge}", *files, is_ready=munge.exists)
        for program, port in zip(("slurmctld", "slurmd"), ports, strict=True):
            start(program, "-D", is_ready=lambda port=port: listeners(port))
            assert listeners(port) == ["0100007F"], f"{program} listens beyond 127.0.0.1"
        wait_until(lambda: slurm("sinfo", "--noheader", "-o", "%T").split() == ["idle"])
        running.callback(slurm.clear)
        yield slurm
