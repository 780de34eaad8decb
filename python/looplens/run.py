"""The files of a run folder."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Vector:
    """A steering vector, with its site and the mean norm of the activations there."""

    values: Array
    site: str
    norm: float


class Run:
    """A run folder, as its `run.json` describes it when it is opened."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self.manifest: dict[str, Any] = json.loads((self.folder / "run.json").read_bytes())

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def files(self) -> list[str]:
        """The results of the stages that have finished."""
        return [file["path"] for file in self.manifest["files"]]

    @property
    def sites(self) -> list[str]:
        """The sites that have activations."""
        return [file.stem for file in map(Path, self.files) if file.match("activations/*.npy")]

    def activations(self, site: str) -> Array:
        """[tokens, loops, width], mapped read-only from the disk."""
        mapped: Array = np.load(self._path(f"activations/{site}.npy"), mmap_mode="r")
        return mapped

    def tokens(self) -> dict[str, Array]:
        """Columns such as `seq_id`, `pos` and `token_id`, with an entry per row of activations."""
        with np.load(self._path("activations/meta.npz")) as columns:
            return dict(columns)

    def read(self, file: str) -> Any:
        """A JSON file's value, or the list of a JSON Lines file's."""
        with self._path(file).open("rb") as content:
            if file.endswith(".jsonl"):
                return [json.loads(line) for line in content]
            return json.load(content)

    def table(self, file: str, key: str | None = None) -> list[dict[str, Any]]:
        """The rows of a file that is a list, or of its list under `key`."""
        value = self.read(file)
        if key is None and isinstance(value, list):
            return value
        entries = value.items() if isinstance(value, dict) else []
        tables = {name: rows for name, rows in entries if isinstance(rows, list)}
        if key not in tables:
            raise KeyError(f"the key of a table in {file} is one of {list(tables) or [None]}")
        return tables[key]

    def vector(self, concept: str, site: str) -> Vector:
        """A concept's steering vector at a site in one loop, such as `resid.15@4`."""
        name = f"vectors/{concept}/{site}"
        values, note = np.load(self._path(f"{name}.npy")), self.read(f"{name}.json")
        return Vector(values, note["site"], note["norm"])

    def _path(self, file: str) -> Path:
        if file not in self.files:
            alike = [own for own in self.files if own.split("/")[0] == file.split("/")[0]]
            listed = ", ".join(alike or self.files) or "no results yet"
            raise FileNotFoundError(f"{self.folder} has no {file}. It has {listed}")
        return self.folder / file
