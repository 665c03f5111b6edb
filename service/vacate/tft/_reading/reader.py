"""Read all of a job's inputs into chunks, settle their columns, and refuse or announce what would change them."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa
import tensorflow_transform as tft

from . import formats, numbers, recipe, schema, spool, type_checks, usage
from .columns import Column, ParseOptions, count_gaps
from .inputs import Input, InputError
from .request import JobArguments
from .splitting import Splitter
from .spool import Chunk, Spooled
from .text import File

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_WHOLE = re.compile(r"-?(0\d?|[1-9]\d{0,17})")  # month=01 is a number, and zip=01234 is not
_GAP_EFFECTS = {"float32": "They are read as NaN", "string": "They are read as '', which vocabularies leave out"}


class Reader:
    def __init__(
        self, request: JobArguments, scratch: Path, tell: Callable[[str], None], on_rows: Callable[[int], None]
    ):
        self._request, self._tell = request, tell
        self._problems: dict[str, InputError] = {}  # by column
        self._gappy: list[Column] = []
        self.nans: dict[str, str] = {}  # the first place in each column at which the analysed split is read as NaN
        self.recipe = recipe.stored_in(request.existing) if request.existing else recipe.Recipe(short_times=True)
        self.recipe.fill = self.recipe.fill | request.fill
        declared = self._declared()
        files = self._spool(scratch, on_rows, {one.name for one in declared.columns} if declared else set())
        self.rows = {split: sum(self._rows_of(file, split) for file in files) for split in request.split_names}
        self._check_splits(files)
        self.recipe.text_gaps = self.recipe.text_gaps or schema.text_gaps(files)
        layout = declared or schema.inferred(files, request.types, self.recipe.fill)
        self.layout = schema.with_settings(layout, request.types, self.recipe)
        spellings = [self._check(file, is_inferred=declared is None) for file in files]
        self._settle_problems(is_inferred=declared is None)
        self._find_gaps(files)
        self.chunks: dict[str, list[Chunk]] = {split: [] for split in self.rows}
        for number, (split, chunks) in enumerate(self.chunks.items()):
            for file, spelling in (
                pair for pair in zip(files, spellings, strict=True) if self._rows_of(pair[0], split)
            ):
                part = number if request.shares else None
                chunks += [Chunk(len(chunks) + at, path, spelling, part) for at, path in enumerate(file.chunks)]

    def count_gaps(self) -> dict[str, dict[str, int]]:
        """By column and split, for the columns that have any."""
        counts = {column.name: dict.fromkeys(self.rows, 0) for column in self._gappy}
        for split, chunk in ((split, one) for split, some in self.chunks.items() for one in some if counts):
            table = chunk.read()
            for column in self._gappy:
                there = column.name in table.column_names
                gaps = count_gaps(table[column.name].combine_chunks(), column, chunk.spelling) if there else len(table)
                counts[column.name][split] += gaps
        return {name: one for name, one in counts.items() if any(one.values())}

    def _rows_of(self, file: Spooled, split: str) -> int:
        if shares := list(self._request.shares):
            return file.divided[shares.index(split)]
        return file.rows * (file.split == split)

    def _check_splits(self, files: Sequence[Spooled]) -> None:
        request, analysed = self._request, next(iter(self.rows))
        for file, name in ((file, name) for file in files for name in request.split_by if name not in file.names):
            if file.rows:
                known = ", ".join(map(repr, file.names))
                raise InputError(f"split_by names the column {name!r}, and {file.path} has only {known}.")
        if not request.existing and not self.rows[analysed]:
            raise InputError(f"split {analysed!r} ({files[0].path}) has no rows, so there is nothing to analyse.")
        for split in (one for one in request.shares if not self.rows[one]):
            self._tell(f"split {split!r} has no rows, since the input has too few different ones for its share")

    def _declared(self) -> schema.Layout | None:
        request = self._request
        self.recipe.rounded = [*self.recipe.rounded, *request.types]
        if request.feature_spec is not None:
            layout = schema.declared(request.feature_spec)
            self.recipe.defaults = {one.name: recipe.as_stored(one.default) for one in layout.columns if one.default}
            self.recipe.rounded = [one.name for one in layout.columns]
            return layout
        if request.existing and os.path.isdir(os.path.join(request.existing, "metadata")):
            return schema.declared(tft.TFTransformOutput(request.existing).raw_metadata)
        return None

    def _spool(self, scratch: Path, on_rows: Callable[[int], None], declared: set[str]) -> list[Spooled]:
        request, files = self._request, list[Spooled]()
        asked_for = declared | request.types.keys() | request.fill.keys()
        kinds = _partition_kinds([one for some in request.splits.values() for one in some], asked_for)
        splitter = Splitter(request.shares, request.split_by) if request.shares else None
        scratch.mkdir(exist_ok=True)

        def keeps(name: str) -> bool:
            return name in asked_for or not (declared or _PANDAS_INDEX.fullmatch(name))

        for split, one in ((split, one) for split, some in request.splits.items() for one in some):
            constants = {key: pa.scalar(text, pa.string()) for key, text in one.partitions.items() if key in kinds}
            with request.storage.local_copy(one, str(scratch / "fetched")) as path:
                if one.frame is None:
                    source = formats.open_file(
                        File(path, one.name), request, self._tell, first_release=not self.recipe.short_times
                    )
                else:
                    source = formats.open_frame(one.frame, one.name)
                constants = {
                    key: text.cast(pa.int64()) if kinds[key] and request.types.get(key) != "string" else text
                    for key, text in constants.items()
                }
                folder = scratch / f"input-{len(files)}"
                files.append(spool.spool(source, split, folder, constants, keeps, splitter, on_rows))
        return files

    def _check(self, file: Spooled, *, is_inferred: bool) -> ParseOptions:
        spelling, sound = ParseOptions({}, self.recipe.text_gaps, self.recipe.short_times), []
        for column in (one for one in self.layout.columns if file.rows and not one.blank):
            try:
                spelling.styles.update(
                    type_checks.check(file, column, is_declared=not is_inferred or column.name in self._request.types)
                )
                sound.append(column)
            except InputError as problem:
                self._problems.setdefault(column.name, problem)
        found = numbers.examine(file, sound, spelling)
        for column in (one for one in sound if one.name in found):
            findings = found[column.name]
            file.nans |= {column.name: findings.nan} if findings.nan else {}
            try:
                type_checks.check_numbers(findings, column)
                if column.name not in self.recipe.rounded:
                    self._mind_precision(findings, column, may_refuse=is_inferred or self.recipe.short_times)
            except InputError as problem:
                self._problems.setdefault(column.name, problem)
        return spelling

    def _mind_precision(self, findings: numbers.Findings, column: Column, *, may_refuse: bool) -> None:
        """A transform of the first release does not say whether the user chose float32, so it only gets a notice."""
        name, accept = column.name, f"types={{{column.name!r}: 'float32'}} accepts the rounding"
        if findings.merged and may_refuse:
            fill = f", with fill={{{name!r}: -1}} for its gaps" * bool(findings.nan or column.has_gaps)
            keep = (
                f"types={{{name!r}: 'int64'}} keeps it exact{fill}"
                if findings.all_whole
                else "Subtract an offset first"
            )
            keep = "Analyse again with another type" if self._request.existing else keep
            raise InputError(
                f"{findings.merged} would become float32, which cannot tell it from its neighbours. {keep}; {accept}."
            )
        if place := findings.merged or findings.rounded:
            self._tell(f"{place} is rounded, since float32 keeps only 7 digits; {accept}")

    def _settle_problems(self, *, is_inferred: bool) -> None:
        if not self._problems:
            return
        function, names = self._request.preprocessing_fn, list(self._problems)
        if used := usage.used_among(names, function, self.layout.schema) if function and is_inferred else names:
            raise self._problems[used[0]]
        self.recipe.blank = names
        columns = [dataclasses.replace(one, blank=one.name in names) for one in self.layout.columns]
        self.layout = dataclasses.replace(self.layout, columns=columns)

    def _find_gaps(self, files: Sequence[Spooled]) -> None:
        for column in (one for one in self.layout.columns if not one.blank):
            places = ((file, type_checks.first_gap(file, column, self.recipe.text_gaps)) for file in files if file.rows)
            file, place = next((pair for pair in places if pair[1]), (files[0], None))
            self._gappy += [column] * bool(place)
            if not place or column.default:
                continue
            if column.kind == "float32" and self._rows_of(file, next(iter(self.rows))):
                self.nans[column.name] = place
            example = "0" if column.kind == "float32" else "'none'"
            self._tell(
                f"column {column.name!r} has gaps, first at {place}. {_GAP_EFFECTS[column.kind]}. "
                f"To give them a value: fill={{{column.name!r}: {example}}}"
            )


def _partition_kinds(inputs: Sequence[Input], asked_for: set[str]) -> dict[str, bool]:
    """The partition columns, each with whether it holds whole numbers.

    A folder such as seed=1 that the user's path names, and that is the same for every file, is no column.
    """
    kinds = {}
    for key in dict.fromkeys(key for one in inputs for key in one.partitions):
        values = {one.partitions[key] for one in inputs if key in one.partitions}
        if (
            key in asked_for
            or len(values) > 1
            or any(key in one.partitions.keys() - one.named_partitions for one in inputs)
        ):
            texts = set(filter(None, values))
            kinds[key] = all(map(_WHOLE.fullmatch, texts)) and len(set(map(int, texts))) == len(texts)
    return kinds
