"""Who is asking the API, and whether they meant to."""

from __future__ import annotations

from urllib.parse import urlsplit

from werkzeug import Request

from amqpg.broker.http.api.errors import APIError, LoginRequired
from amqpg.broker.http.visitors import admit, basic_login
from amqpg.broker.protocol.context import Context


def check_same_origin(request: Request) -> None:
    """A browser adds the login that it knows to any request, whichever page has made it.

    But it also says which page that was. Other programs send neither of these headers.
    """
    site, origin = request.headers.get("Sec-Fetch-Site"), request.origin
    if site is not None:
        is_ours = site in ("same-origin", "none")
    else:  # browsers leave that header out over plain HTTP
        hosts = {request.headers.get(name) for name in ("Host", "X-Forwarded-Host")}
        page = origin or request.referrer
        is_ours = page is None or _host_of(page) in hosts
    if not is_ours:
        raise APIError(403, "forbidden", "a page of another site made this request")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).netloc or "nowhere"
    except ValueError:
        return "nowhere"


def logged_in_user(context: Context, request: Request) -> str:
    login = basic_login(request.environ)
    if login is None:
        raise LoginRequired("Log in as one of the broker's users")
    if not admit(context, login, request.environ, "management"):
        raise LoginRequired("Login failed")
    return login.username
