"""What the server and the tills agree on."""

COMMANDS = "commands"
"""The exchange for RPC. A request's routing key is the command, and its user_id the sender."""

CHANGES = "changes"
"""The topic exchange for `pump.<number>.<state>`, and for a `tick` with the latest version."""

SALES = "sales."
"""With a till's name added, the exchange that only this till may send its offline sales to."""

DUE, HELD, SOLD, SOLD_TWICE = "due", "held", "sold", "flagged"


class Refused(Exception):
    """The command breaks a rule of the station, and has changed nothing."""


def describe(fill):
    euros = f"{fill['cents'] // 100}.{fill['cents'] % 100:02}"
    state = {
        DUE: "due",
        HELD: f"held by {fill['held_by']}",
        SOLD: f"sold by {''.join(fill['sold_by'])}",
        SOLD_TWICE: f"FLAGGED, sold by {' and '.join(fill['sold_by'])}",
    }
    return f"fill {fill['id']}, pump {fill['pump']}, {euros}: {state[fill['state']]}"
