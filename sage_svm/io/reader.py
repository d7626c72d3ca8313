"""
Reading data files: compression, text encodings, workbooks, MATLAB, NumPy and svmlight files.

The labels are a column, an array or a second file. ``raw_table`` parses delimited text and ARFF.
"""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, SupportsIndex, TypeGuard, overload

import numpy as np

from sage_svm import limits
from sage_svm.errors import SizeLimitError, UnclearTableError
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import is_sparse, to_canonical_csr, to_dense
from sage_svm.io.dataset import Dataset
from sage_svm.io.scalars import UNDERFLOW_MESSAGE, is_underflow, validate_choice, validate_integer
from sage_svm.io.schema import CategoricalColumn, ColumnKey, LabelColumn, ReadOptions
from sage_svm.io.text_layout import has_tiny_exponent
from sage_svm.utils.files import PathLike, check_archive, check_unpacked_size, read_decompressed
from sage_svm.utils.progress import track_progress
from sage_svm.utils.typing import Array, Matrix

# raw_table and column_roles import pandas, so functions import them on first use.
if TYPE_CHECKING:
    from pandas import DataFrame
    from scipy.sparse import csr_matrix

    from sage_svm.io.raw_table import RawTable
    from sage_svm.utils.typing import RingElement

type LabelSource = LabelColumn | PathLike
type _Columns = ColumnKey | Sequence[ColumnKey]

_ARRAY_SUFFIXES = (".mat", ".npy", ".npz")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# Bytes per entry of each MATLAB class. Any other class counts as 8.
_MATLAB_ITEM_SIZES = {"sparse": 0, "logical": 1, "uint8": 1, "int8": 1, "single": 4}
_SVMLIGHT_LINE = re.compile(r"\S+\s+(qid:\S+\s+)?-?\d+:[^\s:]+(\s+\d+:\S+|\s*$)")


@overload
def read_data(
    path: PathLike,
    label: LabelSource = None,
    *,
    task: str | None = None,
    missing: str | None = None,
    ignore: _Columns = (),
    keep: _Columns = (),
    categories: _Columns = (),
    spellings: str | None = None,
    units: bool = False,
    table: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    first_index: SupportsIndex | None = None,
    width: SupportsIndex | None = None,
) -> Dataset: ...


@overload
def read_data(path: PathLike, label: Callable[[str], RingElement]) -> list[RingElement]: ...


