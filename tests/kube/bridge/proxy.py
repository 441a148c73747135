"""A loopback proxy to the tests' own API server, which can lose, delay and replace replies."""

import contextlib
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`intercept(request)` sees each request, and returns True if it has dealt with it."""

    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), Request)
        self.endpoint = endpoint
        self.intercept = lambda request: False
        self.watches_cut = 0
        """Raise it to cut each open watch in the middle of its next event."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Its client is killed, and its watches are cut, on purpose.


class Request(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.server.intercept(self):
            self.relay()

    do_GET = do_POST = do_PATCH = serve

    @contextlib.contextmanager
    def forwarded(self):
        headers = {name: self.headers[name] for name in ("Authorization", "Content-Type")}
        with self.server.endpoint.connect() as connection:
            connection.request(self.command, self.path, self.body, headers)
            yield connection.getresponse()

    def relay(self, rewrite=bytes):
        cut, watching = self.server.watches_cut, "watch=1" in self.path
        with self.forwarded() as reply, contextlib.suppress(http.client.HTTPException):
            self.send_response(reply.status)
            self.end_headers()
            for line in reply:
                if watching and cut != self.server.watches_cut:
                    self.wfile.write(line[:20])
                    return
                self.wfile.write(rewrite(line))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() + b"\n")
        return True
