"""The files that --training-data stands for: given ones, those in a folder or a glob, and those of a Hub dataset."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from huggingface_hub import HfApi, hf_hub_download

from deconiep_lm_eval.runtime.errors import DeconIEPError, problem_text
from deconiep_lm_eval.runtime.keys import file_hash
from deconiep_lm_eval.scanning.scan_folder import MATCHES, PAGE, SCAN, is_a_scan

# What describes a dataset and holds none of its rows.
_NO_DATA = re.compile(r"\..*|_SUCCESS|(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.I)
_OURS = re.compile(
    r"((scan/)?(scan\.(json|html)|matches\.jsonl)|report\.(json|md|html)|flagged\.jsonl)(\.superseded)?"
    r"|scores/scores-.*|generators/.*-[0-9a-f]{8}(\.partial)?/.*|samples/.*_audit\.jsonl"
)
_ON_THE_HUB = re.compile(
    r"hf://datasets/(?P<id>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<glob>.+))?|(?P<bare>\w[\w.-]*/\w[\w.-]*)"
)


class DataFile(NamedTuple):
    """A file by its `name`: an absolute path, or `hf://datasets/ID@COMMIT/PATH`."""

    name: str
    size: int
    hash: str | None = None
    """The Hub's, for a file there: its SHA-256, or else its id in git."""

    def hashed(self) -> str:
        return self.hash or file_hash(Path(self.name))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The file itself. One from the Hub is downloaded for the block, so a dataset need not fit on the disk."""
        if not (found := self.hash and _ON_THE_HUB.fullmatch(self.name)):
            yield Path(self.name)
            return
        with tempfile.TemporaryDirectory(prefix="deconiep-") as folder:
            place: dict[str, Any] = {"repo_type": "dataset", "revision": found["revision"], "local_dir": folder}
            try:
                path = hf_hub_download(found["id"], found["glob"], **place)
            except Exception as error:  # The Hub client's errors share no base class.
                raise DeconIEPError(
                    f"{self.name} cannot be downloaded ({problem_text(error)}). Repeat the command to go on."
                ) from None
            yield Path(path)


def data_files(sources: Sequence[str], out: Path) -> list[DataFile]:
    """Each file once, in the order given. Our own files in `out` are left out, since they quote the items."""
    files: dict[str, DataFile] = {}
    for source in sources:
        if not (found := _local(source, out.resolve()) or _on_the_hub(source)):
            raise DeconIEPError(f"--training-data {source} holds no data files. Check the path or the pattern.")
        files |= {each.name: each for each in found}
    return list(files.values())


def holds_data(scan: Path) -> bool:
    """Whether the folder of a scan has other files than the scan's own."""
    return bool(_local(str(scan), scan.resolve()))


def _is_data(relative: PurePath) -> bool:
    return not (_NO_DATA.fullmatch(relative.name) or any(part.startswith(".") for part in relative.parts))


def _is_ours(file: Path, out: Path) -> bool:
    if file.name in (SCAN, MATCHES, PAGE) and is_a_scan(file.parent):
        return True
    return file.is_relative_to(out) and bool(_OURS.fullmatch(file.relative_to(out).as_posix()))


def _local(source: str, out: Path) -> list[DataFile]:
    source, files = os.path.expanduser(source), []  # noqa: PTH111  (A URL must keep its two slashes.)
    is_named = os.path.lexists(source)
    for path in map(Path, [source] if is_named else sorted(glob.glob(source, recursive=True))):  # noqa: PTH207
        if path.is_dir():
            files += sorted(each for each in _walked(path) if _is_data(each.relative_to(path)))
        elif is_named or _is_data(PurePath(path.name)):
            files.append(path)
    kept = (each for each in files if not _is_ours(each.resolve(), out))
    # Not resolved, since a link in the Hub's cache has the suffix and its target has none.
    return [DataFile(os.path.abspath(each), each.stat().st_size) for each in kept]  # noqa: PTH100


def _walked(folder: Path) -> Iterator[Path]:
    """Every file, through links too. A folder that cannot be read is an error, and not an empty one."""

    def refuse(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in names)


def _on_the_hub(source: str) -> list[DataFile]:
    if os.path.lexists(source) or not (named := _ON_THE_HUB.fullmatch(source)):
        return []
    # Here `*` reaches into folders too, so it takes all that a local glob would.
    name, pattern = named["id"] or named["bare"], (named["glob"] or "*").replace("**/", "*").rstrip("/")
    try:
        dataset = HfApi().dataset_info(name, revision=named["revision"], files_metadata=True)
    except Exception as error:  # The Hub client's errors share no base class.
        raise DeconIEPError(
            f"--training-data {source} is no file or folder, and the Hub did not serve it as a dataset "
            f"({type(error).__name__}). Check the name and, for a private dataset, HF_TOKEN."
        ) from None
    root = f"hf://datasets/{name}@{dataset.sha}"
    return [
        DataFile(f"{root}/{path}", each.size or 0, each.lfs.sha256 if each.lfs else each.blob_id)
        for each in dataset.siblings or ()
        if _is_data(PurePath(path := each.rfilename)) and any(fnmatch(path, pattern + end) for end in ("", "/*"))
    ]