@track_progress("reading")
def read_data(
    path: PathLike,
    label: LabelSource | Callable[[str], RingElement] = None,
    *,
    task: str | None = None,
    missing: str | None = None,
    ignore: _Columns = (),
    keep: _Columns = (),
    categories: _Columns = (),
    spellings: str | None = None,
    units: bool = False,
    table: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    first_index: SupportsIndex | None = None,
    width: SupportsIndex | None = None,
) -> Dataset | list[RingElement]:
    r"""
    Read a text table, a workbook, or a Weka, MATLAB, NumPy or svmlight file, compressed or not.

    A text column is one-hot encoded. If the file is ambiguous, the error names the options that
    resolve the ambiguity.

    Sage has a function of this name, ``read_data(file, ring)``. Such a call is forwarded to it.

    INPUT:

    - ``label`` -- the label column's name or number (from 0), the labels' array in a
      MATLAB or NumPy file, a second file that holds them, or ``False`` for none
    - ``task`` -- ``'classification'`` or ``'regression'``, for finding and checking the label
    - ``missing`` -- ``'drop'`` to remove the rows with a missing cell, or ``'impute'`` to have
      each problem impute those cells from its own training rows
    - ``ignore`` -- names or numbers of columns to exclude
    - ``keep`` -- columns that are features, though they look like identifiers or free text
    - ``categories`` -- columns that are categories, though they hold numbers
    - ``spellings`` -- ``'merge'`` or ``'keep'``, for categories such as ``Benign`` and ``benign.``
    - ``units`` -- skip a line of units under the header
    - ``table`` -- the sheet, or the features' array, if there are several
    - ``header`` -- whether the first row holds the columns' names
    - ``decimal`` -- ``'.'`` or ``','``; the other is then a thousands separator
    - ``encoding`` -- for text that is not UTF-8, UTF-16 or Windows-1252
    - ``first_index``, ``width`` -- an svmlight file's first index and number of features

    EXAMPLES::

        sage: from sage_svm import *
        sage: path = tmp_filename(ext='.csv')
        sage: with open(path, 'w') as file:
        ....:     _ = file.write('size;coat;kind\n0,1;long;cat\n3;short;dog\n?;long;cat\n')
        sage: data = read_data(path, 'kind', missing='drop')
        sage: data.feature_names, data.X.tolist(), data.y.tolist()
        (('size', 'coat=long', 'coat=short'), [[0.1, 1.0, 0.0], [3.0, 0.0, 1.0]], ['cat', 'dog'])
    """
    if callable(label):
        from sage.interfaces.read_data import read_data as read_elements

        return read_elements(path, label)
    if first_index is not None:
        first_index = validate_integer("first_index", first_index, 0)
        validate_choice("first_index", first_index, (0, 1))
    options = ReadOptions(
        ignore=_to_key_sequence(ignore),
        keep=_to_key_sequence(keep),
        categories=_to_key_sequence(categories),
        missing=validate_choice("missing", missing, (None, "drop", "impute")),
        spellings=validate_choice("spellings", spellings, (None, "merge", "keep")),
        units=validate_choice("units", units, (True, False)),
        task=validate_choice("task", task, (None, "classification", "regression")),
        table=table,
        header=header,
        decimal=validate_choice("decimal", decimal, (None, ".", ",")),
        encoding=encoding,
        first_index=first_index,
        width=None if width is None else validate_integer("width", width, 1),
    )
    return read_file(path, label, options)


def _to_key_sequence(keys: _Columns) -> Sequence[ColumnKey]:
    return [keys] if isinstance(keys, str) or not isinstance(keys, Sequence) else keys


def _is_file(label: object) -> TypeGuard[PathLike]:
    return isinstance(label, os.PathLike) or (
        isinstance(label, str) and os.path.isfile(os.path.expanduser(label))
    )


def read_file(path: PathLike, label: LabelSource, options: ReadOptions) -> Dataset:
    """Read ``path``, and prefix the message of any ``ValueError`` with its name."""
    try:
        file = Path(path).expanduser().absolute()
        data, suffix = _read_file_content(file)
        if suffix in _ARRAY_SUFFIXES:
            return _read_arrays(_load_arrays(data, suffix), label, options)
        return _read_text(file, data, suffix, label, options)
    except UnclearTableError as error:
        raise UnclearTableError(f"{Path(path).name}: {error}", error.options) from None
    except ValueError as error:
        raise type(error)(f"{Path(path).name}: {error}") from None


def _read_text(
    file: Path, data: bytes, suffix: str, label: LabelSource, options: ReadOptions
) -> Dataset:
    """Read the ``data`` of a workbook, or of an svmlight, ARFF or delimited text ``file``."""
    text, notes = _decode_text(data, suffix, options)
    if suffix != ".arff" and _is_svmlight(text):
        if options.has_column_keys or not (label is None or label is False):
            raise ValueError("an svmlight file has its label first, and no columns to name")
        X, y = _parse_svmlight(text, options.first_index, options.width)
        return Dataset(X, None if label is False else y)
    from sage_svm.io.raw_table import parse_arff, parse_delimited_text

    if suffix == ".arff":
        return _read_table(parse_arff(text), label, options)
    is_workbook = suffix in _WORKBOOK_SUFFIXES  # its numbers have no decimal separator
    if is_workbook and options.training_schema:
        options = replace(options, training_schema=replace(options.training_schema, decimal=None))
    is_ascii_file = text.isascii() and len(text) == len(data) == file.stat().st_size
    table = parse_delimited_text(text, options, file if is_ascii_file else None)
    decimal = None if is_workbook else table.decimal
    return _read_table(replace(table, decimal=decimal, notes=notes + table.notes), label, options)


