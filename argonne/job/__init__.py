"""From flags and stored settings to a typed `Job`."""
