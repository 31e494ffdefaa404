"""Files are written whole, keep their mode, and never replace one that perfcal did not write."""

import errno
import os
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest

from perfcal_runtime import Runtime
from perfcal_runtime.errors import InputError
from perfcal_runtime.locks import InUseError, exclusive_use, folder_lock
from perfcal_runtime.publishing import ANY_FILE, require_replaceable, write_files
from support.made_up import calibration, entry

USERS_OWN = "kernel,m,n,k,count\ndgemm,8,8,8,1\n"


def save_samples(path):
    with Runtime(workers={"cpu": 1}) as rt:
        a, c = rt.register(np.eye(8, order="F")), rt.register(np.eye(8, order="F"))
        rt.submit("dsyrk", a, c)
        rt.wait()
        try:
            rt.save_samples(path)
        except InputError as error:
            return 2, str(error)
    return 0, ""


@pytest.fixture(
    params=[
        ("index.html", "report {model} --out {folder}"),
        ("index.html", "compare {model} {model} --out {folder}"),
        ("rate.png", "plot {model} --out {file}"),
        ("rate.svg", "plot {model} --out {file}"),
        ("rate.pdf", "plot {model} --out {file}"),
        ("trace.json", "run cholesky --size 32 --tile 16 --workers cpu=1 --trace {file}"),
        ("samples.csv", None),
    ],
    ids=lambda param: f"{(param[1] or 'save').split()[0]}-{param[0]}",
)
def writer(request, cli, tmp_path):
    """A file's path, and a function that writes it and gives the status and the messages."""
    name, command = request.param
    calibration(tmp_path / "model", [entry()])
    (tmp_path / "out").mkdir()
    file = tmp_path / "out" / name

    def write():
        if command is None:
            return save_samples(file)
        done = cli(*command.format(model=tmp_path / "model", folder=file.parent, file=file).split())
        return done.status, done.err

    return file, write


def test_a_users_own_file_is_kept(writer):
    file, write = writer
    file.write_text(USERS_OWN)
    status, said = write()
    assert status == 2
    assert f"{file} is not a" in said
    assert file.read_text() == USERS_OWN


def test_an_earlier_result_is_replaced_through_its_link_and_keeps_its_mode(writer, tmp_path):
    file, write = writer
    assert write()[0] == 0
    target = file.rename(tmp_path / "elsewhere")
    file.symlink_to(target)
    target.chmod(0o600)
    inode = target.stat().st_ino
    assert write()[0] == 0
    assert file.is_symlink()
    assert (stat.S_IMODE(target.stat().st_mode), target.stat().st_ino != inode) == (0o600, True)


def test_a_full_disk_names_the_file_and_keeps_the_earlier_one(writer, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file, write = writer
    write()
    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    status, said = write()
    assert status == 2
    assert f"{file}: No space left on device; free some" in said
    assert [each.read_bytes() for each in file.parent.iterdir()] == [before]


def test_a_trace_replaces_neither_the_matrix_nor_a_model(cli, tmp_path):
    matrix = tmp_path / "a.mtx"
    matrix.write_text("%%MatrixMarket matrix coordinate real symmetric\n2 2 2\n1 1 4\n2 2 9\n")
    calibration(tmp_path, [entry()])
    for file in (matrix, tmp_path / "model.json"):
        before = file.read_bytes()
        assert cli("run", "sparse", matrix, "--trace", file).status == 2
        assert file.read_bytes() == before


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()))
    reader.start()
    write_files({pipe: "text"}, ANY_FILE)
    reader.join()
    assert (received, pipe.is_fifo()) == (["text"], True)


def test_a_loop_of_links_is_an_error(tmp_path):
    (tmp_path / "a").symlink_to("a")
    with pytest.raises(InputError, match="symbolic links"):
        write_files({tmp_path / "a": "text"}, ANY_FILE)


def test_the_drafts_of_a_killed_job_are_removed_but_not_those_of_a_running_one(tmp_path):
    script = (
        "import os, sys, pathlib; from perfcal_runtime.publishing import *\n"
        "os.fsync = lambda _: (print(flush=True), input())\n"
        "write_files({pathlib.Path(sys.argv[1]): 'text'}, ANY_FILE)"
    )
    (tmp_path / ".mine.part").touch()
    command = [sys.executable, "-c", script, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        write_files({tmp_path / "b": ""}, ANY_FILE)
        while_running = len(list(tmp_path.glob(".*.part")))
        job.kill()
    write_files({tmp_path / "b": ""}, ANY_FILE)
    assert while_running == 2
    assert sorted(each.name for each in tmp_path.iterdir()) == [".mine.part", "b"]


def test_a_file_has_one_writer_at_a_time_and_its_lock_is_removed(tmp_path):
    with (
        exclusive_use(tmp_path / "a"),
        pytest.raises(InUseError, match="another run"),
        exclusive_use(tmp_path / "a"),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_any_user_of_a_shared_folder_can_take_its_lock(tmp_path, monkeypatch):
    with folder_lock(tmp_path):
        assert stat.S_IMODE((tmp_path / ".lock").stat().st_mode) == 0o666
    opened = os.open

    def as_another_user(path, flags, *rest):
        if flags & os.O_RDWR and not flags & os.O_EXCL:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return opened(path, flags, *rest)

    # A released perfcal made it with the mode 0644.
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(os, "open", as_another_user)
    with folder_lock(tmp_path):
        assert subprocess.run(["flock", "-n", tmp_path / ".lock", "true"]).returncode == 1


def test_another_users_file_in_a_sticky_folder_is_refused_before_any_work(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    tmp_path.chmod(0o1777)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(InputError, match=r"another user's.*choose another --out"):
        require_replaceable(tmp_path / "a", ANY_FILE)
