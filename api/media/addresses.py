"""The SSRF guard: decides which addresses a media URL may lead to."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from ..options import Network

_NAT64 = ip_network("64:ff9b::/96")
_IPV6_UNICAST = ip_network("2000::/3")
# Non-public ranges that `is_global` accepts in some or all versions of Python.
_NOT_PUBLIC = [
    ip_network(name)
    for name in (
        "168.63.129.16",  # Azure's host agent
        "192.0.0.0/24",  # protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "224.0.0.0/4",  # multicast
        "2001::/23",  # protocol assignments, Teredo among them
        "2002::/16",  # 6to4
        "3fff::/20",  # documentation
    )
]


def is_allowed(host: str, allowed_networks: Iterable[Network]) -> bool:
    """Whether `host` is a numeric address that is public, or in one of the networks."""
    try:
        address = _destination(ip_address(host))
    except ValueError:
        return False
    if any(address in network for network in allowed_networks):
        return True
    if address.version == 6 and address not in _IPV6_UNICAST:
        return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)


def _destination(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Unwraps an IPv4-mapped or NAT64 address to the IPv4 address that it reaches."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address
