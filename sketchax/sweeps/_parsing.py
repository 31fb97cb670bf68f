"""Reads a `Sweep` from a sweep file and from flags."""

import dataclasses
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from sketchax.config.flags import PACKAGE_DIRECTORY, ConfigArgs
from sketchax.errors import UserError, check_choice, check_integer, format_suggestion
from sketchax.sweeps._spec import MAX_TRIALS, RATE_NAME, Sweep, Variant
from sketchax.sweeps._values import (
    SearchRange,
    Settings,
    parse_assignment,
    parse_search_range,
    parse_value_list,
    to_gin,
    to_json,
)

# The options with a single value, which have the same name in a sweep file and as a flag.
_SCALAR_KEYS = (
    *("rates", "extensions", "trials", "at_once", "search_seed", "workers", "rate_factor", "early_stopping"),
    *("metric", "baseline", "cluster", "wandb_project"),
)
_FILE_KEYS = ("gin_file", "set", "grid", "search", "variants", "seeds", "submitit", *_SCALAR_KEYS)
_VARIANT_KEYS = ("overlay", "set", "tune", "search")


def read_sweep(args: ConfigArgs, options: Mapping[str, Any]) -> Sweep:
    """Merges the flags of `sketchax sweep` with the sweep file that they may name. A flag overrides the file.

    Args:
        args: The gin flags.
        options: The sweep's own flags by name. None stands for a flag that was not given.

    Returns:
        The validated sweep.
    """
    flags = {name: value for name, value in options.items() if value is not None}
    document: dict[str, Any] = {}
    location = ""
    base = args
    if "sweep_file" in flags:
        path = _find_sweep_file(flags["sweep_file"], args)
        document = _read_sweep_file(path)
        location = str(path)
        base = _merge_base_config(args, document, path)

    flag_grid, flag_search = _parse_flag_axes(flags)
    grid = {}
    for name, values in _flatten_table(_get_table(document, "grid", location)):
        grid[name] = parse_value_list(values, f"{location}: grid.{name}")
    grid |= _create_seed_axis(document)
    grid = _drop_keys(grid, flag_search) | flag_grid | _create_seed_axis(flags)
    search = _drop_keys(_parse_search_table(document, f"{location}: "), flag_grid) | flag_search

    variants = _parse_variants(document, location, overridden_names=flag_grid.keys() | flag_search.keys())
    if "variants" in flags:
        variants = _select_variants(variants, flags["variants"])
        if document.get("baseline") not in list(variants):
            document.pop("baseline", None)

    submitit = _get_table(document, "submitit", location) | _parse_submitit_flags(flags.get("submitit", ()))
    scalars = {name: value for name, value in (document | flags).items() if name in _SCALAR_KEYS}
    # This one has no key in the file, since it applies to a single launch.
    scalars["ignore_source_changes"] = flags.get("ignore_source_changes", False)
    return Sweep(base, grid, search, variants, submitit=submitit, **scalars)


def _parse_submitit_flags(assignments: Collection[str]) -> dict[str, Any]:
    """Returns the parameters that the NAME=VALUE `assignments` of `--submitit` give."""
    return {name: to_json(to_gin(text)) for name, text in _parse_repeated_flag("--submitit", assignments).items()}


def _find_sweep_file(name: str, args: ConfigArgs) -> Path:
    for directory in (".", *args.search_paths, str(PACKAGE_DIRECTORY)):
        path = Path(directory).expanduser() / Path(name).expanduser()
        if path.is_file():
            return path
    shipped = [str(file.relative_to(PACKAGE_DIRECTORY)) for file in PACKAGE_DIRECTORY.glob("configs/sweeps/*.toml")]
    hint = format_suggestion(f"configs/sweeps/{Path(name).name}", shipped)
    raise UserError(f"No sweep file {name!r}.{hint}")


