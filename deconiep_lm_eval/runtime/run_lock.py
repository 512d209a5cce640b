"""One run at a time on an --out. The system frees the lock when its process dies."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from deconiep_lm_eval.runtime.errors import DeconIEPError

log = logging.getLogger(__name__)

_NAME = ".deconiep-lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def locked(out: Path | str, *, inside: bool = False) -> Iterator[None]:
    """Hold a lock on `out`: beside it, or `inside` a folder that is written in place, which may be a mount point.

    It leaves nothing behind. Under `accelerate launch`, the first process holds it for all.
    """
    path = Path(out).expanduser().resolve()
    follows = os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0"
    if follows or (not inside and os.path.ismount(path)):  # `OutputFolder` refuses that, and says why.
        yield
        return
    if inside and path.is_file():
        raise DeconIEPError(f"{out} is a file. Give a folder as --out.")
    within, beside = path / _NAME, path.parent / f".{path.name}{_NAME}"
    lock_file, other_lock_file = (within, beside) if inside else (beside, within)
    with _holding(lock_file, out):
        if other_lock_file.exists():
            with _holding(other_lock_file, out):
                pass
        yield


@contextmanager
def _holding(file: Path, out: Path | str) -> Iterator[None]:
    with ExitStack() as undo:
        try:
            for folder in reversed(file.parents):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    undo.callback(_remove, folder)
            undo.enter_context(FileLock(file, timeout=0))
        except Timeout:
            raise DeconIEPError(f"Another run is writing to {out}. Wait for it, or choose another --out.") from None
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise DeconIEPError(f"--out {out} cannot be written ({error}). Choose another.") from None
            log.warning(f"The file system of {out} has no locks. Start no other run on it.")
        undo.callback(_remove, file)  # While it is still held, so that it is never the next run's.
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):  # A folder that holds anything stays.
        path.rmdir() if path.is_dir() else path.unlink()
