"""A worker with no transport, and a client that speaks the protocol by hand."""

import socket
from concurrent.futures import Future

import msgspec
import pytest

from eagerly.service import _messages as m
from eagerly.service._addresses import Address
from eagerly.service._channel import MARK, PREFIX, encode
from eagerly.service._remote import Link
from tests.servers import TOKEN


class DirectLink(Link):
    """Calls a session on the caller's thread, and notes each request."""

    label = "direct"

    def __init__(self, worker):
        self.session, self.requests = worker.open(), []

    def send(self, request, payload=None):
        request = msgspec.msgpack.decode(encode(request), type=m.AnyRequest)
        self.requests.append(request)
        payload = payload() if callable(payload) else payload
        future = Future()
        copy = None if payload is None else payload.copy()
        future.set_result(self.session.handle(request, copy))
        return future

    def export(self, request, target):
        return lambda: self.session.handle(request)[1]

    def close(self):
        self.failure = "closed"
        self.session.close()


@pytest.fixture
def direct():
    from eagerly.ops._remote._sharing import WorkerDevice

    devices = []

    def connect(worker):
        devices.append(WorkerDevice(DirectLink(worker)))
        return devices[-1]

    yield connect
    for device in devices:
        device.close()


class RawClient:
    def __init__(self, server):
        address = Address.parse(server.address)
        self.socket = socket.create_connection((address.host, address.port), 30)
        self._file = self.socket.makefile("rb")

    @staticmethod
    def frame(message, payload=b"", number=1):
        header = message if isinstance(message, bytes) else encode(message)
        return PREFIX.pack(MARK, number, len(header), len(payload)) + header + payload

    def receive(self):
        """The next message, or None at the end of the stream."""
        while prefix := self._file.read(PREFIX.size):
            _, _, length, nbytes = PREFIX.unpack(prefix)
            if length:
                header, self.payload = self._file.read(length), self._file.read(nbytes)
                return msgspec.msgpack.decode(header, type=m.Reply | m.Welcome | m.Goodbye)

    def ask(self, message, payload=b""):
        self.socket.sendall(self.frame(message, payload))
        return self.receive()

    def greet(self, name=""):
        assert isinstance(self.ask(m.Hello(m.VERSION, TOKEN, name)), m.Welcome)
        return self

    def close(self):
        self._file.close()
        self.socket.close()


@pytest.fixture
def raw():
    clients = []

    def connect(server):
        clients.append(RawClient(server))
        return clients[-1]

    connect.frame = RawClient.frame
    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def worker(server):
    with server.connect() as device:
        yield device
