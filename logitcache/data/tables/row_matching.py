"""Finds the images that a table names by id, by file name or by the end of a path."""

import posixpath
import urllib.parse
from collections import defaultdict
from collections.abc import Callable, Sequence

from logitcache.data import splits
from logitcache.data.class_names import canonical
from logitcache.data.source import is_sample
from logitcache.data.tables import label_columns
from logitcache.data.tables.column_titles import ID_TITLES, LABEL_TITLES, plain_title
from logitcache.data.tables.table_files import Column, Table
from logitcache.errors import ConfigError, some

_TRIED_ROWS = 200


def _parts(path: str) -> tuple[list[str], str, str]:
    """The folders, the stem and the extension, each in one spelling."""
    *folders, name = canonical(path.replace("\\", "/")).split("/")
    stem, extension = posixpath.splitext(name) if is_sample(name) else (name, "")
    return [folder for folder in folders if folder not in ("", ".", "..")], canonical(stem), extension.lower()


def loose_name(path: str) -> str:
    """The same for names that differ only in folder, extension, case, punctuation or URL escapes."""
    return "".join(filter(str.isalnum, _parts(urllib.parse.unquote(path))[1].casefold()))


class Finder:
    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        self._by_path: dict[str, int] = {}
        self._by_folder: dict[str, dict[str, list[int]]] = {}  # by stem, then by the folder that holds the image
        for number, key in enumerate(keys):
            self._by_stem[_parts(key)[1]].append(number)
            self._by_path[key] = number

    def id_column(self, table: Table) -> Column | None:
        """The column whose values name the most images. Of equals, one with a usual title comes first."""
        chosen = table.decide("ids", lambda: self._guess_id_column(table), keeps_none=False)  # its images may yet come
        return chosen[0] if chosen else None

    def _guess_id_column(self, table: Table) -> list[Column]:
        def merit(column: Column) -> tuple[int, bool, bool]:
            tried = {str(value) for value in column.values[:_TRIED_ROWS] if value is not None}
            title = plain_title(column.title)
            found = sum(_parts(name)[1] in self._by_stem for name in tried)
            return found, title in ID_TITLES, bool(title)

        usable = [column for column in table.columns if plain_title(column.title) not in LABEL_TITLES]
        titled = [column for column in usable if plain_title(column.title) in ID_TITLES and merit(column)[0]]
        best = max(titled or usable, key=merit, default=None)
        # A column of class numbers names a few images by chance.
        enough = 1 if titled else min(table.length, _TRIED_ROWS) / 2
        return [best] if best is not None and merit(best)[0] >= max(enough, 1) else []

    def find_all(self, table: Table, images: Column, split: str | None, near: str = "") -> list[int | None]:
        """Each row's number in `keys`. Of namesakes, those `near` the table or in the row's split are meant."""
        row_splits = label_columns.find_splits(table.without(images), None)[1]
        found = []
        for row, value in enumerate(images.values):
            matches = self._matches(str(value), row_splits[row] or split, near)
            if len(matches) > 1:
                raise ConfigError(
                    f"{table.where(row)}: '{value}' could be {some([self.keys[n] for n in matches], 3)}. "
                    "Give that list as the data, and set image_root to the folder of its images."
                )
            found.append(matches[0] if matches else None)
        return found

    def _matches(self, name: str, split: str | None, near: str) -> list[int]:
        if (exact := self._by_path.get(posixpath.normpath(posixpath.join(near, name)))) is not None:
            return [exact]
        folders, stem, extension = _parts(name)
        matches = []
        for number in self._namesakes(stem, folders):
            own_folders, _, own_extension = _parts(self.keys[number])
            same_end = all(a == b for a, b in zip(reversed(folders), reversed(own_folders)))
            if same_end and extension in ("", own_extension):
                matches.append(number)
        preferences: list[Callable[[list[str]], bool]] = [
            lambda trail: "/".join([*trail, ""]).startswith(f"{near}/"),
            lambda trail: split is not None and split in map(splits.split_of, trail),
            lambda trail: split != splits.TEST and splits.TEST not in map(splits.split_of, trail),
            lambda trail: not any(map(splits.is_side_folder, trail)),
        ]
        for prefers in preferences if len(matches) > 1 else ():
            matches = [n for n in matches if prefers(self.keys[n].split("/")[:-1])] or matches
        return matches

    def _namesakes(self, stem: str, folders: list[str]) -> list[int]:
        """Each of many folders may hold a 1.jpg, so a row that names its folder is not compared with them all."""
        numbers = self._by_stem.get(stem, [])
        if not folders or len(numbers) < 2:
            return numbers
        if stem not in self._by_folder:
            self._by_folder[stem] = defaultdict(list)
            for number in numbers:
                self._by_folder[stem]["".join(_parts(self.keys[number])[0][-1:])].append(number)
        return self._by_folder[stem][""] + self._by_folder[stem][folders[-1]]
