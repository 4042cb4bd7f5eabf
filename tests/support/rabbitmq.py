"""A throwaway RabbitMQ that listens on loopback only and shares nothing with an installed one.

`python -m tests.support.rabbitmq` runs one until Ctrl-C. Put its URL in AMQPG_TEST_RABBITMQ to
spare each test run the start.

AMQPG_TEST_RABBITMQ_RELEASE names a Debian release to take RabbitMQ from, in place of this
system: trixie has 4.0, and sid has 4.3.
"""

import contextlib
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import debian
from tests.support.processes import ProcessGroup, is_listening, reserved_port
from tests.support.waiting import eventually

# Debian's wrappers in /usr/sbin insist on the system's user and directories; these do not.
SCRIPTS = Path(os.environ.get("AMQPG_TEST_RABBITMQ_BIN", "/usr/lib/rabbitmq/bin"))
RELEASE = os.environ.get("AMQPG_TEST_RABBITMQ_RELEASE") or None
START_TIMEOUT = 100.0

_LOOPBACK_ONLY = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
_NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"
_SMALL_AND_UNPINNED = f"+P 65536 +stbt u {_NO_BUSY_WAIT}"


def version(release=RELEASE):
    """The version of the RabbitMQ that tests start, such as (4, 0)."""
    script = debian.root(release) / SCRIPTS.relative_to("/") / "rabbitmq-server"
    found = script.exists() and re.search(r"rabbitmq_server-(\d+)\.(\d+)", str(script.resolve()))
    if not found:
        raise FileNotFoundError(
            f"no RabbitMQ in {script.parent}; install Debian's rabbitmq-server, or set "
            "AMQPG_TEST_RABBITMQ_BIN to the scripts' directory in a rabbitmq_server-VERSION"
        )
    return int(found[1]), int(found[2])


