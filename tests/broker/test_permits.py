"""What a connection remembers of its permissions equals what asking each time would give."""

from itertools import product

import pytest

from amqpg.broker.access.control import Access, AccessControl
from amqpg.broker.access.permits import Permits
from amqpg.broker.model.refusal import Refusal
from amqpg.broker.model.registry import Definition, Registry

ACTIONS = "configure", "write", "read"


@pytest.mark.parametrize("authorizer", [None, lambda access: access.name == "mine"])
@pytest.mark.parametrize("unrestricted", [False, True])
def test_it_follows_every_change(authorizer, unrestricted):
    registry = Registry()
    control = AccessControl(registry, authorizer=authorizer, timeout=30)
    permits = Permits(control, "ann", "/")

    def compare():
        for action, name in product(ACTIONS, ("mine", "other")):
            if control.allows(Access("ann", "/", action, "queue", name)):
                permits.check(action, "queue", name)
            else:
                with pytest.raises(Refusal):
                    permits.check(action, "queue", name)

    compare()
    user = Definition("users", {"name": "ann", "unrestricted": unrestricted})
    registry.put(user)
    compare()
    for patterns in product(("", "^mine$", ".*"), repeat=3):
        entry = {"vhost": "/", "user": "ann", **dict(zip(ACTIONS, patterns, strict=True))}
        registry.put(Definition("permissions", entry))
        compare()
    assert permits.has("read", "queue", "never asked") == (authorizer is None)
    registry.remove(user)
    compare()
