"""A long job's folder, which appears whole or not at all."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.storage import write_json


class OutputFolder:
    """A long job's output. Work collects in `<out>.partial`, where a rerun finds it, until `publish`.

    `marker` is a file that every finished output of this kind holds, with `signature` in its text.
    """

    def __init__(self, out: Path, marker: str, signature: str, overwrite: bool) -> None:
        self.out = out.expanduser().resolve()
        self.partial = Path(f"{self.out}.partial")
        self.result = self.partial / "result"
        self._overwrite = overwrite
        if self.out.is_file():
            raise DeconIEPError(f"{out} is a file. Give a folder as --out.")
        if self.out == Path.cwd() or os.path.ismount(self.out):
            raise DeconIEPError(
                f"--out {out} is the working directory or a mount point, which cannot be replaced. "
                f"Name a folder inside it, such as {out / 'result'}."
            )
        if self.out.exists() and any(self.out.iterdir()):
            marked = self.out / marker
            if not (marked.is_file() and signature.encode() in marked.read_bytes()):
                raise DeconIEPError(
                    f"{out} already exists and holds files that this command did not write, "
                    "so even --overwrite leaves it alone. Choose another --out."
                )
            if not overwrite:
                raise DeconIEPError(f"{out} already exists. Choose another --out, or pass --overwrite.")

    def begin(self, job: Any) -> None:
        """Create the work folder, or take up the one that the same job left."""
        record = self.partial / "job.json"
        if self.partial.exists() and any(not f.name.startswith(".") for f in self.partial.iterdir()):
            if not record.is_file():
                raise DeconIEPError(f"{self.partial} is in the way. Move it, or choose another --out.")
            if (earlier := _job_in(record)) != digest(job):
                if not self._overwrite:
                    raise DeconIEPError(
                        f"{self.partial} holds an unfinished run with other settings, models or data. "
                        "Repeat that command to resume it, or pass --overwrite to start anew."
                        if earlier
                        else f"{record} is damaged, so its run cannot be resumed. Pass --overwrite to start anew."
                    )
                shutil.rmtree(self.partial)
        self.partial.mkdir(parents=True, exist_ok=True)
        write_json(record, {"format_version": 1, "job": digest(job)})
        self.result.mkdir(exist_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)

    def publish(self) -> None:
        """Move the result into place. Files that the user added to an old output stay."""
        previous = self.partial / "previous"
        if self.out.exists():
            shutil.rmtree(previous, ignore_errors=True)
            self.out.rename(previous)
        try:
            self.result.rename(self.out)
        except BaseException:
            if previous.exists():
                previous.rename(self.out)
            raise
        for kept in previous.iterdir() if previous.exists() else ():
            if not (self.out / kept.name).exists():
                kept.rename(self.out / kept.name)
        self.discard()


def _job_in(record: Path) -> Any:
    try:
        return json.loads(record.read_bytes())["job"]
    except (ValueError, KeyError, TypeError):
        return None
