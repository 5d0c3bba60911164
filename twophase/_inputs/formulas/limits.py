"""The size limits of a matrix of covariates."""

MAX_COLUMNS = 2_000
MAX_CELLS = 50_000_000
_ROW_CELLS = 4  # what a fit keeps for each row, besides its columns


def check_width(columns: int, what: str = "The formula") -> None:
    """Refuse a model that is too wide to fit."""
    if columns > MAX_COLUMNS:
        raise ValueError(
            f"{what} expands to {columns:,} columns; the limit is {MAX_COLUMNS:,}. Look for an id "
            "or a measurement used as a category; in a Cox model, put such a factor in strata()."
        )


def check_cells(rows: int, columns: int) -> None:
    """Refuse a matrix of covariates that is past the size limits."""
    check_width(columns)
    limit = MAX_CELLS // (columns + _ROW_CELLS)
    if rows > limit:
        raise ValueError(
            f"The model has {rows:,} rows of {columns:,} columns; the limit is {limit:,} rows."
        )