def _read_sweep_file(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    for key in document:
        check_choice(f"{path}: A key", key, _FILE_KEYS)
    return document


def _merge_base_config(args: ConfigArgs, document: Mapping[str, Any], path: Path) -> ConfigArgs:
    file_bindings = [f"{name} = {value}" for name, value in _parse_settings(document, str(path)).items()]
    return ConfigArgs(
        files=args.files or tuple(_get_strings(document, "gin_file", str(path))),
        bindings=(*file_bindings, *args.bindings),
        search_paths=(str(path.parent), *args.search_paths),
    )


def _parse_flag_axes(flags: Mapping[str, Any]) -> tuple[dict[str, list[str]], dict[str, SearchRange]]:
    """Returns the axes of `--grid` and the ranges of `--search`."""
    grid = {}
    for name, text in _parse_repeated_flag("--grid", flags.get("grid", ())).items():
        grid[name] = parse_value_list(text, f"--grid={name}")
    search = {}
    for name, text in _parse_repeated_flag("--search", flags.get("search", ())).items():
        search[name] = parse_search_range(text, f"--search={name}")
    if "seeds" in flags and "SEED" in grid:
        raise UserError("Give --seeds or a grid of SEED, not both.")
    return grid, search


def _parse_repeated_flag(flag: str, assignments: Collection[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, value = parse_assignment(assignment, flag)
        if values.setdefault(name, value) != value:
            raise UserError(f"{flag} gives {name} twice.")
    return values


def _parse_variants(
    document: Mapping[str, Any], location: str, overridden_names: Collection[str]
) -> dict[str, Variant]:
    """Returns the file's variants, without their search ranges for the `overridden_names` of the flags."""
    tables = _get_table(document, "variants", location)
    variants = {}
    for name in tables:
        variant = _parse_variant(_get_table(tables, name, location), f"{location}: variants.{name}")
        variants[name] = dataclasses.replace(variant, search=_drop_keys(variant.search, overridden_names))
    return variants


def _parse_variant(table: Mapping[str, Any], location: str) -> Variant:
    for key, value in table.items():
        check_choice(f"{location}: A key", key, _VARIANT_KEYS)
        if key in ("overlay", "tune") and not isinstance(value, str):
            raise UserError(f"{location}: {key} must be a string, not {value!r}.")
    settings = {}
    if "overlay" in table:
        settings["overlay"] = to_gin(table["overlay"])
    settings |= _parse_settings(table, location)
    return Variant(settings, table.get("tune", RATE_NAME), _parse_search_table(table, f"{location}."))


def _select_variants(variants: Mapping[str, Variant], name_list: str) -> dict[str, Variant]:
    if not variants:
        raise UserError("--variants selects from the variants of a --sweep_file, and there are none.")
    names = [name.strip() for name in name_list.split(",")]
    for name in names:
        check_choice("A variant", name, variants)
    return {name: variants[name] for name in names}


def _parse_search_table(table: Mapping[str, Any], key_prefix: str) -> dict[str, SearchRange]:
    entries = _flatten_table(_get_table(table, "search", key_prefix.rstrip(".: ")))
    return {name: parse_search_range(value, f"{key_prefix}search.{name}") for name, value in entries}


def _create_seed_axis(options: Mapping[str, Any]) -> dict[str, list[str]]:
    if "seeds" not in options:
        return {}
    seed_count = options["seeds"]
    check_integer("seeds", seed_count, minimum=1)
    if seed_count > MAX_TRIALS:
        raise UserError(f"A sweep is limited to {MAX_TRIALS:,} trials, and this one has {seed_count:,} seeds.")
    return {"SEED": [str(seed) for seed in range(seed_count)]}


def _parse_settings(table: Mapping[str, Any], location: str) -> Settings:
    settings = {}
    for assignment in _get_strings(table, "set", location):
        name, value = parse_assignment(assignment, f"{location}: set")
        settings[name] = to_gin(value)
    return settings


def _get_strings(table: Mapping[str, Any], key: str, location: str) -> list[str]:
    value = table.get(key, [])
    strings = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in strings):
        raise UserError(f"{location}: {key} must be a string or a list of strings, not {value!r}.")
    return strings


def _get_table(table: Mapping[str, Any], key: str, location: str) -> dict[str, Any]:
    value = table.get(key, {})
    if not isinstance(value, dict):
        raise UserError(f"{location}: {key} must be a table, not {value!r}.")
    return value


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields dotted keys with their values, since TOML parses SM3.momentum as a nested table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _drop_keys[T](mapping: Mapping[str, T], keys: Collection[str]) -> dict[str, T]:
    return {key: value for key, value in mapping.items() if key not in keys}