def _read_table(
    table: RawTable, label: LabelSource, options: ReadOptions, y: Array | RealArray | None = None
) -> Dataset:
    """Assign the column roles. The labels are the column or the file ``label``, or ``y``."""
    from sage_svm.io.column_roles import RoleInference, SchemaMatcher

    if _is_file(label) and label not in (table.names or ()):
        y, label = _read_label_file(label, len(table), options), False
    assert not isinstance(label, os.PathLike)
    if options.training_schema is None:
        return RoleInference(table, options).build_dataset(label, y)
    return SchemaMatcher(table, options, options.training_schema).build_dataset(label, y)


def _read_arrays(arrays: dict[str, Matrix], label: LabelSource, options: ReadOptions) -> Dataset:
    from sage_svm.io.raw_table import wrap_array

    arrays = _normalize_orientation(arrays)
    x_name, y_name = _select_arrays(arrays, options.table, label)
    X = arrays[x_name]
    if X.shape[0] == 1 and _is_file(label) and _parse_label_file(label, options).frame.size > 1:
        X = _transpose_row_vector(X)
    y = None if y_name is None else wrap_array(arrays[y_name]).read_labels(0)
    unused = [name for name in arrays if name not in (x_name, y_name)]
    notes = [f"Arrays not read: {', '.join(unused)}."] if unused else []
    has_options = options.has_column_keys or options.missing
    is_numeric = X.ndim == 2 and X.dtype.kind in "biuf"
    if is_sparse(X) or (y_name and is_numeric and not has_options and np.isfinite(X).all()):
        if y_name is None and _is_file(label):
            y = _read_label_file(label, X.shape[0], options)
        return Dataset(X, y, y_name, notes)
    table = replace(wrap_array(X), notes=notes)
    dataset = _read_table(table, label if y_name is None else False, options, y)
    dataset.label_name = y_name or dataset.label_name
    return dataset


def _parse_label_file(path: PathLike, options: ReadOptions) -> RawTable:
    from sage_svm.io.raw_table import parse_delimited_text, wrap_array

    data, suffix = _read_file_content(Path(path).expanduser())
    if suffix in _ARRAY_SUFFIXES:
        arrays = {name: _transpose_row_vector(a) for name, a in _load_arrays(data, suffix).items()}
        return wrap_array(arrays[_select_arrays(arrays, None, False)[0]])
    text, _ = _decode_text(data, suffix, replace(options, table=None))
    header = False if len(text.strip().splitlines()) == 1 else None
    return parse_delimited_text(text, ReadOptions(header=header, decimal=options.decimal))


def _read_label_file(path: PathLike, row_count: int, options: ReadOptions) -> Array | RealArray:
    from sage_svm.io.column_roles import describe_equal_labels, is_identifier
    from sage_svm.io.raw_table import wrap_array

    spellings = options.spellings
    try:
        table = _parse_label_file(path, options)
        if len(table) == 1 < row_count:
            table = wrap_array(table.frame.to_numpy()[0])
        *others, column = table.columns
        if not all(is_identifier(table, other) for other in others):
            raise ValueError(f"a file of labels must have one column, not {len(others) + 1}")
        labels = table.read_labels(column)
        if message := describe_equal_labels(table, column, options):
            if spellings is None:
                raise ValueError(message)
            labels = table.get_categorical(column).to_array()
        if isinstance(labels, np.ndarray) and labels.dtype == object:
            if len(labels) == row_count + 1 and labels[0] not in labels[1:]:
                labels = labels[1:]  # an extra, unique first value is a header
            classes, name = CategoricalColumn.from_cells(labels), table.format_column(column)
            if spellings is None and (message := classes.describe_spelling_variants(name)):
                raise ValueError(message)
            labels = classes.merge_spellings().to_array() if spellings == "merge" else labels
        if len(labels) != row_count:
            raise ValueError(f"it has {len(labels)} labels for {row_count} rows")
    except ValueError as error:
        raise ValueError(f"{Path(path).name}: {error}") from None
    return labels


