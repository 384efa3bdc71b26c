"""What to do in place of the methods and options of `datasets` that riffle lacks."""

from collections.abc import Mapping

from riffle.errors import RefusedError

_BEFORE_LOAD = "do that step there first, and give the result to riffle.load"
_FORMAT = "Convert the rows in your collate_fn, or use with_transform"
_NO_NEED = "Leave it out: rows are computed when they are read, and go to riffle's cache"

_IN_PLACE_OF = {
    name: advice
    for names, advice in {
        "num_rows shape": "Use len(ds)",
        "num_columns": "Use len(ds.column_names)",
        "set_transform": "Write ds = ds.with_transform(function)",
        "set_format with_format reset_format formatted_as format": _FORMAT,
        "add_column": "Use map(lambda row, index: {name: values[index]}, with_indices=True)",
        "add_item": "Use riffle.concatenate([ds, riffle.load([item])])",
        "cast cast_column class_encode_column align_labels_with_mapping flatten": "Change the values with map",
        "features": "Leave it out: rows keep the values that the files or the function give them",
        "sort": 'Use ds.select(numpy.argsort(ds["column"], kind="stable"))',
        "unique": 'Use set(ds["column"])',
        "to_list": "Use list(ds)",
        "to_dict": "Use ds[:]",
        "iter batch": "Use slices, as in ds[start : start + size], or a DataLoader",
        "to_pandas to_polars": "Give ds[:] to DataFrame",
        "to_json to_csv to_parquet to_sql save_to_disk push_to_hub data": (
            "Use datasets.Dataset.from_generator(ds.__iter__), which computes every row"
        ),
        "from_dict from_list from_csv from_json from_parquet from_file load_from_disk": "Use riffle.load",
        "to_iterable_dataset flatten_indices streaming": "Leave it out: a dataset is lazy, and has random access",
        "cache_files cleanup_cache_files": "See ds.cache_info() and `riffle cache`",
        "keys values items": "This is one split, not a DatasetDict. Use it as it is",
        "keep_in_memory cache_file_name writer_batch_size suffix_template disable_nullable try_original_type": _NO_NEED,
        "indices_cache_file_name download_mode verification_mode trust_remote_code": _NO_NEED,
        "new_fingerprint": "Use version=",
        "function": "Pass the function as the first argument",
        "path": "Pass it as the first argument",
        "with_rank": "Leave it out: a row must be the same in every rank",
        "drop_last_batch": "Leave it out: a batched function gives one row for each. To join rows, use windows",
        "generator": "Use seed=",
        "stratify_by_column": "Split each class, and join the parts with riffle.concatenate",
        "axis": "riffle joins rows only. Add columns with map(..., with_indices=True)",
        "num_proc": "Leave it out: ranks that start together divide the first load",
    }.items()
    for name in names.split()
}


class UnsupportedAttributeError(RefusedError, AttributeError):
    """So that `hasattr` still answers."""


class UnsupportedOptionError(RefusedError, TypeError):
    pass


class UnknownSplitError(RefusedError, KeyError):
    __str__ = RefusedError.__str__


def missing_attribute(owner: str, name: str, advice: str | None = None) -> AttributeError:
    advice = advice or _IN_PLACE_OF.get(name, f"If it is one of `datasets`: {_BEFORE_LOAD}")
    return UnsupportedAttributeError(f"riffle's {owner} has no {name!r}. {advice}.")


def refuse_options(function: str, options: Mapping[str, object]) -> None:
    """One of `datasets` that is switched off asks for nothing."""
    for name, value in options.items():
        if name in _IN_PLACE_OF and (value is None or value is False):
            continue
        advice = _IN_PLACE_OF.get(name, f"Check its spelling. If it is one of `datasets`: {_BEFORE_LOAD}")
        raise UnsupportedOptionError(f"riffle's {function} does not take {name}=. {advice}.")
