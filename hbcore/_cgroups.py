"""The memory that Linux's control groups leave to this process. A limit on any group above its own counts too."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
# By file system, cgroup v2 and v1: the files of a group's limit and usage, and the prefix of its totals in memory.stat.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def cgroup_headroom(resident: int) -> float:
    """The fewest bytes left under any limit. `resident` is this process's own use. The file cache counts as free."""
    headroom = math.inf
    for system, folder in _groups():
        limit_file, usage_file, total = _FILES[system]
        if (limit := _read(folder / limit_file)).isdigit():
            stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            cache = sum(int(stat.get(total + name, 0)) for name in ("active_file", "inactive_file"))
            used = int(_read(folder / usage_file) or resident) - cache
            headroom = min(headroom, int(limit) - used)
    return headroom


def _groups() -> Iterator[tuple[str, Path]]:
    """The file system and the folder of the process's group, and of each one above it. See cgroups(7) and proc(5)."""
    paths = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        (root, point), system = mount.split()[3:5], source.split()[0]
        if system in paths and (system == "cgroup2" or "memory" in source.split()[-1].split(",")):
            # A container may be shown only its own part of the tree, under a path that is the host's.
            own = paths[system].relative_to(root) if paths[system].is_relative_to(root) else PurePosixPath()
            yield from ((system, Path(point, part)) for part in (own, *own.parents))


def _read(path: Path) -> str:
    """Empty if the system has no such file, or hides it."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
