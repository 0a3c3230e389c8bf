"""The database. `docs/store.md` describes its layout."""
