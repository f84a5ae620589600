"""Runs the function that `sys.argv[1]` names, which starves a supervisor of descriptors."""

import os
import resource
import socket
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import concordia.supervisor.process.process  # noqa: F401 (an import needs descriptors)
from concordia import control
from concordia.events import Events
from concordia.settings import Settings
from concordia.supervisor import Supervisor


@contextmanager
def exhaust_descriptors():
    with ExitStack() as descriptors:
        with suppress(OSError):
            while True:
                descriptors.callback(os.close, os.dup(0))
        yield


def accept_after_transient_emfile():
    with supervisor:
        with exhaust_descriptors():
            supervisor.start()
            time.sleep(0.5)
        deadline = time.monotonic() + 60
        while not supervisor.get_status() and time.monotonic() < deadline:
            time.sleep(0.01)
        print([status.pid for status in supervisor.get_status()] == [os.getpid()])


def accept_during_persistent_emfile():
    with supervisor, exhaust_descriptors():
        supervisor.start()
        print(shim.recv(1))


def query_after_transient_emfile():
    prefix = control._get_socket_prefix()
    control._get_socket_prefix = lambda: prefix
    server = control.Server(supervisor)
    with ExitStack() as stack:
        with exhaust_descriptors():
            stack.enter_context(server)
            time.sleep(0.5)
        print([client.get_status() for client in control.discover(os.getpid())])


resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
supervisor = Supervisor(Settings(), Events(Settings()))
shim = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
shim.settimeout(60)
shim.connect("\0" + supervisor.address)
globals()[sys.argv[1]]()
