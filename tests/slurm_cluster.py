"""A real Slurm of two nodes, on loopback."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess

from support import absent
from written_runs import wait_until

_CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@contextlib.contextmanager
def cluster(folder):
    """Yields the environment in which Slurm's commands reach it."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    if not shutil.which("slurmctld", path=path):
        absent("Slurm")
    with contextlib.ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)
        ]
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(
        _CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder)
    )
    for name in ("state", "n1", "n2"):
        (folder / name).mkdir()
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        for daemon in (["slurmctld"], ["slurmd", "-N", "n1"], ["slurmd", "-N", "n2"]):
            process = stack.enter_context(
                subprocess.Popen([*daemon, "-D"], env=env, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.terminate)
        stack.callback(wait_until, lambda: not call(env, "squeue", "-h"))
        stack.callback(call, env, "scancel", "--me")
        wait_until(lambda: call(env, "sinfo", "-h", "-p", "usual", "-o", "%D %t") == "2 idle")
        yield env


def call(env, *words):
    return subprocess.run(words, env=env, capture_output=True, text=True).stdout.strip()
