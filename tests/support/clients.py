"""Clients that keep a server under load, while a test or a benchmark changes things."""

import threading

from tests.support.streams import Stream


class Clients:
    """Each sends its request again as soon as it has the answer."""

    def __init__(self, server, bodies):
        self.streams, self._stop = [], threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(server, b)) for b in bodies]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self, server, body):
        while not self._stop.is_set():
            self.streams.append(Stream(server, body).join())
