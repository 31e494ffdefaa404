"""The journal that checkpoints a calibration, and `--resume`, which goes on from it.

One file for each job, `journal-ID.jsonl` in the calibration folder: a `Header` line, then one
`SampleBatch` a line. A running job holds a lock on its journal, so `--resume` takes only those of
jobs that have ended. The file is removed once its samples have been published.
`journal_migrations.py` has the history of the format.
"""

from __future__ import annotations

import dataclasses
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from perfcal.calibration.builds import builds_of
from perfcal.calibration.journal_migrations import header_fields, record_fields
from perfcal.calibration.settings import Settings, checked
from perfcal.measure.command import command_digest
from perfcal.measure.kernel_spec import Choice
from perfcal.measure.records import Plan, SampleBatch
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.locks import InUseError, exclusive_use
from perfcal_runtime.models.schema import Key

_ENCODER = msgspec.json.Encoder()
Record = TypeVar("Record", bound=msgspec.Struct)


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """What a job set out to measure, and where. It names no code and no library to load."""

    version: Literal[1, 2, 3, 4] = 4
    settings: Settings
    keys: tuple[Key, ...]
    cpus: tuple[int, ...]
    fingerprint: Fingerprint
    #: If no sample was taken both warm and cold: the kernels of a table of calls that ran warm.
    warm: tuple[Key, ...] | None = None
    own: tuple[Key, ...] = ()  # of users' kernels, which may have the names of built-in ones
    #: The digest of `--command`, or empty without one. None in journals that did not record it.
    command_digest: str | None = None
    #: The digests of the programs, libraries and codelets that it times, if it recorded them.
    builds: tuple[str, ...] | None = None


class Journal:
    """A journal that this job has to itself."""

    def __init__(self, path: Path) -> None:
        """Raises `InUseError` if a running job holds it."""
        self.path = path
        with ExitStack() as stack:
            stack.enter_context(exclusive_use(path))
            self._file = stack.enter_context(path.open("ab", buffering=0))
            self._held = stack.pop_all()

    @classmethod
    def create(cls, folder: Path, header: Header) -> Journal:
        journal = cls(folder / f"journal-{uuid.uuid4().hex[:8]}.jsonl")
        journal.append(header)
        return journal

    def append(self, record: msgspec.Struct) -> None:
        line = _ENCODER.encode(record) + b"\n"
        try:
            while line:  # a nearly full disk takes a part without an error
                line = line[self._file.write(line) :]
        except OSError as error:
            raise InputError(
                f"cannot write {self.path}: {error.strerror}; make room, and add --resume to go on"
            ) from error

    def header(self) -> Header:
        with self.path.open("rb") as file:
            try:
                return msgspec.convert(header_fields(file.readline()), Header)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise InputError(f"line 1 is damaged ({error}); remove the file") from error

    def samples(self) -> list[SampleBatch]:
        return self.records(SampleBatch)

    def records(self, kind: type[Record]) -> list[Record]:
        """Every whole record of this kind. Appending may go on afterwards."""
        text = self.path.read_bytes()
        if not text.endswith(b"\n"):
            self._file.write(b"\n")
        records = []
        for line in text.splitlines()[1:]:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # cut short by a kill
                records.append(msgspec.convert(record_fields(line), kind))
        return records

    def close(self) -> None:
        self._held.close()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.close()


def abandoned(folder: Path) -> Iterator[Journal]:
    """The journals of jobs that ended early, newest first. The caller closes each."""
    changed = {}
    for path in folder.glob("journal-*.jsonl"):
        with suppress(FileNotFoundError):  # its job has just finished
            changed[path] = path.stat().st_mtime
    for path in sorted(changed, key=changed.__getitem__, reverse=True):
        try:
            journal = Journal(path)
        except (InUseError, PermissionError):  # it is running, or it is another user's
            continue
        if path.stat().st_size:
            yield journal
        else:
            journal.remove()


Planner = Callable[[Settings, Sequence[Choice]], Plan]


def header_of(plan: Plan, settings: Settings) -> Header:
    """The journal's header, with the open settings filled in from the plan."""
    workers = plan.machine.workers
    settled = replace(
        settings,
        cache=settings.cache or (None if settings.has_shapes else "cold"),
        seed=plan.seed,
        threads=max(worker.threads for worker in workers),
        workers=dict(Counter(worker.device for worker in workers)),
    )
    if plan.groups:  # each has workers of its own
        settled = replace(settled, threads=settings.threads, workers=settings.workers)
    if plan.cluster is not None:  # its nodes come and go
        settled, workers = replace(settled, workers=settings.workers), ()
    return Header(
        own=tuple(target.key for target in plan.targets if not target.is_built_in),
        command_digest=command_digest(plan),
        builds=tuple(each.digest for each in builds_of(plan)),
        settings=settled,
        keys=tuple(target.key for target in plan.targets),
        cpus=tuple(sorted({cpu for worker in workers for cpu in worker.cpus})),
        fingerprint=plan.fingerprint,
    )


