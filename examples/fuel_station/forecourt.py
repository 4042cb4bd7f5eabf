"""The station's state and its rules. Only the server has this; it knows nothing of AMQP.

Every function works in its caller's transaction. Those that may change a fill return it.
"""

from __future__ import annotations

from names import DUE, HELD, SOLD, SOLD_TWICE, Refused
from sqlalchemy import ForeignKey, func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    key_hash: Mapped[str]
    is_supervisor: Mapped[bool]


class Sale(Base):
    __tablename__ = "sales"
    id: Mapped[str] = mapped_column(primary_key=True)  # The till picks it, so a repeat is known.
    fill_id: Mapped[int] = mapped_column(ForeignKey("fills.id"), index=True)
    till: Mapped[str]
    is_reversed: Mapped[bool] = mapped_column(default=False)


class Fill(Base):
    __tablename__ = "fills"
    id: Mapped[int] = mapped_column(primary_key=True)
    pump: Mapped[int]
    cents: Mapped[int]
    state: Mapped[str] = mapped_column(index=True)
    held_by: Mapped[str | None]
    version: Mapped[int] = mapped_column(index=True)  # The station's, when this last changed.
    sales: Mapped[list[Sale]] = relationship()

    @property
    def sold_by(self):
        return sorted(sale.till for sale in self.sales if not sale.is_reversed)

    def as_json(self):
        fields = ("id", "pump", "cents", "state", "held_by", "sold_by")
        return {field: getattr(self, field) for field in fields}


def version(session):
    """Each change to any fill adds one, so a till can tell when it has missed some."""
    return session.scalar(select(func.max(Fill.version))) or 0


def snapshot(session):
    unsettled = select(Fill).where(Fill.state.in_([DUE, HELD, SOLD_TWICE])).order_by(Fill.id)
    return {
        "version": version(session),
        "fills": [fill.as_json() for fill in session.scalars(unsettled)],
    }


def add_fill(session, pump, cents):
    fill = _changed(session, Fill(pump=pump, cents=cents))
    session.add(fill)
    session.flush()
    return fill


def hold(session, account, fill_id):
    """Keep other tills off a fill while its customer pays."""
    return _changed(session, _available(session, account, fill_id), held_by=account.name)


def release(session, account, fill_id):
    fill = _find(session, fill_id)
    if fill.state != HELD:
        raise Refused(f"fill {fill.id} is not held")
    if fill.held_by != account.name and not account.is_supervisor:
        raise Refused(f"only {fill.held_by} or a supervisor may release fill {fill.id}")
    return _changed(session, fill)


def sell(session, account, fill_id, sale_id):
    if session.get(Sale, sale_id) is None:
        _available(session, account, fill_id)
    return record_sale(session, account, fill_id, sale_id)


def record_sale(session, account, fill_id, sale_id):
    """An offline till has taken the money already, so its sale stands even if it is the second."""
    fill = _find(session, fill_id)
    if session.get(Sale, sale_id) is not None:
        return fill
    fill.sales.append(Sale(id=sale_id, till=account.name))
    return _changed(session, fill)


def reverse(session, account, fill_id, till):
    """Undo the sale that `till` made. The record of it stays."""
    if till != account.name and not account.is_supervisor:
        raise Refused("only a supervisor may reverse another till's sale")
    fill = _find(session, fill_id)
    for sale in fill.sales:
        if sale.till == till and not sale.is_reversed:
            sale.is_reversed = True
            return _changed(session, fill)
    raise Refused(f"{till} has no sale of fill {fill.id}")


def _find(session, fill_id):
    fill = session.get(Fill, fill_id) if 0 < fill_id < 2**63 else None
    if fill is None:
        raise Refused(f"there is no fill {fill_id}")
    return fill


def _available(session, account, fill_id):
    fill = _find(session, fill_id)
    if fill.sold_by:
        raise Refused(f"fill {fill.id} is sold")
    if fill.held_by not in (None, account.name):
        raise Refused(f"fill {fill.id} is held by {fill.held_by}")
    return fill


def _changed(session, fill, held_by=None):
    sales = len(fill.sold_by)
    fill.state = SOLD_TWICE if sales > 1 else SOLD if sales else HELD if held_by else DUE
    fill.held_by = held_by
    fill.version = version(session) + 1
    return fill
