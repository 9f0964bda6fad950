"""What keeps the ranks of one machine off its other interfaces."""

import os

import psutil

from atom_core.hosting import loopback


def test_a_rendezvous_on_loopback_listens_only_there():
    master = loopback.Store("127.0.0.1", 0, is_master=True, multi_tenant=True)
    loopback.Store("127.0.0.1", master.port, is_master=True, multi_tenant=True).set("key", "value")
    assert master.get("key") == b"value"
    listening = [one.laddr for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listening if address.port == master.port] == ["127.0.0.1"]


def test_only_unset_variables_get_a_default_and_only_for_a_while(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "eth1"})
    with loopback.by_default({"SOME_HOST_IP": loopback.ADDRESS}):
        assert os.environ == {"NCCL_SOCKET_IFNAME": "eth1", "GLOO_SOCKET_IFNAME": "lo", "SOME_HOST_IP": "127.0.0.1"}
    assert os.environ == {"NCCL_SOCKET_IFNAME": "eth1"}
