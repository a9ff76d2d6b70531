"""A child's own side: import the handler, then deliver each check that the supervisor sends."""

import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from claimcheck.s3.files import remove_abandoned_folders


def _end_with_supervisor(lifeline: int, channel: int) -> None:
    """A process and not a thread, since a handler can hang while it holds the interpreter."""
    child = os.getpid()  # which also names its group
    if os.fork() == 0:
        try:
            os.close(channel)
            os.read(lifeline, 1)
            os.setpgid(0, 0)  # the watcher outlives the group, to remove the payload's file
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)
            while os.getppid() == child:
                time.sleep(0.01)
            remove_abandoned_folders()
        finally:
            os._exit(0)
    os.close(lifeline)
    os.set_inheritable(channel, False)


def _serve(channel: Connection) -> None:
    # Imported after the fork, so that the watcher stays small.
    from claimcheck.runtime.attempt import Setup
    from claimcheck.runtime.delivery import Delivery
    from claimcheck.runtime.entry import handler_in, load
    from claimcheck.runtime.worker.child import LEASED, TaggingTelemetry, TerminalTelemetry

    program = channel.recv()
    config = program.config
    telemetry = (TerminalTelemetry if program.for_terminal else TaggingTelemetry)(config)
    try:
        handler = handler_in(load(program.handler, program.root))
    except BaseException:
        channel.send(traceback.format_exc())  # no claim has been read, so it can quote none
        return
    setup = Setup.on_aws(handler, config, telemetry)
    channel.send(None)
    while True:
        record, deadline, token = channel.recv()
        delivery = Delivery(setup, record, deadline, token, lambda: channel.send(LEASED))
        channel.send(delivery.deliver().retry_after)


if __name__ == "__main__":
    _end_with_supervisor(int(sys.argv[2]), int(sys.argv[1]))
    with suppress(EOFError, BrokenPipeError):
        _serve(Connection(int(sys.argv[1])))
