"""
Assignment of a role to each column of a raw table: feature, label, ignored or excluded.

:class:`RoleInference` infers the roles, and :class:`SchemaMatcher` takes them from a training
file. Both report every ambiguity in one ``UnclearTableError``.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sage_svm import limits
from sage_svm.errors import UnclearTableError
from sage_svm.io.arrays import RealArray, encode_fields
from sage_svm.io.dataset import Dataset
from sage_svm.io.raw_table import RawTable
from sage_svm.io.scalars import join_truncated, to_object_array
from sage_svm.io.schema import (
    EXCLUDED,
    FEATURE,
    IGNORED,
    LABEL,
    MAX_CATEGORIES,
    MISSING_TOKENS,
    CategoricalColumn,
    LabelColumn,
    ReadOptions,
    Schema,
    SchemaField,
    describe_missing_cells,
)
from sage_svm.utils.typing import Array

type _ColumnAssignment = tuple[list[int], int | None]
"""The feature columns and the label column."""

_MAX_DIAGNOSTICS = 12
_LABEL_NAMES = ("label", "labels", "class", "target")
_MAX_INTEGER_CLASSES = 50
_MAX_INTEGER_CLASSES_WITH_TEXT = 10
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)([\W_](no|number))?\W*|unnamed: 0|row[\W_]?names?)|.*[a-z](Id|ID)|"
)
_COUNTER = re.compile(
    r"(?i:#|idx|index|key|n[or]\.?|num(ber)?|(s|sl|sr|serial)[\W_]*no\.?"
    r"|(row|obs|observation|case|sample|record|serial|subject|patient)[\W_]*(no\.?|num|number)?)"
)
_QUANTITY = re.compile(r"[<>~]?\s*[+-]?\d+([.,]\d+)?\s*[^\W\d]{0,8}")


class _RoleAssigner:
    """A ``table``, its ambiguities, and the options that would resolve them."""

    def __init__(self, table: RawTable, options: ReadOptions) -> None:
        self.table, self.options = table, options
        self._messages: list[str] = []
        self._suggested_options: dict[str, object] = {}
        if table.units_line and not options.units:
            self.report_ambiguity(
                f"line {table.units_line}, under the header, seems to hold units; pass units=True "
                "to leave it out",
                units=True,
            )

    def report_ambiguity(self, message: str, **suggested_options: object) -> None:
        """Record an ambiguity. A list-valued option extends the list suggested earlier."""
        self._messages.append(message)
        for name, value in suggested_options.items():
            earlier = self._suggested_options.get(name)
            if isinstance(earlier, list) and isinstance(value, list):
                value = earlier + value
            self._suggested_options[name] = value

    def raise_ambiguities(self) -> None:
        """Raise one ``UnclearTableError`` with all recorded messages."""
        count = len(self._messages)
        if count == 1:
            raise UnclearTableError(self._messages[0], self._suggested_options)
        if count:
            lines = [f"{count:,} ambiguities:"]
            lines += [f"- {message}" for message in self._messages[:_MAX_DIAGNOSTICS]]
            if count > _MAX_DIAGNOSTICS:
                lines.append(f"- and {count - _MAX_DIAGNOSTICS:,} more")
            raise UnclearTableError("\n".join(lines), self._suggested_options)

    def report_non_numeric_cells(self, column: int, is_label: bool = False) -> None:
        """Record the first cell of a numeric ``column`` that is not a number."""
        table = self.table
        is_invalid, key = table.find_non_numeric_cells(column), table.get_key(column)
        if not is_invalid.any():
            return
        others = f", nor are {is_invalid.sum() - 1:,} more" if is_invalid.sum() > 1 else ""
        text = f"{table.describe_first_cell(column, is_invalid)}, not a number{others}"
        text += ". Correct that"
        if not is_label:
            text += f", or pass ignore={[key]} to leave the column out"
        if len(table.get_categorical(column).categories) <= 20:
            text += f", or pass categories={[key]} to take it as text"
            if is_label:  # a column listed in `categories` is otherwise a feature
                self.report_ambiguity(f"{text}, with {key!r} as label", categories=[key], label=key)
            else:
                self.report_ambiguity(text, categories=[key])
        else:
            self.report_ambiguity(text, **({} if is_label else {"ignore": [key]}))

    def report_missing_cells(self, masks: dict[int, Array], can_impute: bool = True) -> None:
        """Record the counts of missing cells, given their mask for each column."""
        masks = {column: mask for column, mask in masks.items() if mask.any()}
        if masks:
            first = min(masks, key=lambda column: masks[column].argmax())
            names = [*map(self.table.format_column, masks)]
            counts = describe_missing_cells(np.column_stack([*masks.values()]), names)
            advice = "missing='drop' to leave those rows out"
            if can_impute:
                advice = f"missing='impute' to fill them in from the training rows, or {advice}"
            cell = self.table.describe_first_cell(first, masks[first])
            policy = "impute" if can_impute else "drop"
            self.report_ambiguity(f"{cell}. {counts}. Pass {advice}", missing=policy)


def _get_integer_values(table: RawTable, column: int) -> Array | None:
    """Return the finite values of a numeric ``column`` if all are integers, else ``None``."""
    values = table.get_floats(column)
    values = values[np.isfinite(values)]
    are_integers = len(values) and not (values[:50] % 1).any() and not (values % 1).any()
    return values if are_integers and not table.is_text(column) else None


def is_identifier(table: RawTable, column: int) -> bool:
    """Return whether both the name and the cells of ``column`` indicate a row identifier."""
    name = table.get_name(column)
    if name is None or not (_IDENTIFIER.fullmatch(name) or _COUNTER.fullmatch(name)):
        return False
    integers = _get_integer_values(table, column)
    if integers is None and not table.is_text(column):
        return False
    distinct = table.get_categorical(column).categories if integers is None else np.unique(integers)
    if _IDENTIFIER.fullmatch(name):
        return name.lower() == "id" or 2 * len(distinct) > len(table)
    return len(distinct) == len(table)


def _is_possible_identifier(table: RawTable, column: int) -> bool:
    """Return whether an unnamed ``column`` counts the rows, or has a large integer for each."""
    is_unnamed_text_file = table.names is None and table.read_strings
    integers = _get_integer_values(table, column) if is_unnamed_text_file else None
    if integers is None or len(integers) < 5:
        return False
    count, distinct_count = len(integers), len(np.unique(integers))
    if distinct_count == count and (np.ptp(integers) < count or count >= 30):
        return True
    return bool(count >= 30 and distinct_count > 0.9 * count and integers.min() >= 1000)


def _count_classes(table: RawTable, column: int) -> int:
    """Return the class count if ``column`` repeats a few strings or integers, and 0 otherwise."""
    row_count = len(table)
    if table.is_text(column):
        count = len(table.get_categorical(column).categories)
        return count if 2 <= count < max(row_count, 3) and count <= max(20, row_count / 2) else 0
    integers = _get_integer_values(table, column)
    count = 0 if integers is None else len(np.unique(integers))
    return count if 2 <= count <= max(2, min(_MAX_INTEGER_CLASSES, row_count // 3)) else 0


def _filter_numeric(table: RawTable, columns: Sequence[int]) -> list[int]:
    return [j for j in columns if not table.is_text(j) and j not in table.nominal_columns]


def _has_label_name(table: RawTable, column: int) -> bool:
    return (table.get_name(column) or "").lower() in _LABEL_NAMES


def _find_label_candidates(table: RawTable, columns: list[int], task: str | None) -> list[int]:
    """Return those of ``columns`` that could be the label, for ``task`` if it is given."""
    names = {j: table.names[j].lower() for j in columns} if table.names else {}
    eligible = _filter_numeric(table, columns) if task == "regression" else columns
    if named := [j for j in eligible if _has_label_name(table, j)]:
        return named
    y_columns = [j for j in eligible if names.get(j) == "y"]
    is_coordinate = any(  # y directly after x
        names.get(j - 1) == "x" and j != columns[-1] and not table.is_text(j) for j in y_columns
    )
    if task == "regression":
        return y_columns if y_columns and not is_coordinate else eligible
    counts = {j: count for j in columns if (count := _count_classes(table, j))}
    text_columns = [j for j in counts if table.is_text(j)]
    if is_coordinate and text_columns:
        counts = {j: count for j, count in counts.items() if names[j] not in ("x", "y")}
    elif len(y_columns) == 1 and (y_columns[0] in counts or not counts):
        return y_columns
    # If there is a text candidate, many distinct integers are a measurement, unless they are last.
    candidates = [
        j
        for j, count in counts.items()
        if not text_columns
        or j in text_columns
        or count <= _MAX_INTEGER_CLASSES_WITH_TEXT
        or j == columns[-1]
    ]
    candidates += [j for j in y_columns if not is_coordinate and j not in candidates]
    is_count = len(candidates) == 1 and not text_columns and counts.get(candidates[0], 0) > 2
    if task is None and is_count and table.names and candidates[0] != columns[-1]:
        candidates.append(columns[-1])  # e.g. a count of bedrooms, followed by the price
    return candidates


def describe_excess_classes(labels: Array) -> str | None:
    """Return a message if ``labels`` resemble regression targets, else ``None``."""
    count = len(set(labels.tolist()))
    is_continuous = labels.dtype.kind == "f" and bool((labels % 1).any())
    max_count = 20 if is_continuous else max(20, min(len(labels) / 4, 500))
    if count <= max_count and not (is_continuous and count == len(labels) > 2):
        return None
    return f"{count:,} distinct labels are too many for classes"


def describe_equal_labels(table: RawTable, column: int, options: ReadOptions) -> str | None:
    """Return a message if a ``column`` that may hold classes has several spellings of a number."""
    if options.task == "regression" or options.spellings == "merge" or table.is_text(column):
        return None
    max_count = max(20, min(len(table) / 2, limits.CLASSES.most))
    if len(np.unique(table.get_floats(column))) > max_count:  # regression targets seldom repeat
        return None
    groups = [" and ".join(map(repr, group)) for group in table.find_equal_numbers(column)]
    if not groups:
        return None
    return (
        f"column {table.format_column(column)} has {join_truncated(groups, 5)}, which are equal as "
        "floats. Pass spellings='keep' if they are different classes, and otherwise "
        "spellings='merge'"
    )


class RoleInference(_RoleAssigner):
    """Infers a schema. ``declared_columns`` are categorical; ``kept_columns`` are not excluded."""

    def __init__(self, table: RawTable, options: ReadOptions) -> None:
        super().__init__(table, options)
        self.notes = list(table.notes)
        self.declared_columns = set(map(table.find_column, options.categories))
        self.kept_columns = self.declared_columns | set(map(table.find_column, options.keep))
        self.roles = dict.fromkeys(table.columns, FEATURE)
        self.roles |= dict.fromkeys(map(table.find_column, options.ignore), IGNORED)
        self.label: int | None = None

    def _assign_roles(self, label: LabelColumn) -> None:
        """Assign every role, or raise ``UnclearTableError`` with all ambiguities."""
        if label is not None and label is not False:
            self.label = self.table.find_column(label)
            self.roles[self.label] = LABEL
        for column in self._list_features() if self.table.names else ():
            if column not in self.kept_columns and is_identifier(self.table, column):
                self._exclude_column(column, "it identifies the rows")
        if label is None:
            self._infer_label()
        self._check_unnamed_identifier()
        if self.label is not None:
            self._check_label(self.label)
        finite_columns = self._find_finite_columns()
        for column in self._list_features():
            if column not in finite_columns:
                self._check_feature(column)
        self._check_names()
        if not self.options.missing:
            used = (j for j, role in self.roles.items() if role in (FEATURE, LABEL))
            masks = {j: self._find_missing_cells(j) for j in used if j not in finite_columns}
            self.report_missing_cells(masks)
        self.raise_ambiguities()

    def build_dataset(self, label_key: LabelColumn, y: Array | RealArray | None) -> Dataset:
        """Encode the features. ``y`` is used if no column is the label."""
        self._assign_roles(label_key)
        features, label, options = self._list_features(), self.label, self.options
        if not features:
            raise ValueError(" ".join(["no feature column remains.", *self.notes]))
        if label is not None:
            self._drop_unlabelled_rows(label)
            if self._is_categorical(label):
                y = self._get_categorical(label).to_array()
            else:
                y = self.table.read_labels(label)
        table = self.table
        categorical = {j: self._get_categorical(j) for j in features if self._is_categorical(j)}
        categories = {j: tuple(column.categories) for j, column in categorical.items()}
        fields = tuple(SchemaField(table.get_name(j), categories.get(j)) for j in features)
        file = tuple((table.get_name(column), role) for column, role in self.roles.items())
        schema = Schema(fields, options.missing, options.spellings, file, table.decimal)
        numeric = table.to_real_array([j for j in features if j not in categorical])
        points = encode_fields(schema, numeric, [*categorical.values()])
        unused_columns = {
            index: table.frame[column].to_numpy()
            for index, (column, role) in enumerate(self.roles.items())
            if role in (IGNORED, EXCLUDED)
        }
        if categorical:
            self.notes.append(f"Read as categories: {table.format_columns([*categorical])}.")
        label_name = None if label is None else table.get_name(label) or None
        points = replace(points, unused_columns=unused_columns)
        return Dataset(points, y, label_name, self.notes, missing=options.missing)

    def _drop_unlabelled_rows(self, label: int) -> None:
        is_labelled = ~self._find_missing_cells(label)
        if not is_labelled.any():
            name = self.table.format_column(label)
            raise ValueError(f"column {name} has no labels; pass label=False")
        if not is_labelled.all():
            count = f"{np.count_nonzero(~is_labelled):,} of {len(is_labelled):,} rows"
            self.notes.append(f"Left out for having no label: {count}.")
            self.table = self.table.select_rows(is_labelled)

    def _list_features(self) -> list[int]:
        return [column for column, role in self.roles.items() if role == FEATURE]

    def _is_categorical(self, column: int) -> bool:
        is_nominal = column in self.table.nominal_columns and column != self.label
        return column in self.declared_columns or is_nominal or self.table.is_text(column)

    def _get_categorical(self, column: int) -> CategoricalColumn:
        """Return ``column`` as categories. In a declared one, only '' and '?' are missing."""
        known = []
        if column in self.declared_columns:
            cells = set(self.table.get_raw_cells(column))
            texts = {str(cell).strip() for cell in cells if cell == cell}
            known = [text for text in texts if text.lower() in MISSING_TOKENS - {"", "?"}]
        categorical = self.table.get_categorical(column, known)
        return categorical.merge_spellings() if self.options.spellings == "merge" else categorical

    def _find_missing_cells(self, column: int) -> Array:
        if column in self.declared_columns:
            return self._get_categorical(column).missing_mask
        return self.table.find_missing_cells(column)

    def _find_finite_columns(self) -> set[int]:
        """Return the columns of finite numbers in one vectorized pass, for wide tables."""
        parsed = np.array(sorted(self.table.parsed_columns - self.declared_columns), int)
        return set(parsed[np.isfinite(self.table.frame[parsed].to_numpy(float)).all(axis=0)])

    def _exclude_column(self, column: int, reason: str) -> None:
        self.roles[column] = EXCLUDED
        name, key = self.table.format_column(column), self.table.get_key(column)
        self.notes.append(f"Left out column {name}: {reason}. To use it, pass keep={[key]}.")

    def _check_unnamed_identifier(self) -> None:
        features, first = self._list_features(), self.table.columns[0]
        is_undecided = len(features) > 1 and first in features and first not in self.kept_columns
        if is_undecided and _is_possible_identifier(self.table, first):
            self.report_ambiguity(
                "column 0 (from 0) may be a row identifier. Pass ignore=[0] if it is, and "
                "keep=[0] if it is a feature",
                ignore=[0],
            )

    def _infer_label(self) -> None:
        table, task = self.table, self.options.task
        reserved = self.kept_columns - {
            j for j in self.declared_columns if _has_label_name(table, j)
        }
        eligible = [column for column in self._list_features() if column not in reserved]
        if len(eligible) > 2 and _is_possible_identifier(table, eligible[0]):
            eligible = eligible[1:]
        candidates = _find_label_candidates(table, eligible, task)
        if len(candidates) == 1:
            self.label = candidates[0]
            self.roles[self.label] = LABEL
            self.notes.append(f"The label is column {table.format_column(self.label)}.")
            return
        text = (
            "which column is the label? Pass its name or number as label, or label=False for none. "
            f"The candidates are {table.format_columns(candidates or eligible)}"
        )
        numeric = _filter_numeric(table, eligible)
        if task == "classification" and numeric:
            text += f". To predict a number, such as {table.format_columns(numeric)}, also pass "
            text += "task='regression'"
        self.report_ambiguity(text, label=...)

    def _check_label(self, column: int) -> None:
        table, task = self.table, self.options.task
        if column not in self.declared_columns:
            self._check_equal_labels(column)
        if is_categorical := self._is_categorical(column):
            if task == "regression":
                is_invalid = table.find_non_numeric_cells(column) | table.find_missing_cells(column)
                cell = table.describe_first_cell(column, is_invalid)
                self.report_ambiguity(f"a regression's label must be a number, but {cell}")
            self._check_spellings(column)
            self._check_missing_token_class(column)
            values = self._get_categorical(column).to_array()
        elif table.find_non_numeric_cells(column).any():
            self.report_non_numeric_cells(column, is_label=True)
            return
        else:
            values = table.get_floats(column)
        if task != "classification":
            return
        excess = describe_excess_classes(values[~self._find_missing_cells(column)])
        if excess and is_categorical:
            self.report_ambiguity(f"in column {table.format_column(column)}, {excess}")
        elif excess:
            self.report_ambiguity(f"{excess}; pass task='regression'", task="regression")

    def _check_missing_token_class(self, column: int) -> None:
        """Report a missing-value token that may be a class, as NA may be North America."""
        cells = self.table.get_raw_cells(column)[self._find_missing_cells(column)]
        tokens = sorted({cell.strip() for cell in cells if isinstance(cell, str)} - {"", "?"})
        if tokens and not self.options.missing:
            key = self.table.get_key(column)
            self.report_ambiguity(
                f"if {tokens[0]!r} is a class, pass categories={[key]} and label={key!r}"
            )

    def _check_equal_labels(self, column: int) -> None:
        if message := describe_equal_labels(self.table, column, self.options):
            if self.options.spellings == "keep":
                self.declared_columns.add(column)
            else:
                self.report_ambiguity(message, spellings="keep")

    def _check_spellings(self, column: int) -> None:
        name = self.table.format_column(column)
        message = self._get_categorical(column).describe_spelling_variants(name)
        if message and self.options.spellings is None:
            self.report_ambiguity(message, spellings="merge")

    def _check_feature(self, column: int) -> None:
        table, key = self.table, self.table.get_key(column)
        if self._find_missing_cells(column).all():
            cell = table.describe_first_cell(column, table.find_missing_cells(column))
            message = f"{cell}, and so is all of that column; pass ignore={[key]}"
            self.report_ambiguity(message, ignore=[key])
            self.roles[column] = IGNORED
        elif not self._is_categorical(column):
            self.report_non_numeric_cells(column)
        elif column in self.kept_columns or column in table.nominal_columns:
            self._check_spellings(column)
        elif self._has_quantities(column):
            cell = table.describe_first_cell(column, table.find_non_numeric_cells(column))
            self.report_ambiguity(
                f"{cell}, a number with a unit or other text. Remove that text, or pass "
                f"ignore={[key]} to leave it out, or categories={[key]} to take it as text",
                ignore=[key],
            )
        elif len(table) >= 5 and (table.get_categorical(column).count_rows() == len(table)).any():
            self._exclude_column(column, "it has one word in every row")
        elif reason := self._get_categorical(column).describe_non_categorical():
            self._exclude_column(column, f"it has {reason}")
        else:
            self._check_spellings(column)

    def _has_quantities(self, column: int) -> bool:
        """Return whether ``column`` has many values such as '12 kg', not a few such as '1st'."""
        categories = self.table.get_categorical(column).categories
        if not all(map(_QUANTITY.fullmatch, categories[:MAX_CATEGORIES])):
            return False
        return len(categories) > min(10, len(self.table) / 2)

    def _check_names(self) -> None:
        seen: set[str | None] = set()
        for index, (column, role) in enumerate(self.roles.items()):
            name = self.table.get_name(column)
            if role == FEATURE and (name == "" or (name and name in seen)):
                text = f"two columns are named {name!r}"
                text = text if name else f"column {index} (from 0) has no name"
                message = f"{text}. Name it, or pass ignore={[index]}"
                self.report_ambiguity(message, ignore=[index])
            elif role == FEATURE:
                seen.add(name)


class SchemaMatcher(_RoleAssigner):
    """Matches a test or prediction file with the training ``schema`` and classes."""

    def __init__(self, table: RawTable, options: ReadOptions, schema: Schema) -> None:
        super().__init__(table, options)
        self.schema = schema

    def build_dataset(self, label: LabelColumn, y: Array | RealArray | None) -> Dataset:
        """Return every row of ``table``: a missing cell is NaN, and a missing label ``None``."""
        table, schema = self.table, self.schema
        features, label_column = self._assign_columns(label)
        numeric, categorical, missing_masks = [], [], {}
        for field, column in zip(schema.fields, features, strict=True):
            if field.categories is None:
                numeric.append(column)
                missing_masks[column] = table.find_missing_cells(column)
                if (is_invalid := table.find_non_numeric_cells(column)).any():
                    cell = table.describe_first_cell(column, is_invalid)
                    self.report_ambiguity(f"{cell}, not a number")
            else:
                categorical.append(self._get_categorical(column, field.categories))
                missing_masks[column] = categorical[-1].missing_mask
        policy = self.options.missing or schema.missing
        if policy is None or (policy == "impute" and not schema.imputes):
            self.report_missing_cells(missing_masks, can_impute=False)
        self.raise_ambiguities()
        others = [j for j in table.columns if j not in {*features, label_column}]
        file = [(table.get_name(j), FEATURE) for j in features]
        file += [(table.get_name(j) or f"column {table.get_key(j)}", IGNORED) for j in others]
        file_schema = Schema(schema.fields, "impute", file=tuple(file))
        file_schema = file_schema.add_categories(column.categories for column in categorical)
        unused_columns = {k: table.get_raw_cells(j) for k, j in enumerate(others, len(features))}
        points = encode_fields(file_schema, table.to_real_array(numeric), categorical)
        points = replace(points, unused_columns=unused_columns)
        if label_column is None:
            return Dataset(points, y, notes=table.notes)
        labels = self._read_labels(label_column)
        return Dataset(points, labels, table.get_name(label_column), table.notes)

    def _get_categorical(self, column: int, known: Sequence[str]) -> CategoricalColumn:
        categorical = self.table.get_categorical(column, known)
        should_merge = "merge" in (self.schema.spellings, self.options.spellings)
        return categorical.merge_spellings(known) if should_merge else categorical

    def _read_labels(self, column: int) -> Array:
        table, classes = self.table, self.options.training_classes
        if text_classes := [label for label in classes if isinstance(label, str)]:
            return self._get_categorical(column, text_classes).to_array()
        if (is_invalid := table.find_non_numeric_cells(column)).any():
            keys = [table.get_key(column)]
            raise UnclearTableError(
                f"{table.describe_first_cell(column, is_invalid)}, not a number as a label; to "
                f"predict without the labels, pass ignore={keys}",
                {"ignore": keys},
            )
        values = table.get_floats(column).tolist()
        return to_object_array(None if np.isnan(v) else int(v) if v % 1 == 0 else v for v in values)

    def _assign_columns(self, label: LabelColumn) -> _ColumnAssignment:
        """Match the columns by name if both files have names, and by position otherwise."""
        table, schema, names = self.table, self.schema, self.schema.names
        label_column = None if label is None or label is False else table.find_column(label)
        ignored = set(map(table.find_column, self.options.ignore))
        if names and table.names:
            folded = {name.casefold() for name in table.names}
            if absent := [name for name in names if name.casefold() not in folded]:
                raise ValueError(
                    f"it lacks {', '.join(map(repr, absent))}, which the model needs; its columns "
                    f"are {table.format_columns(table.columns)}"
                )
            label_names = [schema.file[index][0] for index in schema.find_file_columns(LABEL)]
            if label is None and label_names and str(label_names[0]).casefold() in folded:
                label_column = table.find_column(label_names[0])
            features = [table.find_column(name) for name in names]
            return features, None if label_column in ignored else label_column
        reserved = {label_column, *ignored} - {None}
        remaining = [j for j in table.columns if j not in reserved]
        if len(remaining) == len(schema.fields):
            return remaining, label_column
        matches = [
            (features, j)
            for features, j in self._list_assignments()
            if self._is_plausible(features, j)
            if label_column in (None, j) and reserved.isdisjoint(features)
        ]
        if len({tuple(features) for features, _ in matches}) == 1:
            return matches[-1][0], None if label is False else matches[-1][1]
        raise ValueError(
            f"it has {len(remaining)} columns, and the model takes {len(schema.fields)}. Pass the "
            "number of any column of labels as label, and those of the other extra ones as ignore"
        )

    def _list_assignments(self) -> list[_ColumnAssignment]:
        """Return the positional matches with the training file, or with a subset of its roles."""
        table, file, assignments = self.table, self.schema.file, []
        if not file and len(table.columns) == len(self.schema.fields) + 1:
            candidates = _find_label_candidates(table, table.columns, None)
            return [([k for k in table.columns if k != j], j) for j in candidates]
        for absent_roles in ((), (LABEL,), (IGNORED, EXCLUDED)):
            roles = [role for _, role in file if role not in absent_roles]
            if len(roles) == len(table.columns):
                pairs = list(zip(table.columns, roles, strict=True))
                label = next((j for j, role in pairs if role == LABEL), None)
                assignment = [j for j, role in pairs if role == FEATURE], label
                if assignment not in assignments:
                    assignments.append(assignment)
        return assignments

    def _is_plausible(self, features: list[int], label: int | None) -> bool:
        """Return whether no numeric field gets text, and the ``label`` column has known classes."""
        table, classes = self.table, self.options.training_classes
        if len(table.columns) == len(self.schema.file):
            return True
        pairs = zip(features, self.schema.is_text, strict=True)
        if any(table.is_text(j) and not is_text for j, is_text in pairs):
            return False
        if label is None or not classes:
            return label is None or not table.is_text(label)
        return bool({*map(str, classes)} & {*table.get_categorical(label).categories})
