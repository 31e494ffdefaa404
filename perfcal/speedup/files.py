"""Keeping the program's files as its first run left them, and nobody else's.

A listing before and after a run shows what changed, but not who changed it. So a change counts as
the program's only if it repeats, and never happens while the program is not running. Files whose
names differ only in their numbers are of one *series*, as checkpoints are.

    the first run and the second change a series    it is the program's
    the first run has it open for writing           likewise, though only some settings may write
    both delete, or add random names, in a folder   so are all such changes there
    a later run adds a file, or changes one that    it is if a repetition of that run writes it too
    the first did
    another process has it open for writing, or     it is not the program's
    changes it between runs

After each run the program's files are put back from copies. What that replaces is moved to the
output folder, unless the same bytes are already kept. Where a change is left in place, the copy is.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from perfcal.formats.folder import replaced_now
from perfcal.running import RunningProgram
from perfcal.units import format_bytes
from perfcal_runtime.errors import InputError

MOST_FILES, MOST_BYTES = 200_000, 2**30
#: The output folder must have room for the files of so many runs.
_USUAL_RUNS = 100
#: So many other files are copied too, in case a later run changes them.
_SPARE_FILES, _SPARE_BYTES = 5000, 2**28
#: How long the folder is watched while the program is not running, for other processes' changes.
_IDLE_SECONDS = 1.1
#: A file that changes in this many runs in a row may be the program's or the user's.
_RUNS_IN_A_ROW = 3
_WAY_ON = "give --reset a command that prepares each run, or `--reset true` if none needs that"


class _Stamp(NamedTuple):
    """What changes with a file. A folder has only its type."""

    type: int
    size: int = 0
    changed_ns: int = 0
    inode: int = 0


_Listing = dict[str, _Stamp]  # by absolute path
#: A folder, and the length of a name that was added to it, or 0 for one that was deleted.
_Turnover = tuple[Path, int]
_FOLDER = _Stamp(stat.S_IFDIR)


def _stamp(path: str) -> _Stamp | None:
    """None if it is absent, or is a device, a pipe or a socket."""
    with suppress(OSError):
        found = os.lstat(path)
        if (kind := stat.S_IFMT(found.st_mode)) in (stat.S_IFREG, stat.S_IFLNK):
            return _Stamp(kind, found.st_size, found.st_ctime_ns, found.st_ino)
        return _FOLDER if kind == stat.S_IFDIR else None
    return None


def _changes(old: _Listing, new: _Listing) -> set[str]:
    return {path for path, _ in old.items() ^ new.items()}


def series(path: str) -> str:
    return re.sub(r"\d+", "0", path)


def _digest(path: str | Path) -> bytes:
    if (path := Path(path)).is_symlink():
        return os.fsencode(path.readlink())
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _open_for_writing(pids: Iterable[int]) -> Iterator[str]:
    for pid in pids:
        with suppress(psutil.Error, OSError):
            yield from (each.path for each in psutil.Process(pid).open_files() if each.mode != "r")


def shown(path: str) -> str:
    """For a message: without the working folder."""
    return path.removeprefix(f"{Path.cwd()}/")


class WatchedFiles:
    """The files that a program may write: all in the working folder, and some outside it.

    Those are the ones that its command line or a link names, or that it is seen to write.
    """

    def __init__(self, command: Sequence[str], ignored: Iterable[Path]) -> None:
        self._ignored = {os.path.realpath(each) for each in ignored}
        self._roots = {str(Path.cwd()): None}
        self.opened: set[str] = set()  # for writing, by the program
        self._follows_links = True  # later, the old files behind a new link would look new
        for word in command[1:]:
            for name in re.findall(r"[^\s=<>\"';,]*/[^\s\"';,]*", word) + [word] * ("/" in word):
                self._add_root(name)

    def _add_root(self, name: str) -> None:
        """A folder counts only if it is the user's own, and neither /tmp nor a parent of ours."""
        path = os.path.realpath(name)
        with suppress(OSError):
            found = Path(path).stat()
            is_shared = found.st_uid != os.getuid() or found.st_mode & stat.S_ISVTX
            if stat.S_ISDIR(found.st_mode) and (is_shared or Path.cwd().is_relative_to(path)):
                return
        elsewhere = str(Path.cwd()), *self._ignored, "/dev", "/proc", "/sys"
        if not any(map(Path(path).is_relative_to, elsewhere)):
            self._roots[path] = None

    def add_open_files(self, program: RunningProgram) -> None:
        for path in set(_open_for_writing(program.processes())):
            self.opened.add(path)
            self._add_root(path)

    def listing(self) -> _Listing:
        """Raises InputError past `MOST_FILES`."""
        found: _Listing = {}
        while waiting := [each for each in self._roots if each not in found and _stamp(each)]:
            for path in waiting:  # it grows
                if path not in found and (stamp := _stamp(path)):
                    found[path] = stamp
                    waiting += self._inside(path, stamp)
                if len(waiting) > MOST_FILES:
                    raise InputError(
                        f"the program's folders hold more than {MOST_FILES:,} files, too many to "
                        f"see which it writes; run it in a folder of its own, or {_WAY_ON}"
                    )
        self._follows_links = False
        return {path: stamp for path, stamp in found.items() if path not in self._ignored}

    def _inside(self, path: str, stamp: _Stamp) -> list[str]:
        if stamp.type == stat.S_IFLNK and self._follows_links:
            self._add_root(path)
        with suppress(OSError):
            names = os.listdir(path) if stamp == _FOLDER and path not in self._ignored else []  # noqa: PTH208
            if path in self._roots or "pyvenv.cfg" not in names:
                return [f"{path.rstrip('/')}/{name}" for name in names if name != ".git"]
        return []

    @contextmanager
    def run(self) -> Iterator[dict[str, Path]]:
        """Around a run. The mapping then has the plain files that changed, if not too many."""
        written: dict[str, Path] = {}
        before = None
        with suppress(InputError):
            before = self.listing()
        yield written
        if before is not None:
            written |= _plain_files(_changes(before, after := self.listing()), after)


