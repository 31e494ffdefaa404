"""Bringing the lines of a journal of any format up to the current one, as they are read.

Format history:

1. One sample a line.
2. A batch of samples a line.
3. A batch may have warm times too, and the header no longer lists the kernels that ran warm.
4. The header has `builds`. A cluster's node is known by a digest of its host's name, and its
   faults are stored without the text of exceptions.

A journal that was resumed has lines newer than its header, so a record is known by its fields.
"""

from __future__ import annotations

from typing import Any

import msgspec

from perfcal.measure.records import SampleBatch
from perfcal_runtime import kernels
from perfcal_runtime.models.privacy import host_digest
from perfcal_runtime.models.schema import Key
from perfcal_runtime.records import Count, NonNegative

Fields = dict[str, Any]


def header_fields(line: bytes) -> Fields:
    """The fields of a `checkpoint.Header`."""
    fields = msgspec.json.decode(line, type=Fields)
    if fields.get("version") in (1, 2):
        fields.setdefault("warm", ())
    else:
        fields["warm"] = None
    if fields.get("version") in (1, 2, 3):
        fields["builds"] = None
    if fields.get("version") == 1:
        keys = msgspec.convert(fields.get("keys"), tuple[Key, ...])
        fields["own"] = [key for key in keys if not _was_built_in(key.kernel)]
    return fields


def record_fields(line: bytes) -> Fields:
    """The fields of a `SampleBatch`, or of the record with which a cluster's node finishes."""
    fields = msgspec.json.decode(line, type=Fields)
    match fields:
        case {"dims": dict()}:
            fields = msgspec.structs.asdict(msgspec.convert(fields, _Version1Sample).as_batch())
        case {"refused": list(refused)}:
            fields.setdefault("codes", ["wrong-result"] * len(refused))
    for name in ("worker", "place"):
        if isinstance(place := fields.get(name), str) and "/" in place:  # of a cluster's node
            host, rest = place.split("/", 1)
            fields[name] = f"{host_digest(host)}/{rest}"
    return fields


def _was_built_in(name: str) -> bool:
    """In version 1, only the main families were."""
    kernel = kernels.find(name)
    return kernel is not None and kernel.family in kernels.MAIN_FAMILIES


class _Version1Sample(msgspec.Struct, frozen=True, kw_only=True):
    key: Key
    dims: dict[str, Count]
    raw_s: float
    stolen_s: NonNegative = 0.0
    dispatch_s: NonNegative
    reference_s: float
    round: Count
    at_s: NonNegative
    worker: str

    def as_batch(self) -> SampleBatch:
        return SampleBatch(
            key=self.key,
            worker=self.worker,
            dims=tuple(self.dims),
            dispatch_s=self.dispatch_s,
            shapes=[tuple(self.dims.values())],
            raw_s=[self.raw_s],
            preempted_s=[self.stolen_s],
            reference_s=[self.reference_s],
            round=[self.round],
            at_s=[self.at_s],
        )