def find_resumable(
    folder: Path, settings: Settings, choices: Sequence[Choice] | None, planner: Planner
) -> tuple[Journal, Settings, Plan] | None:
    """The newest journal that these options can go on with. None if the folder has none at all.

    Options that were left out are taken from the journal, except those that load code. If that
    code has changed, an empty journal takes the old one's place. All kernels then start again,
    since they take turns within one budget.
    """
    refusals = []
    for journal in abandoned(folder):
        try:
            old = journal.header()
            merged = settings.otherwise(checked(**asdict(old.settings)))
            if old.settings.has_shapes != settings.has_shapes:
                raise InputError(
                    "give --shapes as before, or -- PROGRAM, or neither if it had neither"
                )
            plan = planner(merged, choices or _choices(old))
            new = header_of(plan, merged)
            _require_same(old, new)
        except InputError as error:
            journal.close()
            refusals.append(f"cannot resume {journal.path}: {error}")
            continue
        if changed := _changed_build(old, journal.path, plan):
            message = f"{changed} has changed, so the timings in {journal.path} are not used"
            warnings.warn(message, ModelWarning, stacklevel=2)
            journal.remove()
            journal = Journal.create(folder, new)
        elif old.warm is not None and not merged.cache:
            plan = _in_one_mode_each(plan, old.warm)
        return journal, merged, plan
    if refusals:
        raise InputError(f"{refusals[0]}; or leave out --resume to start afresh")
    return None


def _changed_build(header: Header, journal: Path, plan: Plan) -> str | None:
    """The name of some code that is not what the journal's samples were taken with."""
    if header.builds is None:
        written = journal.stat().st_mtime
        return next((each.name for each in builds_of(plan) if each.modified > written), None)
    return next((each.name for each in builds_of(plan) if each.digest not in header.builds), None)


def _in_one_mode_each(plan: Plan, warm: Sequence[Key]) -> Plan:
    """The plan of a journal whose samples were each taken either warm or cold."""
    targets = [
        dataclasses.replace(each, cache="warm" if each.key in warm else "cold", cold_shares=None)
        for each in plan.targets
    ]
    return dataclasses.replace(plan, targets=tuple(targets))


def _choices(header: Header) -> list[Choice]:
    choices = {}
    for key in header.keys:
        kernel = kernels.find(key.kernel)
        if kernel is None or key in header.own:
            raise InputError(
                f"it measures your kernel {key.kernel}; give --kernels or --command as before"
            )
        flags = {flag: value for flag, value in key.variant if flag != IMPLEMENTATION_FLAG}
        if flags.keys() != kernel.flags.keys() or any(
            v not in kernel.flags[f] for f, v in flags.items()
        ):
            raise InputError(f"there is no variant {key}; remove the file")
        choices[key.kernel, *flags.items()] = Choice(kernel, flags)
    return list(choices.values())


def _require_same(old: Header, new: Header) -> None:
    # A later release may record further libraries. Other device classes show in the keys.
    libraries = {
        k: v for k, v in new.fingerprint.libraries.items() if k in old.fingerprint.libraries
    }
    for was, now, cause in (
        (old.fingerprint.hardware, new.fingerprint.hardware, "on other hardware"),
        (old.fingerprint.libraries, libraries, "with other libraries"),
        (_conditions(old), _conditions(new), "under other conditions"),
    ):
        changes = [
            f"{name} was {was.get(name)!r} and is {now.get(name)!r}"
            for name in {**was, **now}
            if was.get(name) != now.get(name)
        ]
        if changes:
            raise InputError(f"it was begun {cause} ({'; '.join(changes)}); resume it as it began")
    if different := set(old.keys) ^ set(new.keys):
        key = min(different, key=str)
        verb = "measures" if key in old.keys else "does not measure"
        raise InputError(f"it {verb} {key}; give --kernels and --precisions as before")
    if swapped := set(old.own) ^ set(new.own):
        raise InputError(
            f"it measures another kernel called {min(swapped, key=str).kernel}; "
            "give --kernels as before"
        )
    if old.command_digest not in (None, new.command_digest):
        raise InputError("it timed another program; give --command and --time-pattern as before")
    if old.cpus != new.cpus:
        # A batch system seldom gives a job the same cores twice, and these are of the same type.
        message = f"the calibration began on CPUs {old.cpus} and goes on with CPUs {new.cpus}"
        warnings.warn(message, ModelWarning, stacklevel=2)


def _conditions(header: Header) -> Mapping[str, object]:
    settings = header.settings
    return {
        "--cache": settings.cache,
        "--threads": settings.threads,
        "--workers": settings.workers,
        "--range": settings.range,
    }
