"""Who may use the server: keys, the names that it goes by, and other sites' pages."""

import hashlib
import hmac
import ipaddress
import socket
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from starlette.datastructures import Headers

from stageline.server.errors import ApiError
from stages.errors import StagelineError

_OPEN_PATHS = ("/", "/health")
# The page sends it, since behind a proxy its origin can look foreign. A browser lets another
# site's page send it only if that site is among the CORS origins.
_PAGE_HEADER = "x-stageline-page"
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip", "via")
_DEFAULT_PORT_OF = {"http": ":80", "https": ":443"}


class Client(NamedTuple):
    """All who use one key."""

    salt: str = ""  # it goes before a request's own cache_salt, and has one length for every key
    is_first: bool = True  # only that key sees others' prompt figures, and may go ahead of them


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()  # as `read_origin` gives them
    hosts: tuple[str, ...] = ()  # as `read_host` gives them
    is_local: bool = False  # it has no key, and someone else chooses where it listens

    def admit(self, path: str, headers: Headers, peer: str) -> Client:
        """Another site cannot know a key, so a request that has one may come from anywhere."""
        if self.is_local and path != "/health" and not is_loopback(peer):
            raise ApiError(
                403,
                f"This server has no key, so it answers only on loopback, and this came from "
                f"{peer!r:.80}. Give it STAGELINE_API_KEY or api_key_file, or set no_api_key.",
            )
        client = self._find_client(headers)
        if client is None:
            self._check_origin(headers)
        if not self.api_keys and path != "/health":
            self._check_host(headers)
        if client is None and self.api_keys and path not in _OPEN_PATHS:
            raise ApiError(
                401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            )
        return client or Client()

    def check_operator(self, client: Client, headers: Headers, peer: str) -> None:
        """For what changes the pipeline, after `admit`. A browser gives every POST an Origin."""
        if "origin" in headers:
            raise ApiError(
                403,
                f"No web page may drain or restore, and this came from {headers['origin']!r:.200}. "
                "Use `stageline drain` or `stageline restore`.",
            )
        if not client.is_first:
            raise ApiError(403, "Only the server's first API key may drain or restore. Give that.")
        is_proxied = any(name in headers for name in _PROXY_HEADERS)
        if not self.api_keys and (is_proxied or not is_loopback(peer)):
            raise ApiError(
                403,
                "A server with no key drains and restores only over loopback, and this came "
                f"{'through a proxy' if is_proxied else f'from {peer}'}. Call 127.0.0.1 on its own "
                "machine, or serve with --api-key.",
            )

    def _find_client(self, headers: Headers) -> Client | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for offered in (bearer, headers.get("x-api-key", "")):
            for key in self.api_keys:
                if hmac.compare_digest(offered.encode(), key.encode()):
                    salt = hashlib.sha256(key.encode()).hexdigest()  # servers may share a store
                    return Client(salt, is_first=key == self.api_keys[0])
        return None

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None or _PAGE_HEADER in headers or {origin, "*"} & {*self.cors_origins}:
            return
        if origin.partition("://")[2] != headers.get("host"):
            raise ApiError(
                403,
                f"A page at {origin!r:.200} may not use this server. If it is yours, name it "
                "with --cors-origin.",
            )

    def _check_host(self, headers: Headers) -> None:
        """Another site can point its own name at this machine, but not an address or our name."""
        name, own = _name_in(headers.get("host", "")), socket.gethostname().lower()
        allowed = ("", "localhost", "*.localhost", own, *self.hosts)
        if not (_is_address(name) or any(fnmatchcase(name, pattern) for pattern in allowed)):
            raise ApiError(
                403,
                f"This server does not go by the name {name!r:.200}. If it should, name that "
                "with --allow-host, or set --api-key.",
            )


def read_origin(given: str) -> str:
    """As a browser writes it."""
    scheme, _, place = given.lower().removesuffix("/").partition("://")
    if given != "*" and (not (scheme and place) or {*"/*, "} & {*place}):
        raise StagelineError(
            f"--cors-origin {given!r:.80} is not an origin. Give one such as "
            "http://localhost:3000, or * for every site."
        )
    place = place.removesuffix(_DEFAULT_PORT_OF.get(scheme, ""))
    return given if given == "*" else f"{scheme}://{place}"


def read_host(given: str) -> str:
    if not given or {*"/, "} & {*given}:
        raise StagelineError(
            f"--allow-host {given!r:.80} is not a host's name. Give one such as llm.example.com "
            "or *.example.com."
        )
    return _name_in(given)


def _name_in(host: str) -> str:
    """Without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def is_loopback(peer: str) -> bool:
    address = peer.removeprefix("::ffff:")  # IPv4, on a socket that takes both
    return _is_address(address) and ipaddress.ip_address(address).is_loopback


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
