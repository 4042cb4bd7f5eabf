import weakref

from amqpg.broker.model.timers import Timer, Timers


class Clock:
    def __init__(self):
        self.now = 1
        self.wake = None
        self.timers = Timers(lambda: self.now, lambda time: setattr(self, "wake", time))

    def run_until(self, time):
        while self.wake is not None and self.wake <= time:
            self.now, self.wake = max(self.now, self.wake), None
            self.timers.run_due()


def test_timers_fire_once_each_at_their_earliest_deadline():
    clock, fired = Clock(), []
    a, b, c = (Timer(clock.timers, lambda n=n: fired.append((n, clock.now))) for n in "abc")
    for timer, deadline in ((a, 50), (b, 30), (a, 10), (a, 90), (c, 20)):
        timer.set_by(deadline)
    c.cancel()
    clock.run_until(100)
    assert fired == [("a", 10), ("b", 30)]


def test_cancelled_timers_do_not_pile_up():
    class Owner:
        def fire(self):
            raise AssertionError

    clock, owners = Clock(), weakref.WeakSet()
    for _ in range(1000):
        owners.add(owner := Owner())
        timer = Timer(clock.timers, owner.fire)
        timer.set_by(10**12)
        timer.cancel()
    assert len(owners) < 40
