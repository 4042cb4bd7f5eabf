"""What every relay is asked to move, so that all move the same."""

from typing import NamedTuple

EXCHANGE = "relayed"
TENANT = "acme"


class Events(NamedTuple):
    """Events of one type, which take their keys in turn. Each type has a queue of that name."""

    type: str
    count: int
    keys: int

    def key(self, number):
        return f"{self.type}-{number % self.keys}"

    def payload(self, number):
        return {"number": number, "key": self.key(number), "note": "x" * 50}
