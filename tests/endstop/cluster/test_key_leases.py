from types import SimpleNamespace

from endstop.cluster import key_leases
from endstop.cluster.key_leases import LEASE_SECONDS, Leases


def test_a_place_comes_back_when_it_is_returned_or_its_gateway_stops_renewing(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(key_leases, "time", SimpleNamespace(monotonic=lambda: now[0]))
    leases = Leases()
    assert [leases.take("ann", each, 2) for each in "abc"] == [True, True, False]
    assert leases.take("bob", "d", 2)
    leases.release("ann", "a")
    leases.renew({"a": "ann"})  # It was sent before the return.
    assert [leases.take("ann", each, 2) for each in "ef"] == [True, False]
    now[0] += LEASE_SECONDS - 1
    leases.renew({"b": "ann"})
    now[0] += 2
    assert [leases.take("ann", each, 2) for each in "gh"] == [True, False]