def _read_file_content(path: Path) -> tuple[bytes, str]:
    """Return the decompressed bytes of ``path``, and the suffix of the decompressed file."""
    data, suffix = path.read_bytes(), path.suffix.lower()
    try:
        if suffix == ".zip":
            data, member_name = _extract_single_member(data)
            return data, Path(member_name).suffix.lower()
        if module := {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(suffix):
            with module.open(io.BytesIO(data)) as stream:
                return read_decompressed(stream, len(data)), Path(path.stem).suffix.lower()
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(f"it cannot be decompressed ({error})") from None
    return data, suffix


def _extract_single_member(data: bytes) -> tuple[bytes, str]:
    check_archive(data)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = (member.filename for member in archive.infolist() if not member.is_dir())
        names = [name for name in files if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise ValueError(
                f"the archive must hold one file, but has {', '.join(names) or 'none'}"
            )
        return archive.read(names[0]), names[0]


def _decode_text(data: bytes, suffix: str, options: ReadOptions) -> tuple[str, list[str]]:
    """Return the text of a text file or of a workbook's sheet, and any notes."""
    if suffix in _WORKBOOK_SUFFIXES:
        return _read_sheet(data, options.table)
    if suffix in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{suffix} files cannot be read; save the sheet as .xlsx or CSV")
    if not data:
        raise ValueError("the file has no rows")
    from bs4 import UnicodeDammit

    encoding = options.encoding
    try:
        encodings = [codecs.lookup(encoding).name] if encoding else ["utf-8", "windows-1252"]
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}") from None
    result = UnicodeDammit(data, user_encodings=encodings)  # a byte-order mark takes precedence
    # If those encodings fail, the library guesses another or replaces characters. Reject both.
    is_guess = result.original_encoding not in (result.detector.sniffed_encoding, *encodings)
    text = result.unicode_markup
    if text is None or is_guess or result.contains_replacement_characters or "\0" in text:
        expected = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise ValueError(f"it is not text in {expected}; pass encoding, if it is text")
    return text, []


def _read_sheet(data: bytes, sheet_name: str | None) -> tuple[str, list[str]]:
    """Return a sheet of a workbook as tab-separated text, and a note if the sheet was inferred."""
    import pandas as pd

    check_archive(data)
    try:
        sheets = pd.read_excel(
            io.BytesIO(data), None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"it cannot be read as a workbook ({error})") from None
    names, notes = [name for name, sheet in sheets.items() if sheet.size], []
    data_sheets = [name for name in names if _is_data_sheet(sheets[name])]
    if sheet_name is None and len(data_sheets) == 1 < len(names):
        notes.append(f"Read sheet {data_sheets[0]!r}, the only one with a table of numbers.")
        names = data_sheets
    if sheet_name not in names and (sheet_name is not None or len(names) != 1):
        raise ValueError(f"name the sheet as table; those with cells are {names}")
    return str(sheets[sheet_name or names[0]].to_csv(header=False, index=False, sep="\t")), notes


def _is_data_sheet(sheet: DataFrame) -> bool:
    """Return whether ``sheet`` has a number, and at least three rows of several cells."""
    is_filled = sheet.to_numpy() != ""
    has_rows = np.count_nonzero(is_filled.sum(axis=1) > 1) > 2
    return bool(has_rows and any(isinstance(cell, (int, float)) for cell in sheet.to_numpy().flat))


def _load_arrays(data: bytes, suffix: str) -> dict[str, Matrix]:
    """Return the arrays of a MATLAB or NumPy file by name. Nothing is unpickled."""
    try:
        if suffix != ".mat":
            check_archive(data)
            loaded = np.load(io.BytesIO(data), allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        from scipy.io import loadmat, whosmat

        byte_count = sum(
            math.prod(shape) * _MATLAB_ITEM_SIZES.get(matlab_class, 8)
            for _, shape, matlab_class in whosmat(io.BytesIO(data))
        )
        check_unpacked_size(byte_count, len(data))
        variables = loadmat(io.BytesIO(data), spmatrix=False)
    except SizeLimitError:
        raise
    except NotImplementedError:
        raise ValueError("MATLAB's version 7.3 files cannot be read; save it with -v7") from None
    except Exception as error:  # both loaders raise many exception types on a corrupt file
        raise ValueError(
            f"it cannot be read as a {suffix} file of plain arrays ({error})"
        ) from None
    return {
        name: _unwrap_cell_array(v) for name, v in variables.items() if not name.startswith("__")
    }


def _unwrap_cell_array(array: Matrix) -> Matrix:
    """Convert a MATLAB cell array of single values, such as strings, to a homogeneous array."""
    if not is_sparse(array) and array.dtype == object and all(np.size(c) == 1 for c in array.flat):
        return np.array([np.ravel(cell)[0] for cell in array.flat]).reshape(array.shape)
    return array


def _transpose_row_vector(array: Matrix) -> Matrix:
    """Transpose a dense 1 x n array, and return any other unchanged."""
    return array.T if array.ndim == 2 and array.shape[0] == 1 and not is_sparse(array) else array


def _normalize_orientation(arrays: dict[str, Matrix]) -> dict[str, Matrix]:
    """
    Transpose the 1 x n arrays that represent columns, since MATLAB saves a list as 1 x n.

    Such an array is a column if another array has n rows or is 1 x n too. Otherwise it is one row.
    """
    lengths = {name: _transpose_row_vector(a).shape[0] for name, a in arrays.items() if a.ndim}

    def is_matched(name: str) -> bool:
        return any(n == lengths.get(name) for other, n in lengths.items() if other != name)

    return {name: _transpose_row_vector(a) if is_matched(name) else a for name, a in arrays.items()}


def _is_column(array: Matrix) -> bool:
    return array.ndim == 1 or array.shape[1:] == (1,)


def _select_arrays(
    arrays: dict[str, Matrix], table: str | None, label: object
) -> tuple[str, str | None]:
    """Return the name of the feature array, and that of the label array if there is one."""
    arrays = {name: array for name, array in arrays.items() if array.ndim and array.shape[0]}
    # If there is a matrix, single rows and scalars are parameters, unless `table` names one.
    multirow = {name: array for name, array in arrays.items() if array.shape[0] > 1}
    arrays = multirow if multirow and (table is None or table in multirow) else arrays
    listing = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
    if table is not None and table not in arrays:
        raise ValueError(f"there is no array {table!r}; the file has {listing}")
    if len(arrays) == 1:
        return next(iter(arrays)), None
    label_names: list[str | None] = []
    if label is None:
        label_names = [name for name in arrays if _is_column(arrays[name])]
    elif isinstance(label, str) and label in arrays:
        label_names = [label]
    pairs = [
        (x, y)
        for x in (arrays if table is None else [table])
        for y in label_names or [None]
        if x != y and (y is None or arrays[x].shape[0] == arrays[y].shape[0])
    ]
    conventional = [(x, y) for x, y in pairs if x.lower() == "x" and (y or "y").lower() == "y"]
    multicolumn = [pair for pair in pairs if not _is_column(arrays[pair[0]])]
    for candidates in (pairs, conventional, multicolumn):
        if len(candidates) == 1:
            return candidates[0]
    raise ValueError(
        f"name the features' array as table, and the labels' as label; the file has {listing}"
    )


def _is_svmlight(text: str) -> bool:
    """Return whether most of the first lines have the form ``label index:value ...``."""
    lines = [line.partition("#")[0].strip() for line in text[: 2**16].splitlines()[:200]]
    lines = [line for line in lines if len(line.split()) > 1]
    return 2 * sum(_SVMLIGHT_LINE.match(line) is not None for line in lines) > len(lines)


def _parse_svmlight(
    text: str, first_index: int | None, width: int | None
) -> tuple[RealArray, Array]:
    """Return the rows, dense if that takes less memory, and the labels."""
    try:
        X, y = _load_svmlight(text)
    except (ValueError, OverflowError):
        X, y = _load_svmlight(_normalize_svmlight(text))
    if has_tiny_exponent(text):
        _normalize_svmlight(text)  # raises if a value underflows to 0
    limits.FEATURE_INDEX.check(max(X.shape[1] - 1, width or 0))
    min_index = int(X.indices.min(initial=1))
    base = min_index if first_index is None else first_index
    if min_index < base:
        raise ValueError("the file uses feature index 0, but first_index is 1")
    min_width = max(X.shape[1] - base, 1)
    if width is not None and width < min_width:
        raise ValueError(f"the file has {min_width} features, more than width={width}")
    shape = X.shape[0], width or min_width
    X = to_canonical_csr(type(X)((X.data, X.indices - base, X.indptr), shape))
    X = X.toarray() if 2 * X.nnz > math.prod(shape) else X

    def read_source() -> Array | None:
        if math.prod(shape) > limits.EXACT_ENTRIES.most or not re.search(r"[\d.]{16}", text):
            return None
        source = to_dense(X).astype(object)
        for row, (_, _, entries) in enumerate(_tokenize_svmlight(text)):
            for index, value in entries:
                source[row, int(index) - base] = value
        return source

    are_integers = (y % 1 == 0).all() and np.abs(y).max(initial=0) < 2**53
    return RealArray(X, read_source, None, base), y.astype(np.int64) if are_integers else y


def _load_svmlight(text: str) -> tuple[csr_matrix, Array]:
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    if not (np.isfinite(X.data).all() and np.isfinite(y).all()):
        raise ValueError("a value is not finite")
    return X, y


def _tokenize_svmlight(text: str) -> Iterator[tuple[int, str, list[tuple[str, str]]]]:
    """Yield the line number, the label and the (index, value) pairs of each record."""
    for number, line in enumerate(text.splitlines(), 1):
        tokens = [token for token in line.partition("#")[0].split() if not token.startswith("qid:")]
        if tokens:
            yield number, tokens[0], [token.partition(":")[::2] for token in tokens[1:]]


def _normalize_svmlight(text: str) -> str:
    """Validate each record, and sort its indices as scikit-learn's loader requires."""
    lines = []
    for number, label, entries in _tokenize_svmlight(text):
        for name, cell in [("the label", label), *((f"feature {i}", v) for i, v in entries)]:
            try:
                value = float(cell)
            except ValueError:
                value = math.nan
            if not math.isfinite(value):
                raise ValueError(f"line {number}: {name} is {cell!r}, not a finite number")
            if value == 0 and is_underflow(cell):
                raise ValueError(f"line {number}: {name} is {cell!r}, which is {UNDERFLOW_MESSAGE}")
        for index, _ in entries:
            if not (index.isascii() and index.isdigit()):
                raise ValueError(f"line {number}: {index!r} is not a feature index")
        indices = [int(index) for index, _ in entries]
        limits.FEATURE_INDEX.check(max(indices, default=0))
        if len(set(indices)) < len(indices):
            raise ValueError(
                f"line {number}: feature {max(indices, key=indices.count)} is given twice"
            )
        entries.sort(key=lambda entry: int(entry[0]))
        lines.append(" ".join([label, *map(":".join, entries)]))
    return "\n".join(lines)
