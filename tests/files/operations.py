"""Do random things to the files of a folder, and print what each did: `operations.py MODE SEED RECORD`."""

import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a", "b", "new", "d", "d/x", "d/new", "d/e", "d/e/y", "link", "dlink/x", "new/z", "d/../b"]


def fill(folder):
    (folder / "d/e").mkdir(parents=True)
    for name in ("a", "b", "d/x", "d/e/y"):
        (folder / name).write_text(name)
    (folder / "link").symlink_to("a")
    (folder / "dlink").symlink_to("d")


def describe(folder):
    found = {}
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            found[entry.name] = "->", os.readlink(entry)
        elif entry.is_dir():
            found[entry.name] = describe(entry.path)
        else:
            found[entry.name] = Path(entry).read_text(), entry.stat().st_mode
    return found


def write(path, mode):
    with open(path, mode) as file:
        file.write(mode)


def within(path):
    home = os.getcwd()
    os.chdir(path)
    try:
        write("inner", "a")
        return os.path.relpath(os.getcwd(), home)
    finally:
        os.chdir(home)


OPERATIONS = [
    lambda one, other: write(one, "w"),
    lambda one, other: write(one, "a"),
    lambda one, other: write(one, "x"),
    lambda one, other: write(one, "r+"),
    lambda one, other: Path(one).read_text(),
    lambda one, other: sorted(os.listdir(one)),
    lambda one, other: os.truncate(one, 1),
    lambda one, other: os.chmod(one, 0o750),
    lambda one, other: os.remove(one),
    lambda one, other: os.mkdir(one),
    lambda one, other: os.rmdir(one),
    lambda one, other: shutil.rmtree(one),
    lambda one, other: within(one),
    lambda one, other: os.replace(one, other),
    lambda one, other: os.replace(one, other),
    lambda one, other: os.symlink(os.path.basename(one), other),
    lambda one, other: shutil.copy2(one, other) and None,
]


def act(seed):
    choose, outcomes = random.Random(seed).choice, []
    for _ in range(25):
        try:
            outcomes.append(choose(OPERATIONS)(choose(NAMES), choose(NAMES)))
        except OSError as error:
            outcomes.append(type(error).__name__)
    return outcomes, describe(".")


def main(mode, seed, record):
    from colabguard.files import hiding, interposer

    interposer.adopt()
    if mode == "journal":
        os.mkdir(journal := os.path.join(record, "journal"))
        interposer.loaded().begin(journal, is_overlay=False)
    elif mode != "plain":
        hiding.hide_all_changes(record)
    print(act(int(seed)), flush=True)
    os.kill(os.getpid(), 9)


if __name__ == "__main__":
    main(*sys.argv[1:])
