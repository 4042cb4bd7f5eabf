"""Later Debian releases, each in a directory of its own, for the servers that they carry.

A release is installed by debootstrap on first use, and kept in the user's cache. Delete its
directory to get newer packages. Installing and entering one both need root.
`python -m tests.support.debian RELEASE...` installs ahead of time.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = {
    "trixie": ["rabbitmq-server"],
    "sid": ["rabbitmq-server", "mysql-server-core"],
}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "amqpg-tests"

# What is mounted under this is seen by the one command, and goes when it ends.
_PRIVATE_MOUNTS = ["unshare", "--mount", "--propagation=private"]
_ENTER = """
root=$1 temporary=$2
shift 2
mkdir -p "$root$temporary"
mount --rbind "$temporary" "$root$temporary"
mount --rbind /dev "$root/dev"
mount --rbind /proc "$root/proc"
mount --bind /etc/hosts "$root/etc/hosts"
exec chroot "$root" "$@"
"""


def root(release):
    """The directory that holds `release`, installed now if need be. None is this system."""
    if release is None:
        return Path("/")
    if release not in PACKAGES:
        raise ValueError(f"the Debian release must be {' or '.join(PACKAGES)}, not {release!r}")
    directory = CACHE / release
    if not directory.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / f"{release}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not directory.exists():
                _install(release, directory)
    return directory


def inside(release):
    """The words that, put before a command, run it in `release`. None is this system.

    The command shares our network, processes and temporary directory, and no other files.
    """
    if release is None:
        return []
    script = ["sh", "-ec", _ENTER, "enter", str(root(release)), tempfile.gettempdir()]
    return [*_PRIVATE_MOUNTS, *script]


def _install(release, directory):
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        raise RuntimeError(f"installing Debian {release} needs root, and Debian's debootstrap")
    unfinished = directory.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    options = ["--variant=minbase", f"--include={','.join(PACKAGES[release])}"]
    done = subprocess.run(
        [*_PRIVATE_MOUNTS, "debootstrap", *options, release, unfinished],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"debootstrap could not install {release}:\n{done.stdout[-4000:]}")
    (unfinished / "etc/hosts").touch()
    shutil.rmtree(unfinished / "var/cache/apt")
    unfinished.rename(directory)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(root(name))
