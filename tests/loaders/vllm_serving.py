"""The workers' protocol: one JSON request a line on stdin, one JSON answer a line on stdout.

The process that has imported vLLM only supervises. A fork of it does the loading, and is replaced
when it dies, hangs or has grown, so that no request can spoil more than its own answer.
"""

import json
import multiprocessing
import os
import resource
import sys

SECONDS = 300
GROWTH_KIB = 1024 * 1024


def take_stdout():
    """A private copy of stdout. Whatever else is printed from now on goes to stderr."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return answers


def verdict(name, detail):
    return {"verdict": name, "detail": " ".join(detail.split())[:300]}


def serve(answers, greeting, judge):
    print(json.dumps(greeting), file=answers)
    loader = None
    for line in sys.stdin:
        loader = loader or _Loader(judge)
        answer, spent = loader.ask(line)
        print(json.dumps(answer), file=answers)
        if spent:
            loader.stop()
            loader = None
    if loader:
        loader.stop()


class _Loader:
    def __init__(self, judge):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._answer_all, args=(theirs, judge), daemon=True
        )
        self._process.start()
        theirs.close()

    def ask(self, line):
        """The answer, and whether this process should be replaced."""
        try:
            self._pipe.send(line)
            if self._pipe.poll(SECONDS):
                return self._pipe.recv()
            cause = f"no answer in {SECONDS} s"
        except (EOFError, OSError):
            cause = "the loading process died"
        return verdict("unsupported", f"harness: {cause}"), True

    def stop(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _answer_all(self, pipe, judge):
        self._pipe.close()
        limit = _peak_memory() + GROWTH_KIB
        while True:
            try:
                line = pipe.recv()
            except EOFError:
                return
            try:
                answer = judge(json.loads(line))
            except Exception as error:
                answer = verdict("unsupported", f"harness: {type(error).__name__}: {error}")
            pipe.send((answer, _peak_memory() > limit))


def _peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
