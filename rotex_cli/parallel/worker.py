"""A local worker's main loop: pickled tasks on standard input, results on standard output."""

import errno
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import BinaryIO

from rotex_cli.parallel.executors import run_task
from rotex_cli.parallel.process_pool import READY_BYTE


def _receive_requests(request_pipe: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            requests.put(pickle.load(request_pipe))
    finally:
        os._exit(0)  # the parent has finished or died, so the running task is abandoned


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    response_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keeps decoders' output out of the pipe
    # On Windows, loading a DLL blocks while another thread reads standard input.
    request_pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive_requests, args=(request_pipe, requests), daemon=True).start()
    response_pipe.write(READY_BYTE)
    while True:
        response_pipe.flush()
        response: object
        try:
            response = run_task(*pickle.loads(requests.get()))
        except MemoryError:
            os._exit(errno.ENOMEM)  # the parent then isolates the file and skips it
        except Exception as error:
            error.add_note(traceback.format_exc())
            response = error
        pickle.dump(response, response_pipe)


if __name__ == "__main__":
    main()
