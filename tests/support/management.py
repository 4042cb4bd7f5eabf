"""A small client of RabbitMQ's management API, on the standard library alone."""

import base64
import http.client
import json
from dataclasses import dataclass, replace
from urllib.parse import quote, urlsplit


def escaped(name):
    return quote(name, "", errors="surrogateescape")


@dataclass
class Answer:
    status: int
    phrase: str
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        return self.status, self.json["error"], self.json["reason"]


@dataclass(frozen=True)
class API:
    """In a path, `{v}` stands for the virtual host."""

    url: str
    vhost: str = "/"
    login: str | None = "guest:guest"
    tls: object = None

    def using(self, login):
        return replace(self, login=login)

    def connection(self):
        address = urlsplit(self.url).netloc
        if self.tls:
            return http.client.HTTPSConnection(address, context=self.tls)
        return http.client.HTTPConnection(address)

    def headers(self):
        headers = {"Content-Type": "application/json"}
        if self.login is not None:
            headers["Authorization"] = "Basic " + base64.b64encode(self.login.encode()).decode()
        return headers

    def request(self, method, path, body=None, headers=None):
        """A dict or a list is sent as JSON, and anything else as it is."""
        if isinstance(body, (dict, list)):
            body = json.dumps(body)
        target = "/api/" + path.replace("{v}", escaped(self.vhost))
        client = self.connection()
        try:
            client.request(method, target, body, self.headers() | (headers or {}))
            response = client.getresponse()
            return Answer(response.status, response.reason, response.headers, response.read())
        finally:
            client.close()

    def _succeeding(self, method, path, body=None):
        __tracebackhide__ = True
        answer = self.request(method, path, body)
        assert answer.status < 300, f"{method} {path}: {answer.status} {answer.data}"
        return answer

    def get(self, path):
        return self._succeeding("GET", path).json

    def put(self, path, body=None):
        return self._succeeding("PUT", path, body).status

    def post(self, path, body=None):
        answer = self._succeeding("POST", path, body)
        return answer.json if answer.data else answer.status

    def delete(self, path):
        return self._succeeding("DELETE", path).status

    # What many tests need

    def declare(self, queue, **arguments):
        body = {
            "durable": True,
            "arguments": {k.replace("_", "-"): v for k, v in arguments.items()},
        }
        return self.put(f"queues/{{v}}/{escaped(queue)}", body)

    def publish(self, key, payload="hello", exchange="amq.default", **properties):
        """Return whether it was routed."""
        path = f"exchanges/{{v}}/{escaped(exchange)}/publish"
        return self.post(path, message(key, payload, properties=properties))["routed"]

    def fetch(self, queue, count=10, ackmode="ack_requeue_false", **more):
        body = {"count": count, "ackmode": ackmode, "encoding": "auto", **more}
        return self.post(f"queues/{{v}}/{escaped(queue)}/get", body)

    def payloads(self, queue, **options):
        return [message["payload"] for message in self.fetch(queue, **options)]


def message(key, payload="hello", **more):
    """The body of a publish."""
    plain = {"properties": {}, "payload_encoding": "string"}
    return {"routing_key": key, "payload": payload, **plain, **more}
