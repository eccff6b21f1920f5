"""The catalogs of apps' messages. Each entry is a `Field` with a key."""
