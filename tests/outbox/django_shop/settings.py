import os

import sqlalchemy as sa


def database(text):
    url = sa.make_url(text)
    backend = url.get_backend_name().replace("mariadb", "mysql")
    if backend == "sqlite":
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": url.database,
            "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 60},
            "TEST": {"NAME": f"{url.database}.test"},
        }
    if backend == "mysql":
        import pymysql

        pymysql.install_as_MySQLdb()
    query = dict(url.query)
    host, port = url.host, url.port
    if host is None:  # a primary and its standby
        hosts, ports = zip(*(each.split(":") for each in query.pop("host")), strict=True)
        host, port = ",".join(hosts), ",".join(ports)
    return {
        "ENGINE": f"django.db.backends.{backend}",
        "NAME": url.database,
        "USER": url.username,
        "PASSWORD": url.password or "",
        "HOST": host,
        "PORT": port,
        "OPTIONS": query,
    }


DATABASES = {
    "default": database(os.environ["DATABASE_URL"]),
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": "other.db"},
}
AMQPG_OUTBOX = {
    "AMQP_URL": os.environ["AMQP_URL"],
    "EXCHANGE": "shop.events",
    "DATABASES": os.environ.get("SHOP_DATABASES", "default").split(),
    "SUBSCRIBERS": {"shop.billing": {"retry_delays": [0.01]}},
}
INSTALLED_APPS = [
    *(f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "messages")),
    "amqpg_outbox.django",
    "tests.outbox.django_shop",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
ROOT_URLCONF = "tests.outbox.django_shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ALLOWED_HOSTS = ["127.0.0.1"]
SECRET_KEY = "only for tests"
STATIC_URL = "/static/"
