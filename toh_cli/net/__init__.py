"""The one HTTP client, its SSE reader and its error classifier. The transports share what is here."""

import os
import ssl
import sys
from collections.abc import AsyncIterator, Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from msgspec import Struct

from toh_cli.core import __version__
from toh_cli.core.errors import TohError

USER_AGENT = f"toh/{__version__}"
CONNECT_TIMEOUT = 15.0
KEEPALIVE = 90.0  # Outlasts most commands, so that the next step skips the handshake.
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class Response(Struct, frozen=True):
    """A response whose body is still arriving."""

    status: int
    reason: str
    headers: Mapping[str, str]  # By lower-case name.
    chunks: AsyncIterator[bytes]


class NetworkError(Exception):
    """A transport's failure. Its cause says what went wrong."""


class IdleTimeout(NetworkError):
    """The connection was open, and silent for too long."""


def proxy_for(url: str) -> tuple[str, str] | None:
    """The variable's name and the proxy's URL, or None to connect directly."""
    if sys.platform != "darwin" and not any(name.lower().endswith("_proxy") for name in os.environ):
        return None  # Only macOS has proxy settings elsewhere, and urllib is slow to import.
    import urllib.request

    proxies, parts = urllib.request.getproxies(), urlsplit(url)
    kind = parts.scheme if parts.scheme in proxies else "all"
    if kind not in proxies or parts.hostname == "localhost" or urllib.request.proxy_bypass(host_of(url)):
        return None
    variable = f"{kind}_proxy" if f"{kind}_proxy" in os.environ else f"{kind.upper()}_PROXY"
    return variable, _checked_proxy(variable, proxies[kind])


def host_of(url: str) -> str:
    """The host and port, without a user or a password."""
    return urlsplit(url).netloc.rpartition("@")[2]


def tls_context() -> ssl.SSLContext:
    """Trusts the system's certificates. Loading them takes 25 ms, so it is done once."""
    return _tls_context(os.environ.get("SSL_CERT_FILE") or None, os.environ.get("SSL_CERT_DIR") or None)


@lru_cache(maxsize=1)
def _tls_context(file: str | None, folder: str | None) -> ssl.SSLContext:
    if sys.platform == "linux" and ssl.get_default_verify_paths().cafile:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_default_verify_paths()  # truststore would do the same, but for every connection.
        return context
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if sys.platform == "darwin" and (file or folder):  # Elsewhere OpenSSL reads these variables itself.
        context.load_verify_locations(file, folder)
    return context


def _checked_proxy(variable: str, value: str) -> str:
    import httpx

    scheme, _, address = value.strip().rpartition("://")
    # Desktop proxy apps write "socks" for SOCKS5, and curl takes a bare address as HTTP.
    scheme = {"socks": "socks5", "": "http"}.get(scheme.lower(), scheme.lower())
    proxy = f"{scheme}://{address}"
    try:
        url = httpx.URL(proxy)
        is_usable = scheme in _PROXY_SCHEMES and bool(url.host) and 0 <= (url.port or 0) < 2**16
    except httpx.InvalidURL:
        is_usable = False
    if not is_usable:
        # The value can hold a password, so it is not shown.
        hint = f"Unset {variable}, or give it an http://, https:// or socks5:// URL."
        raise TohError("CONFIG", f"{variable} does not name a proxy that toh can use.", hint)
    return proxy