class RabbitMQ:
    """One node, running inside a `with` block.

    `config` is more lines for rabbitmq.conf. `tls` is the paths of a CA certificate, a
    certificate and its key, and opens `tls_port`. `stock=True` leaves the virtual machine's flags
    as RabbitMQ ships them, for benchmarks. `beside` is a node whose epmd and cookie to share.
    `transient_queues=True` permits queues that are neither durable nor exclusive on 4.3 too.
    `release` is the Debian release to take it from. Files that it reads must be temporary ones.
    """

    def __init__(
        self,
        *,
        config="",
        tls=None,
        plugins=(),
        stock=False,
        beside=None,
        transient_queues=False,
        release=RELEASE,
    ):
        self.version = version(release)
        if self.version >= (4, 3):  # RabbitMQ's own builds refuse them, and Debian's does not.
            permit = str(transient_queues).lower()
            config += f"\ndeprecated_features.permit.transient_nonexcl_queues = {permit}"
        self._inside = debian.inside(release)
        self._config, self._tls, self._plugins = config, tls, plugins
        self._stock, self._beside = stock, beside
        self._server = None

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            self._prepare(cleanup)
            cleanup.callback(self.kill)
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}/"

    @property
    def pid(self):
        """The process id of the Erlang virtual machine."""
        return int((self.directory / "pid").read_text())

    def start(self):
        """Start the node, also after `kill()`: it keeps its ports and its data."""
        log = self.directory / "output.log"
        command = [*self._inside, SCRIPTS / "rabbitmq-server"]
        self._server = ProcessGroup(command, log=log, env=self._env)
        ports = [port for port in (self.port, self.tls_port) if port]
        with contextlib.suppress(AssertionError):
            eventually(
                lambda: not self._server.is_running or all(map(is_listening, ports)),
                START_TIMEOUT,
            )
        if not all(map(is_listening, ports)):
            raise RuntimeError(f"RabbitMQ did not start:\n{log.read_text()[-4000:]}")

    def kill(self):
        """SIGKILL the node."""
        if self._server is not None:
            self._server.kill()
            self._server = None
            eventually(lambda: not is_listening(self.port))

    def ctl(self, *arguments):
        """Run rabbitmqctl on this node and return its output."""
        command = [*self._inside, SCRIPTS / "rabbitmqctl", "--quiet", *map(str, arguments)]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=100)
        if done.returncode:
            raise RuntimeError(f"rabbitmqctl {arguments[0]} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def raise_alarm(self):
        self.ctl("set_vm_memory_high_watermark", "0")

    def clear_alarm(self):
        self.ctl("set_vm_memory_high_watermark", "0.4")

    def close_connections(self):
        """Close every client's connection with 320."""
        self.ctl("close_all_connections", "--global", "closed by a test")

    def _prepare(self, cleanup):
        self.directory = Path(tempfile.mkdtemp(prefix="amqpg-rabbitmq-"))
        cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)
        self.port = cleanup.enter_context(reserved_port())
        self.tls_port = cleanup.enter_context(reserved_port()) if self._tls else None
        self.node = f"rabbit{self.port}@localhost"
        if self._beside:
            self._epmd_port, self._cookie = self._beside._epmd_port, self._beside._cookie
        else:
            self._epmd_port, self._cookie = self._start_epmd(cleanup), secrets.token_hex()
        self._write_files()
        self._env = self._environment(distribution_port=cleanup.enter_context(reserved_port()))

    def _start_epmd(self, cleanup):
        port = cleanup.enter_context(reserved_port())
        command = [*self._inside, "epmd", "-address", "127.0.0.1", "-port", port]
        cleanup.enter_context(ProcessGroup(command, log=self.directory / "epmd.log"))
        eventually(lambda: is_listening(port))
        return port

    def _write_files(self):
        lines = [f"listeners.tcp.1 = 127.0.0.1:{self.port}"]
        if self._tls:
            authority, certificate, key = self._tls
            lines += [
                f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}",
                f"ssl_options.cacertfile = {authority}",
                f"ssl_options.certfile = {certificate}",
                f"ssl_options.keyfile = {key}",
            ]
        (self.directory / "rabbitmq.conf").write_text("\n".join([*lines, self._config, ""]))
        (self.directory / "enabled_plugins").write_text(f"[{','.join(self._plugins)}].\n")
        cookie = self.directory / ".erlang.cookie"
        cookie.touch(mode=0o600)
        cookie.write_text(self._cookie)

    def _environment(self, distribution_port):
        home = self.directory
        env = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": home,
            "ERL_AFLAGS": _LOOPBACK_ONLY,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": self._epmd_port,
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": distribution_port,
            "RABBITMQ_CONF_ENV_FILE": home / "rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": home / "rabbitmq.conf",
            "RABBITMQ_CONFIG_FILES": home / "conf.d",
            "RABBITMQ_ADVANCED_CONFIG_FILE": home / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": home / "enabled_plugins",
            "RABBITMQ_MNESIA_BASE": home / "data",
            "RABBITMQ_LOG_BASE": home / "log",
            "RABBITMQ_PID_FILE": home / "pid",
            "RABBITMQ_CTL_ERL_ARGS": _NO_BUSY_WAIT,
        }
        if not self._stock:
            env["RABBITMQ_SERVER_ERL_ARGS"] = _SMALL_AND_UNPINNED
        return {key: str(value) for key, value in env.items()}


@contextlib.contextmanager
def cluster(size=3, **first):
    """Yield the running nodes of one cluster. `first` are the options of the first node."""
    with contextlib.ExitStack() as cleanup:
        seed = cleanup.enter_context(RabbitMQ(**first))
        join = (
            "cluster_formation.peer_discovery_backend = classic_config\n"
            f"cluster_formation.classic_config.nodes.1 = {seed.node}"
        )
        agent = ["rabbitmq_management_agent"] if first.get("plugins") else []
        others = [
            cleanup.enter_context(RabbitMQ(config=join, beside=seed, plugins=agent))
            for _ in range(size - 1)
        ]
        seed.ctl("await_online_nodes", size)
        yield [seed, *others]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(KeyboardInterrupt), RabbitMQ() as rabbitmq:
        print(f"export AMQPG_TEST_RABBITMQ={rabbitmq.url}", flush=True)
        signal.pause()
