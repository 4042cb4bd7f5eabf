"""The console over HTTPS, and behind nginx."""

import subprocess

import pytest
import trustme

from amqpg.broker import BrokerTLS, User
from tests.support.processes import is_listening, reserved_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.interop

USERS = [User("guest", "guest", tags=("administrator",)), User("ops", "x", tags=("management",))]
QUEUES = {"queues": [{"name": "a/b c"}]}

# With a path after its address, proxy_pass turns %2F into a slash. It replaces Host too.
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate {pem}; ssl_certificate_key {pem};
    proxy_set_header X-Forwarded-For $remote_addr;
    proxy_set_header X-Forwarded-Host $http_host;
    location /broker/ {{ proxy_pass {console}; }}
  }}
}}
"""


@pytest.fixture
def pem(tmp_path):
    path = tmp_path / "pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return path


def publishes_and_looks(page):
    page.click("a/b c")
    page.click("Publish")
    page.fill(body="from afar")
    page.confirm("Publish")
    page.click("Look")
    page.shows(".message", "from afar")


def test_over_https(start, page, pem):
    tls = BrokerTLS(pem, port=0)
    broker = start(
        management_port=0, management_host="0.0.0.0", tls=tls, users=USERS, definitions=QUEUES
    )
    page.log_in(f"https://127.0.0.1:{broker.management_port}/", "ops", "x")
    publishes_and_looks(page)


def test_behind_a_proxy_under_a_prefix(start, page, pem, tmp_path):
    broker = start(management_port=0, users=USERS, definitions=QUEUES)
    with reserved_port() as port:
        config = tmp_path / "nginx.conf"
        config.write_text(NGINX.format(port=port, pem=pem, console=broker.management_url))
        command = ["/usr/sbin/nginx", "-e", "stderr", "-p", tmp_path, "-c", config]
        with subprocess.Popen(command) as nginx:
            try:
                eventually(lambda: is_listening(port))
                page.log_in(f"https://127.0.0.1:{port}/broker/", state="Login refused")
                page.log_in(None, "ops", "x")
                publishes_and_looks(page)
            finally:
                nginx.terminate()
