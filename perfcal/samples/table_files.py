"""The kinds of file that hold a table: text, compressed text, JSON, Parquet and workbooks."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.common import get_handle

from perfcal.files import decode, read_text, require_size
from perfcal.samples.csv_dialect import (
    MAX_BYTES,
    MAX_LINES,
    Cells,
    Known,
    cells_of_frame,
    cells_of_text,
    require_within_limits,
)
from perfcal.samples.tools import TOOLS, ToolResults, tool_of
from perfcal_runtime.errors import InputError, ModelWarning

_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')


def read_cells(path: Path, is_known: Known, wanted: str, header: Sequence[str] = ()) -> Cells:
    """Read a table. `is_known` tells the column names that mark its header, such as `wanted`.

    `header` names the columns of a text or a workbook that does not name them.
    """
    suffix = path.suffix.casefold()
    if suffix in (".parquet", ".pq"):
        return _cells(path, ToolResults(_read_parquet(path)))
    if suffix in (".xlsx", ".xlsm"):
        text = _read_workbook(path)
    else:
        text = _decompress(path) if suffix in _COMPRESSED else read_text(path, MAX_BYTES)
    if suffix == ".json" or _JSON_START.match(text):
        return _read_json(path, text)
    cells = cells_of_text(path, text, is_known, wanted, header)
    tool = tool_of(cells.titles)
    if not tool.name or cells.frame.empty or len(set(cells.titles)) < len(cells.titles):
        return cells
    frame, sizes = tool.read(cells.frame.set_axis(list(cells.titles), axis=1))
    numbered = frame.set_axis(range(frame.shape[1]), axis=1)
    return replace(cells, frame=numbered, titles=tuple(frame), sizes=sizes, tool=tool)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises for a damaged file into one message."""
    try:
        require_size(path, path.stat().st_size, MAX_BYTES)
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except ImportError as error:
        raise InputError(
            f"reading {kind} needs the extra 'tables'; in the clone, run: pip install '.[tables]'"
        ) from error
    except Exception as error:
        raise InputError(f"cannot read {path} as {kind} ({error}); save it again") from error


def _decompress(path: Path) -> str:
    with (
        _reading(path, "compressed text"),
        get_handle(path, "rb", compression="infer", is_text=False) as file,
    ):
        return decode(file.handle, path, MAX_BYTES)


def _read_parquet(path: Path) -> pd.DataFrame:
    with _reading(path, "Parquet"):
        from pyarrow import parquet

        metadata = parquet.read_metadata(path)
        require_within_limits(path, metadata.num_rows, metadata.num_columns)
        return pd.read_parquet(path)


def _read_workbook(path: Path) -> str:
    """The largest sheet, as CSV, so that titles above its header are passed over."""
    with _reading(path, "an Excel workbook"):
        sheets = pd.read_excel(
            path,
            sheet_name=None,
            engine="openpyxl",
            header=None,
            dtype=object,
            na_filter=False,
            nrows=MAX_LINES + 1,
        )
        name = max(sheets, key=lambda each: sheets[each].size)
    if sum(sheet.size > 0 for sheet in sheets.values()) > 1:
        message = f"{path} has several sheets, and only the largest, {name!r}, is read"
        warnings.warn(message, ModelWarning, stacklevel=2)
    return str(sheets[name].to_csv(header=False, index=False, lineterminator="\n"))


def _read_json(path: Path, text: str) -> Cells:
    with _reading(path, "JSON"):
        document = _parse_json(text)
    try:
        tool = tool_of(document if isinstance(document, dict) else (), nested=True)
        if not tool.nested:
            document = _frame_of_json(document)
            tool = tool_of(document.columns)
        return replace(_cells(path, tool.read(document)), tool=tool)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        names = ", ".join(dict.fromkeys(each.name for each in TOOLS))
        raise InputError(
            f"cannot read {path}: it is neither a list of records nor the whole output of a known "
            f"tool ({names}): {type(error).__name__}: {error}"
        ) from error


def _parse_json(text: str) -> Any:
    text = text.strip()
    if text.endswith(",") and '"tune_params_keys"' in text:
        # Kernel Tuner closes its cache file only when the tuning has ended.
        return json.loads(text.removesuffix(",") + "}}")
    if re.match(r"\{.*\}\s*\n\s*\{", text):
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    return json.loads(text)


def _frame_of_json(document: Any) -> pd.DataFrame:
    """Records, an object with one list of records, or the columns that pandas writes."""
    if isinstance(document, list):
        return pd.json_normalize(document)
    if {"columns", "data"} <= document.keys():
        return pd.DataFrame(document["data"], columns=document["columns"])
    lists = [
        value
        for value in document.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    return pd.json_normalize(lists[0]) if len(lists) == 1 else pd.DataFrame(document)


def _cells(path: Path, results: ToolResults) -> Cells:
    require_within_limits(path, *results.frame.shape)
    cells = cells_of_frame(results.frame, str(path))
    for position in cells.frame.select_dtypes(include=[object], exclude=["string"]):
        # A cell may be a list, which could not be compared with other cells.
        cells.frame[position] = cells.frame[position].map(str, na_action="ignore")
    return replace(cells, sizes=results.sizes)
