import contextlib
import json
import ssl
import subprocess
import sys

import pytest
import trustme

from tests.support.management import API
from tests.support.peer import Peer
from tests.support.waiting import eventually


class Watched:
    """The broker of `watched.py`."""

    def __init__(self, process, trust):
        self._process = process
        self.trust = trust
        vars(self).update(json.loads(process.stdout.readline()))
        self.api = API(
            self.management_url, "test", tls=trust if "https" in self.status_url else None
        )
        self._idle = self.report()["alive"]

    def report(self, action=""):
        """After calling the `Broker` method of that name, if any. It fails on a leak."""
        self._process.stdin.write(f"{action}\n".encode())
        self._process.stdin.flush()
        report = json.loads(self._process.stdout.readline())
        if report["leaked"]:  # no assertion, which `eventually` would try again
            pytest.fail(f"these died in cycles: {report['leaked']}")
        return report

    def check_all_is_freed(self):
        def is_idle():
            assert self.report()["alive"] == self._idle
            return True

        eventually(is_idle)


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = tmp_path_factory.mktemp("tls") / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)

    @contextlib.contextmanager
    def watch(**options):
        options = {"data_dir": None, "https": False, "certificate": str(certificate), **options}
        command = [sys.executable, "-m", "tests.broker.cycles.watched", json.dumps(options)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield Watched(process, trust)
            finally:
                process.kill()

    return watch


@pytest.fixture(scope="module", params=["memory", "disk"])
def watched(request, watch, tmp_path_factory):
    """One speaks HTTPS, and the other has a data directory."""
    on_disk = request.param == "disk"
    options = {"data_dir": str(tmp_path_factory.mktemp("data"))} if on_disk else {"https": True}
    with watch(**options, handshake_timeout=60) as broker:
        yield broker


@pytest.fixture
def broker(watched):
    """With the vhost "test". When that is deleted, all that the test made must be freed."""
    watched.api.put("vhosts/{v}")
    yield watched
    watched.api.delete("vhosts/{v}")
    watched.check_all_is_freed()


@pytest.fixture
def dial(broker):
    """Makes a `Peer` that has sent nothing yet."""
    with contextlib.ExitStack() as peers:
        yield lambda tls=False: peers.enter_context(
            Peer(broker.tls_url, broker.trust) if tls else Peer(broker.url)
        )


@pytest.fixture
def channel(dial):
    return dial().open("test").channel(confirm=True)