def _plain_files(paths: Iterable[str], listing: _Listing) -> dict[str, Path]:
    plain = (each for each in sorted(paths) if listing.get(each, _FOLDER).type == stat.S_IFREG)
    return {shown(each): Path(each) for each in plain}


class KeptFiles:
    """Puts the program's files back after each run but the first.

    copies: a private folder.
    """

    def __init__(self, watched: WatchedFiles, copies: Path, out: Path) -> None:
        self._watched, self._copies, self._out = watched, copies, out
        self.replaced = replaced_now(out)
        self.moved: set[str] = set()  # to `replaced`
        self.left: set[str] = set()  # changed during later runs, and not known as the program's
        self._start = watched.listing()  # what each run is to start from
        self._runs = 0
        self._kept: dict[str, Path] = {}  # the copy of each
        self._digests: set[tuple[str, bytes]] = set()  # of the copies, and of what was moved
        self._own: set[str] = set()  # series
        self._own_turnover: set[_Turnover] = set()
        self._others: set[str] = set()
        self._first: dict[str, _Turnover | None] = {}  # what the first run changed
        self._suspects: set[str] = set()  # of the last run: the program's if it repeats that
        self._in_a_row: Counter[str] = Counter()

    @property
    def needs_repeat(self) -> bool:
        """Whether the last run wrote files that only its repetition can show to be its own."""
        return bool(self._suspects)

    @contextmanager
    def run(self) -> Iterator[dict[str, Path]]:
        """Around a run. The mapping then has the plain files that it changed, until `put_back`."""
        written: dict[str, Path] = {}
        self._note_others(self._start, now := self._watched.listing())
        self._start = now
        self._runs += 1
        try:
            yield written
        except BaseException:
            if self._runs > 1:  # it cannot be repeated, and has left files that it was writing
                self._unknown(now := self._watched.listing())
                old = {(each.inode, each.size) for each in self._start.values() if each != _FOLDER}
                for path in now.keys() - self._start.keys():
                    if (now[path].inode, now[path].size) not in old:  # or the user renamed it
                        self._own.add(series(path))
            raise
        if self._unknown(now := self._watched.listing()):
            time.sleep(_IDLE_SECONDS)
            self._note_others(now, self._watched.listing())
        changed = self._changed(now)
        written |= _plain_files(changed, now)
        if self._runs == 1:
            self._first = {each: self._turnover(each, now) for each in changed}
            self._start = now
            self._own |= set(map(series, (self._watched.opened & now.keys()) - self._others))
            self._keep()
        else:
            self._leave({each for each in changed if not self._is_own(each, now)})

    def _changed(self, now: _Listing) -> set[str]:
        return _changes(self._start, now) - self._others

    def _turnover(self, path: str, now: _Listing) -> _Turnover | None:
        if (path in now) == (path in self._start):
            return None
        return Path(path).parent, len(Path(path).name) if path in now else 0

    def _is_own(self, path: str, now: _Listing) -> bool:
        inside = [path, *map(str, Path(path).parents)] if self._own_turnover else []
        return series(path) in self._own or any(
            self._turnover(each, now) in self._own_turnover for each in inside
        )

    def _note_others(self, old: _Listing, new: _Listing) -> None:
        """Of two listings between which the program did not run."""
        changed = _changes(old, new) - self._others
        self._others |= changed
        if shared := [each for each in changed & set(self._first) if series(each) in self._own]:
            raise InputError(
                f"another process changed {shown(min(shared))}, which the program writes too, so "
                "the runs cannot start from the same files; let the program have it to itself"
            )

    def _unknown(self, now: _Listing) -> bool:
        """Learn from what this run repeats, and say whether it has changed anything else."""
        if self._changed(now) - self._first.keys():
            self._others.update(_open_for_writing(psutil.pids()))
        changed = self._changed(now)
        before = self._first if self._runs == 2 else self._suspects
        self._own |= set(map(series, changed)) & set(map(series, before))
        if self._runs == 2:
            first = {kind for path, kind in self._first.items() if series(path) not in self._own}
            second = {
                self._turnover(each, now) for each in changed if series(each) not in self._own
            }
            self._own_turnover = set(filter(None, first & second))
        for path in [each for each in self._suspects if series(each) in self._own]:
            if path not in self._kept:
                self._start.pop(path, None)
            self.left.discard(path)
        return not all(self._is_own(each, now) for each in changed)

    def _leave(self, unknown: set[str]) -> None:
        self._suspects = unknown - (self._start.keys() - self._first.keys())
        self.left |= unknown
        for path in (unknown - self._suspects) & self._kept.keys():
            self._move(self._kept.pop(path), "before", path)
        self._in_a_row = Counter({each: self._in_a_row[each] + 1 for each in unknown})
        if lasting := [path for path, runs in self._in_a_row.items() if runs == _RUNS_IN_A_ROW]:
            raise InputError(
                f"{shown(min(lasting))} changes in every run but the first, so the runs cannot "
                f"start from the same files; if that is the program's doing, {_WAY_ON}"
            )

    def _keep(self) -> None:
        """Copy what the first run changed, and the other files as far as they are few and small."""
        files = {
            p: s.size for p, s in self._start.items() if s != _FOLDER and p not in self._others
        }
        own, room = files.keys() & self._first, _SPARE_BYTES
        alike = set(map(series, self._first)) | self._own
        size = sum(files[each] for each in own)
        if size > min(MOST_BYTES, shutil.disk_usage(self._out).free / _USUAL_RUNS):
            raise _only_once(f"the program wrote {format_bytes(size)}, too much to put back")
        rest = sorted(files.keys() - own, key=lambda each: (series(each) not in alike, files[each]))
        spare = [each for each in rest[:_SPARE_FILES] if (room := room - files[each]) >= 0]
        for path in set(rest).difference(spare):
            if (Path(path).parent, 0) in self._first.values():
                raise _only_once(
                    f"the program deletes files, and {shown(path)} is too much to copy"
                )
        for number, path in enumerate([*own, *spare] if alike else ()):
            try:
                copy = self._copies / f"{number}-{Path(path).name[:64]}"
                self._kept[path] = Path(shutil.copy2(path, copy, follow_symlinks=False))
                self._digests.add((path, _digest(copy)))
            except OSError as error:
                if path in own:
                    raise _only_once(
                        f"cannot copy {shown(path)} to TMPDIR ({error.strerror})"
                    ) from None

    def put_back(self) -> None:
        """It may be interrupted, and called again. Raises InputError for a file that it lacks."""
        now = self._watched.listing()
        own = {each for each in self._changed(now) if self._is_own(each, now)}
        lost = {each for each in own if self._start.get(each, _FOLDER) != _FOLDER} - set(self._kept)
        for path in sorted(now.keys() & (own - lost), reverse=True):  # a folder after its files
            self._set_aside(path, now.pop(path))
        for path in sorted(self._start.keys() & (own - lost)):
            if self._start[path] == _FOLDER:
                Path(path).mkdir(parents=True, exist_ok=True)
            else:
                shutil.copy2(self._kept[path], path, follow_symlinks=False)
        restored = {path: stamp for path in own - lost if (stamp := _stamp(path))}
        self._start = now | restored  # with other people's changes
        if lost:
            self.left |= lost
            raise InputError(f"a run changed {shown(min(lost))}, which has no copy; {_WAY_ON}")

    def _set_aside(self, path: str, stamp: _Stamp) -> None:
        if stamp == _FOLDER:
            with suppress(OSError):  # it holds somebody else's files
                Path(path).rmdir()
            return
        # A file with other hard links is written in place, so that they get its old bytes too.
        is_same = stamp.inode == self._start.get(path, _FOLDER).inode
        in_place = is_same and stamp.type == stat.S_IFREG and Path(path).stat().st_nlink > 1
        if (known := (path, _digest(path))) not in self._digests:
            source = shutil.copy2(path, self._copies / "linked") if in_place else path
            self._move(Path(source), f"run{self._runs}", path)
            self._digests.add(known)
        elif not in_place:
            Path(path).unlink()

    def _move(self, source: Path, when: str, path: str) -> None:
        self.replaced.mkdir(0o700, parents=True, exist_ok=True)
        target = self.replaced / when / shown(path).lstrip("/")
        while os.path.lexists(target):
            target = target.with_name(f"{target.name}~")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)
        self.moved.add(path)


def _only_once(cause: str) -> InputError:
    return InputError(f"{cause}, so it was run only once; {_WAY_ON}")
