"""Types, errors, linear algebra and backends that every other package uses."""
