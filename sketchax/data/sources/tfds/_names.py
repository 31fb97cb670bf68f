"""The full name of a TFDS data set."""


def format_dataset_name(name: str, config: str | None, version: str | None) -> str:
    """Returns "name/config:version", without `config` and `version` if they are None or empty."""
    if config:
        name += f"/{config}"
    if version:
        name += f":{version}"
    return name
