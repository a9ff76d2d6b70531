"""A child's own side: import the handler, then deliver each check that the supervisor sends."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection


def _end_with_supervisor(lifeline: int, channel: int) -> None:
    """A process and not a thread, since a handler can hang while it holds the interpreter."""
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
    os.set_inheritable(channel, False)


def _serve(channel: Connection) -> None:
    # Imported after the fork, so that the watcher stays small.
    from claimcheck.consuming.delivery import Delivery
    from claimcheck.consuming.lambda_entry import handler_in, load
    from claimcheck.consuming.outside.child import LEASED
    from claimcheck.consuming.outside.printing import telemetry_for
    from claimcheck.consuming.worker import Worker
    from claimcheck.core.clients import Clients

    program = channel.recv()
    config, telemetry = program.config, telemetry_for(program)
    try:
        handler = handler_in(load(program.handler, program.root))
    except BaseException:
        channel.send(traceback.format_exc())  # no claim has been read, so it can quote none
        return
    clients = Clients.for_function(config.timeout_seconds, announce=config.announce)
    worker = Worker(handler, config, clients, telemetry)
    channel.send(None)
    while True:
        record, deadline, token = channel.recv()
        delivery = Delivery(worker, record, deadline, token, lambda: channel.send(LEASED))
        channel.send(delivery.deliver().retry_after)


if __name__ == "__main__":
    _end_with_supervisor(int(sys.argv[2]), int(sys.argv[1]))
    with suppress(EOFError, BrokenPipeError):
        _serve(Connection(int(sys.argv[1])))
