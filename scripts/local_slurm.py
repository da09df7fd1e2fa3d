"""Run a command against a private Slurm on loopback: `python scripts/local_slurm.py [COMMAND ...]`.

It needs Linux and the programs of Debian's slurmctld, slurmd, slurm-client and munge. The daemons run as the
current user, with their own key and ports, and stop when COMMAND (by default a shell) exits. The two nodes
are two slurmd processes on this machine, named by their addresses so that ranks can connect to them.
"""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

NODES = ("127.0.0.1", "127.0.0.2")
NODE_CPUS = 8
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "scancel", "sinfo", "squeue")
TIMEOUT_SECONDS = 60
CONFIG = """\
ClusterName=local
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=ALL Default=YES
PartitionName=no_requeue Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@contextmanager
def run_slurm() -> Iterator[dict[str, str]]:
    """Start the daemons, and yield the environment in which Slurm's commands use them."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    environment["PATH"] += ":/usr/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=environment["PATH"])]:
        sys.exit(f"Not found: {', '.join(missing)}. Install slurmctld, slurmd, slurm-client and munge.")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        environment["SLURM_CONF"] = str(write_config(directory))
        log_path = directory / "daemons.log"
        log = stack.enter_context(log_path.open("w"))

        def start_daemon(*command: str) -> None:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        def read_output(*command: str) -> str:
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

        def wait_until(is_ready: Callable[[], bool]) -> None:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not is_ready():
                if time.monotonic() > deadline:
                    sys.exit(f"Slurm was not ready after {TIMEOUT_SECONDS} s:\n{log_path.read_text()}")
                time.sleep(0.2)

        (directory / "munge.key-file").touch(0o600)
        (directory / "munge.key-file").write_bytes(os.urandom(128))
        files = (
            f"--{name}={directory}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")
        )
        # Without --force, munged requires a socket directory that every user can enter.
        start_daemon("munged", "--foreground", "--force", *files)
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        for node in NODES:
            start_daemon("slurmd", "-D", "-N", node)
        wait_until(
            lambda: read_output("sinfo", "-hN", "-p", "main", "-o", "%t").split() == ["idle"] * len(NODES)
        )
        try:
            yield environment
        finally:
            read_output("scancel", "--me")
            wait_until(lambda: not read_output("squeue", "--noheader"))


def write_config(directory: Path) -> Path:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(1 + len(NODES))]
        controller_port, *node_ports = (server.getsockname()[1] for server in servers)
    host = socket.gethostname().partition(".")[0]
    nodes = "\n".join(
        f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs={NODE_CPUS}"
        for node, port in zip(NODES, node_ports, strict=True)
    )
    path = directory / "slurm.conf"
    path.write_text(
        CONFIG.format(
            host=host, port=controller_port, user=getpass.getuser(), directory=directory, nodes=nodes
        )
    )
    return path


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with run_slurm() as environment:
        return subprocess.call(sys.argv[1:] or [os.environ.get("SHELL", "sh")], env=environment)


if __name__ == "__main__":
    sys.exit(main())
