"""Reaching a cluster. Every runtime imports this, so what is slow to import waits until used."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from perfcal_runtime.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

#: `local:N`, a client, or a scheduler's address or file, which `,nodes=N` may follow.
Cluster: TypeAlias = "str | os.PathLike[str] | Client"

CONNECT_SECONDS = 4.0
_RETRY_SECONDS = 0.1
_FORMS = "give an address such as tcp://HOST:8786, a scheduler file, or local:N"


@contextmanager
def connect(cluster: Cluster) -> Iterator[Client]:
    """A client of the cluster. What this starts it also ends, and the rest is left as it is."""
    _require_package("distributed")
    from distributed import Client

    if isinstance(cluster, Client):
        if cluster.status != "running" or cluster.asynchronous:
            raise InputError("cluster: the Client must be open, and not asynchronous")
        yield cluster
        return
    if not isinstance(cluster, str | os.PathLike):
        raise InputError(f"cluster: {_FORMS}, or a distributed.Client, not {cluster!r}")
    text = os.fspath(cluster).strip()
    with ExitStack() as stack:
        if local := re.fullmatch(r"local(?:\s*:\s*(.*))?", text, re.IGNORECASE):
            _require_package("cryptography")
            from perfcal_runtime.executors.dask.local_cluster import loopback_cluster

            client = stack.enter_context(loopback_cluster(local[1] or "", in_process=True))
        elif awaited := _awaited(text):
            place, nodes = awaited
            client = _await_scheduler(place)
            stack.callback(_hang_up, client)
            _await_nodes(client, nodes)
        else:
            client = _dial(scheduler_address(text))
            stack.callback(_hang_up, client)
        yield client


def _require_package(name: str) -> None:
    if util.find_spec(name) is None:
        raise InputError(
            f"cluster: {name} is not installed; install perfcal with its cluster extra, "
            "as in: pip install '.[cluster]'"
        )


def dask_timeout(name: str) -> float:
    """The seconds of one of Dask's `distributed.comm.timeouts`."""
    import dask.config
    from dask.utils import parse_timedelta

    return float(parse_timedelta(dask.config.get(f"distributed.comm.timeouts.{name}")))


def _awaited(text: str) -> tuple[str, int] | None:
    """The address or file and the N of `PLACE,nodes=N`, or None for any other text."""
    found = re.fullmatch(r"(.*?)\s*,\s*nodes\s*=\s*(.*)", text)
    if found is None or os.path.isfile(text):  # noqa: PTH113 (never raises)
        return None
    if not found[1] or not re.fullmatch(r"[1-9][0-9]{0,8}", found[2]):
        raise InputError(
            f"cluster: {text!r} needs an address or a file, and a whole number of nodes from 1, "
            "as in scheduler.json,nodes=8"
        )
    return found[1], int(found[2])


def _await_scheduler(place: str) -> Client:
    """Dial until it answers. Its file is read each time: it may be half written, or an old one."""
    deadline = time.monotonic() + dask_timeout("connect")
    while True:
        try:
            return _dial(scheduler_address(place))
        except InputError as error:
            if time.monotonic() > deadline:
                raise InputError(f"{error}. {_waited()}") from error
        time.sleep(_RETRY_SECONDS)


def _await_nodes(client: Client, nodes: int) -> None:
    from perfcal_runtime.executors.dask.members import members

    deadline, present = time.monotonic() + dask_timeout("connect"), 0
    while True:
        with suppress(OSError):  # a scheduler is busy while many workers join
            present = len(members(client))
        if present >= nodes:
            return
        if time.monotonic() > deadline:
            raise InputError(f"cluster: only {present} of {nodes} workers have joined. {_waited()}")
        time.sleep(_RETRY_SECONDS)


def _waited() -> str:
    return (
        f"That is after {dask_timeout('connect'):g} s; to wait longer, set "
        "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"
    )


def _hang_up(client: Client) -> None:
    with suppress(TimeoutError):  # the scheduler is frozen
        client.close(timeout=CONNECT_SECONDS)


def scheduler_address(text: str) -> str:
    """The address itself, or the one in the scheduler file that it names."""
    if not os.path.isfile(text):  # noqa: PTH113 (never raises)
        if not _is_address(text):
            raise InputError(f"cluster: {text!r} is neither an address nor a file; {_FORMS}")
        return text
    try:
        address = json.loads(Path(text).read_bytes())["address"]
    except (ValueError, KeyError, TypeError, RecursionError):
        address = None
    if not isinstance(address, str) or not _is_address(address):
        raise InputError(
            f'{text}: not a scheduler file, which is JSON with an "address"; '
            "make one with: dask scheduler --scheduler-file FILE"
        )
    return address


def _is_address(text: str) -> bool:
    found = re.fullmatch(r"(?:\w+://)?[^\s/]+:([0-9]{1,5})/?", text)
    return found is not None and int(found[1]) < 2**16


def _dial(address: str) -> Client:
    from distributed import Client

    try:
        # Dask's own timeout does not cover a port that accepts a connection and then says nothing.
        _greet(address)
        return Client(address, set_as_default=False)
    except Exception as error:  # each of Dask's transports has errors of its own
        cause = error.__cause__ or error
        raise InputError(
            f"cluster: no Dask scheduler answers at {address} ({str(cause) or 'timed out'}); "
            "check the address, that the scheduler runs, and its TLS settings"
        ) from error


def _greet(address: str) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from distributed import Security, rpc

    async def identify() -> None:
        arguments = Security().get_connection_args("client")
        async with rpc(address, connection_args=arguments, timeout=CONNECT_SECONDS / 2) as peer:
            answer = await asyncio.wait_for(peer.identity(), CONNECT_SECONDS)
        if "workers" not in answer:
            raise OSError(f"it is a Dask {answer['type']}")

    with ThreadPoolExecutor(1) as pool:  # the caller's thread may have an event loop running
        pool.submit(asyncio.run, identify()).result()
