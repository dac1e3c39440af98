"""Witness recipes on disk: `witnesses.json` beside a problem, and a journal in the cache.

A search writes each result to the journal at once, so it can be resumed and an audit never has
to change the corpus. `mutkern witness` then moves the journal into the file.
"""

import collections
import json
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.recipe import Recipe
from mutkern.errors import MutkernError
from mutkern.files import read_text, write_atomically
from mutkern.mutate.mutants import Mutant
from mutkern.witness.search import Search

FILE = "witnesses.json"
FORMAT = 1


@dataclass(frozen=True, slots=True)
class Record:
    """The witnesses of one mutant, and the state of its search on each device."""

    sources: str  # a digest of what was searched
    witnesses: tuple[Recipe, ...] = ()
    searches: Mapping[str, Search] = field(default_factory=dict)  # by device


class Store:
    """Reads and writes the records of one problem."""

    def __init__(self, loaded: LoadedProblem) -> None:
        self._loaded = loaded
        self.path = loaded.folder / FILE
        self._records = _read(self.path) if self.path.exists() else {}
        # The journal extends one version of the file. If the file is replaced, the journal is ignored.
        self._journal = self._journal_for(read_text(self.path) if self.path.exists() else "")
        for entry in sorted(self._journal.glob("*.json")):
            try:
                self._records |= _read(entry)
            except MutkernError:
                entry.unlink(missing_ok=True)

    def _journal_for(self, text: str) -> Path:
        return cache.place("searches", cache.digest(str(self.path), text))

    @property
    def witnesses(self) -> list[Recipe]:
        """Every stored witness, from the one that the most mutants share."""
        uses = collections.Counter(recipe for record in self._records.values() for recipe in record.witnesses)
        return [recipe for recipe, _ in uses.most_common()]

    def get(self, mutant: Mutant) -> Record:
        """Returns a mutant's record. After an edit, old witnesses are kept but old searches are not."""
        sources = cache.digest(self._loaded.digest, mutant.program.sources)[:12]
        record = self._records.get(mutant.id, Record(sources))
        problem = self._loaded.problem
        searches = {d: s for d, s in record.searches.items() if s.best is None or s.best.is_legal(problem)}
        legal = tuple(recipe for recipe in record.witnesses if recipe.is_legal(problem))
        is_current = record.sources == sources and legal == record.witnesses
        return Record(sources, legal, searches if is_current else {})

    def put(self, mutant: Mutant, record: Record) -> None:
        if self._records.get(mutant.id) != record:
            self._records[mutant.id] = record
            write_atomically(self._journal / f"{mutant.id}.json", _dump({mutant.id: record}))

    def save(self, current: Collection[Mutant], rules: Collection[str]) -> None:
        """Drops the records of sites that no longer exist, but not those of rules that were not loaded."""
        ids = {mutant.id for mutant in current}
        records = self._records.items()
        kept = {name: r for name, r in records if name in ids or name.rpartition("-")[0] not in rules}
        data = _dump(kept)
        write_atomically(self.path, data)
        shutil.rmtree(self._journal, ignore_errors=True)
        self._journal = self._journal_for(data.decode())


def _dump(records: Mapping[str, Record]) -> bytes:
    """Writes one line for each recipe and each mutant, so that a change reads well in a diff."""
    recipes: dict[str, Any] = {}

    def refer(recipe: Recipe) -> str:
        recipes[recipe.key] = recipe.to_json()
        return recipe.key

    def lines(table: Mapping[str, Any]) -> str:
        rows = (f"\n    {json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))
        return ",".join(rows) + "\n  "

    mutants = {
        name: {
            "sources": record.sources,
            "witnesses": [refer(recipe) for recipe in record.witnesses],
            "searches": {device: _search_to_json(s, refer) for device, s in sorted(record.searches.items())},
        }
        for name, record in records.items()
    }
    parts = (f'"format": {FORMAT}', f'"recipes": {{{lines(recipes)}}}', f'"mutants": {{{lines(mutants)}}}')
    return ("{\n  " + ",\n  ".join(parts) + "\n}\n").encode()


def _search_to_json(search: Search, refer: Callable[[Recipe], str]) -> dict[str, Any]:
    fields = {**vars(search), "best": search.best and refer(search.best)}
    return {name: value for name, value in fields.items() if value}


def _read(path: Path) -> dict[str, Record]:
    try:
        data = json.loads(read_text(path))
        if data["format"] != FORMAT:
            raise MutkernError(
                f"{path}: this is format {data['format']!r}; this version of mutkern reads format {FORMAT}"
            )
        recipes = {key: Recipe.from_json(recipe) for key, recipe in data["recipes"].items()}
        return {
            name: Record(
                record["sources"],
                tuple(recipes[key] for key in record["witnesses"]),
                {device: _search_from_json(search, recipes) for device, search in record["searches"].items()},
            )
            for name, record in data["mutants"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise MutkernError(
            f"{path}: damaged ({cause}). Restore it, or delete it and run `mutkern witness`"
        ) from None


def _search_from_json(data: Mapping[str, Any], recipes: Mapping[str, Recipe]) -> Search:
    search = Search(**data)
    best = recipes[data["best"]] if "best" in data else None
    return replace(
        search,
        best=best,
        budget=int(search.budget),
        tried=int(search.tried),
        discarded=int(search.discarded),
        score=float(search.score),
        severity=float(search.severity),
    )
