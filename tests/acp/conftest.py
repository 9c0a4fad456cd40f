import toh_cli.acp  # noqa: F401 - First, so that the protocol library loads as it does in `toh acp`.
