"""A program under an overlay sees what it would see on real files, and changes none."""

import os
import subprocess

import pytest

from tests.helpers import run_python
from truelap.system import landlock

pytestmark = pytest.mark.slow

# Each seed makes a folder of files, and works on it at random in many ways.
PROGRAM = """
import glob, hashlib, os, pathlib, random, shutil, sys, tempfile
top, is_private = os.environ["TOP"], os.environ["VIEW"]
if is_private:
    from truelap.introspect.file_calls import redirect
    from truelap.system.overlay import Overlay
    redirect(Overlay(os.environ["VIEW"], ["/dev", "/proc"]))
FILES = ["a", "b", "d/a", "d/e/b", "to_a", "to_d/a", "d/../b", "new"]
FOLDERS = ["d", "d/e", "n", "empty"]

def write(path, mode):
    with open(path, mode) as file:
        file.write(mode)

def by_renaming(path):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        file.write(b"whole")
    os.replace(file.name, path)

def in_a_new_folder(path):
    os.makedirs("run/1", exist_ok=True)
    os.chdir("run/1")
    write("log", "a")
    assert os.getcwd().endswith("/run/1") and os.getcwd().startswith(top)
    os.chdir("../..")

ON_FILES = [
    *(lambda p, m=m: write(p, m) for m in ("w", "a", "r+", "x")), by_renaming, in_a_new_folder,
    os.remove, lambda p: pathlib.Path(p).unlink(), lambda p: pathlib.Path(p).write_text("text"),
    lambda p: os.truncate(p, 1), lambda p: shutil.copy2(p, "copy"), lambda p: os.rename(p, "moved"),
    lambda p: os.close(os.open(os.fsencode(p), os.O_WRONLY | os.O_TRUNC)),
    lambda p: (os.symlink(p, "last"), write("last", "w")), lambda p: pathlib.Path(p).touch(),
]
ON_FOLDERS = [
    shutil.rmtree, os.rmdir, os.mkdir, lambda p: shutil.move(p, "old"),
    lambda p: shutil.copytree(p, "backup"), lambda p: shutil.rmtree("old"),
]
for seed in range(60):
    os.chdir(f"{top}/{seed}")
    draw, seen = random.Random(seed), []
    for _ in range(12):
        ways, paths = draw.choice([(ON_FILES, FILES), (ON_FILES, FILES), (ON_FOLDERS, FOLDERS)])
        way, path = draw.choice(ways), draw.choice(paths)
        if os.path.isdir(os.path.dirname(os.path.realpath(path))) and os.path.isdir("d"):
            try:
                way(path)
            except OSError as error:
                seen.append(type(error).__name__)
    for folder, folders, files in os.walk("."):
        for path in (os.path.join(folder, name) for name in folders + files):
            content = os.path.isfile(path) and pathlib.Path(path).read_text()
            seen.append(f"{path} {os.path.islink(path)} {os.path.isdir(path)} {content}")
    print(seed, sorted(seen), sorted(glob.glob("*/*")))
"""


def plant(top):
    for seed in range(60):
        (folder := top / str(seed) / "d" / "e").mkdir(parents=True)
        for name in ("b", "../a", "../../a", "../../b"):
            (folder / name).write_text(f"precious {name}")
        (top / str(seed) / "empty").mkdir()
        (top / str(seed) / "to_a").symlink_to("a")
        (top / str(seed) / "to_d").symlink_to(top / str(seed) / "d")
    return top


def content(top):
    return {path: path.is_file() and path.read_bytes() for path in top.rglob("*")}


def test_it_sees_what_it_would_see_on_real_files_and_changes_none(tmp_path):
    real, private = plant(tmp_path / "real"), plant(tmp_path / "private")
    before = content(private)
    expected = run_python(PROGRAM, TOP=str(real), VIEW="")
    seen = run_python(PROGRAM, TOP=str(private), VIEW=str(tmp_path / "view"))
    assert seen.splitlines() == expected.splitlines()
    assert content(private) == before != content(real)
    assert all(word in expected for word in ("./old", "./backup", "./last True", "FileExistsError"))


@pytest.mark.skipif(not landlock.is_available(), reason="this kernel has no Landlock")
def test_linux_refuses_what_is_not_redirected(tmp_path):
    (kept := tmp_path / "kept").write_text("precious")
    (own := tmp_path / "own").mkdir()
    (own / "link").symlink_to(kept)
    commands = "rm kept; echo > kept; echo > own/link; mv kept own; touch new; echo yes > own/made"
    run_python(f"""
        import subprocess
        from truelap.system import landlock
        assert landlock.allow_writes_only_in([{str(own)!r}])
        subprocess.run({commands!r}, shell=True, cwd={str(tmp_path)!r})
    """)
    assert (kept.read_text(), (own / "made").read_text()) == ("precious", "yes\n")
    assert sorted(os.listdir(tmp_path)) == ["kept", "own"]
    assert subprocess.run(["rm", kept]).returncode == 0  # this process is as free as it was
