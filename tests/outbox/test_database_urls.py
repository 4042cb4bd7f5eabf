"""The command takes the URL that an application has, and keeps to what it says of TLS."""

import ssl

import pytest
import sqlalchemy as sa
import trustme
from click.testing import CliRunner

from amqpg_outbox.cli import main
from amqpg_outbox.cli.database_url import create_engine
from tests.support.databases import USE_MYSQL
from tests.support.processes import reserved_port


def status(url):
    return CliRunner().invoke(main, ["status", "--database-url", url], catch_exceptions=False)


def respelled(url, scheme, query=""):
    return f"{scheme}://{url.partition('://')[2]}{query}"


def test_other_spellings_reach_the_database(shop, database_url, dialect):
    shop.add(1)
    for scheme, query in {
        "sqlite": [("sqlite+aiosqlite", "")],
        "postgresql": [
            ("postgres", "?sslmode=disable"),
            ("postgresql", ""),
            ("postgresql+asyncpg", "?ssl=prefer&prepared_statement_cache_size=0"),
            ("postgresql+psycopg_async", ""),
        ],
        "mariadb": [
            ("mysql", "?ssl-mode=PREFERRED"),
            ("mysql+aiomysql", "?charset=utf8mb4"),
            ("mysql+asyncmy", "?ssl_mode=preferred"),
        ],
    }[dialect]:
        assert "pending     1" in status(respelled(database_url, scheme, query)).output


@pytest.mark.interop
@pytest.mark.parametrize("dialect", ["postgresql", "mariadb"])
def test_a_server_that_cannot_give_the_tls_asked_for_is_not_used(shop, database_url, dialect):
    queries = {
        "postgresql": ["ssl=true", "ssl=require", "sslmode=require"],
        "mariadb": ["ssl=true", "ssl-mode=VERIFY_CA", "sslMode=VERIFY_IDENTITY"],
    }[dialect]
    if dialect == "mariadb":  # MySQL has a certificate of its own making, and MariaDB none
        required = status(f"{database_url}?ssl-mode=REQUIRED")
        assert required.exit_code == (0 if USE_MYSQL else 3)
    for query in queries:
        assert status(f"{database_url}?{query}").exit_code == 3


@pytest.mark.parametrize(
    "query, verifies, checks_name",
    [
        ("ssl-mode=REQUIRED", False, False),
        ("ssl-mode=REQUIRED&ssl-ca={ca}", True, False),
        ("ssl-mode=VERIFY_CA&ssl_ca={ca}", True, False),
        ("sslmode=verify-full", True, True),
        ("ssl=true", True, True),
        ("ssl_ca={ca}", True, True),
        ("ssl_ca={ca}&ssl_check_hostname=false", True, False),
        ("ssl_ca={ca}&ssl_verify_cert=true", True, False),
        ("ssl-mode=PREFERRED&ssl_verify_identity=true", True, True),
    ],
)
def test_mysqls_tls_parameters_make_one_context(query, verifies, checks_name, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca")
    engine = create_engine("mysql://u@127.0.0.1/db?" + query.format(ca=tmp_path / "ca"))

    @sa.event.listens_for(engine, "do_connect")
    def look(dialect, record, arguments, parameters):
        raise LookupError(parameters["ssl"])

    with pytest.raises(LookupError) as caught:
        engine.connect()
    [context] = caught.value.args
    assert (context.verify_mode == ssl.CERT_REQUIRED, context.check_hostname) == (
        verifies,
        checks_name,
    )
    assert "{ca}" not in query or context.cert_store_stats()["x509_ca"] == 1


@pytest.mark.parametrize(
    "url, complaint",
    [
        ("mysql://{at}?ssl-mode=SOMETIMES", "ssl-mode is not understood"),
        ("mysql://{at}?requireSSL=true", "requireSSL is not understood"),
        ("mysql://{at}?tls=true", "tls"),
        ("mysql://{at}?ssl=true&ssl-mode=DISABLED", "turns it off"),
        ("mysql://{at}?ssl-mode=REQUIRED&ssl-mode=DISABLED", "more than once"),
        ("mysql://{at}?ssl-ca=/missing", "ssl-ca"),
        ("mysql://{at}?connect_timeout=soon", "soon"),
        ("mysql://{at}?charset=klingon", "cannot be used"),
        ("postgres://{at}?ssl=true&sslmode=disable", "contradict"),
        ("postgres://{at}?ssl=sometimes", "sometimes"),
        ("postgres://{at}?tls=true", "tls"),
        ("postgres://{at}?connect_timeout=soon", "soon"),
        ("postgres://u:s3cret@127.0.0.1:port/db", "is not like"),
        ("sqlite://{at}", "cannot be used"),
        ("redis://{at}", "redis is not supported"),
    ],
)
def test_a_url_that_cannot_be_kept_to_gets_one_line(url, complaint):
    with reserved_port() as port:
        result = status(url.format(at=f"u:s3cret@127.0.0.1:{port}/db"))
    [line] = result.output.splitlines()
    assert result.exit_code != 0
    assert complaint in line
    assert "s3cret" not in line
