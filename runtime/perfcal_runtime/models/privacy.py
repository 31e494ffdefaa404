"""What a file that people commit or mail may hold of a message, a path or a host's name.

A message is perfcal's own words, and then perhaps somebody else's: an exception's text, a command
line, a program's output, or a table's cells. Those may hold secrets, so they come last, after one
of the marks below. The terminal gets the whole message, and a file the part up to the mark.
"""

from __future__ import annotations

import hashlib
import re

from msgspec.structs import replace

from perfcal_runtime.models.schema import ModelFile

#: Stands before quoted text that is no exception's.
DETAILS = "; details: "
#: The key of a fingerprint's hardware that tells the hosts of StarPU's files apart.
STARPU_HOST = "StarPU host"

_QUOTED = re.compile(
    # An exception's class stays. Older releases did not always put "raised" before it.
    r"(\braised [\w.]+|\b\w*(?:Error|Exception|Exit|Interrupt))[:(].*"
    rf"|{DETAILS}.*"
    # In older releases, the advice on an unused column quoted one of its cells.
    r"|(?:,(?: or)? --where .* to keep one|; give the rows like ).*",
    re.DOTALL,
)
_NODE_AND_HOST = re.compile(r"\b(node\d+)@[^\s,]+")
_HOST_DIGEST = re.compile(r"host-[0-9a-f]{12}")


def shareable_text(message: str) -> str:
    """The message without quoted text, and with `node1` for `node1@HOST`."""
    return _NODE_AND_HOST.sub(r"\1", _QUOTED.sub(r"\1", message))


def host_digest(host: str) -> str:
    """A name that only tells one host from another. Such a name is returned as it is."""
    if _HOST_DIGEST.fullmatch(host):
        return host
    return f"host-{hashlib.sha256(host.encode(errors='replace')).hexdigest()[:12]}"


def shareable_file(file: ModelFile) -> ModelFile:
    """The file without quoted text and names of hosts, which earlier releases stored too."""
    hardware = {
        name: host_digest(value) if name == STARPU_HOST else value
        for name, value in file.fingerprint.hardware.items()
    }
    return replace(
        file,
        fingerprint=replace(file.fingerprint, hardware=hardware),
        entries=tuple(
            replace(each, warnings=tuple(map(shareable_text, each.warnings)))
            for each in file.entries
        ),
        failures=tuple(replace(each, reason=shareable_text(each.reason)) for each in file.failures),
    )
