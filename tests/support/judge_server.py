"""A chat-completions endpoint on this machine, whose replies a test decides."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def judge_server(reply):
    """`reply(texts)` gives the judge's words, or a (status, body) of its own. Yields the address and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            texts = json.loads(body["messages"][0]["content"].partition("\n\n")[2])
            requests.append({"path": self.path, "key": self.headers["Authorization"], "texts": texts, **body})
            answer = reply(texts)
            if not isinstance(answer, tuple):
                answer = 200, {"choices": [{"index": 0, "message": {"role": "assistant", "content": answer}}]}
            payload = json.dumps(answer[1]).encode()
            self.send_response(answer[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(payload)))
            self.end_headers()
            self.wfile.write(payload)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
    finally:
        server.shutdown()
        server.server_close()
