"""Who may log in to the server's broker, what they may touch, and who is there now."""

import hashlib
import hmac
import secrets

from forecourt import Account
from names import CHANGES, COMMANDS, SALES

from amqpg.broker import Kind

SERVER = "server"


class Logins:
    def __init__(self, sessions):
        self.server_key = secrets.token_hex(16)
        self._sessions = sessions
        self._connections = {}

    def issue_key(self, name, is_supervisor):
        """Make an account, or replace its key. Only the key's hash is kept."""
        key = secrets.token_hex(16)
        with self._sessions.begin() as session:
            session.merge(Account(name=name, key_hash=_hash(key), is_supervisor=is_supervisor))
        return key

    def authenticate(self, login):
        if login.username == SERVER:
            return hmac.compare_digest(_hash(login.password), _hash(self.server_key))
        with self._sessions() as session:
            account = session.get(Account, login.username)
        return account is not None and hmac.compare_digest(_hash(login.password), account.key_hash)

    def authorize(self, access):
        """A till cannot announce a change, read a command, or pass a sale off as another's."""
        if access.username == SERVER or access.action == "connect":
            return True
        if access.kind == "queue":  # Its own server-named queue, and direct reply-to.
            return access.name.startswith("amq.")
        allowed = [("read", CHANGES), ("write", COMMANDS), ("write", SALES + access.username)]
        return (access.action, access.name) in allowed

    def present(self):
        return sorted(set(self._connections.values()) - {SERVER})

    def note_event(self, event):
        """A till has up to two connections, and is present while it has any."""
        before = self.present()
        if event.kind == Kind.CONNECTION_AUTHENTICATED:
            self._connections[event.connection] = event.user
        else:
            self._connections.pop(event.connection, None)
        if self.present() != before:
            print(f"server: {event.user} {'has left' if event.user in before else 'is here'}")


def _hash(key):
    # A fast hash is enough for a long random key. A password would need a slow one.
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
